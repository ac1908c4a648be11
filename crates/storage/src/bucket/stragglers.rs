//! Sending a late request again, and giving up on a reply that has fallen behind.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, ETAG, RANGE};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use object_store::GetOptions;
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody};

use crate::link::{InFlight, Link, Way, bandwidth};
use crate::patience::silence;

const LOOK_EVERY: Duration = Duration::from_millis(25);
const REPEATS_MAX: u32 = 2;

/// How long to wait before checking a request again. No request is late in its first 400 ms, and
/// one that has waited long is looked at seldom.
fn look_pause(waited: Duration) -> Duration {
    Duration::from_millis(400).saturating_sub(waited).max(LOOK_EVERY).max(waited / 8)
}

/// Marks a write that does no harm if it lands twice, or late.
#[derive(Debug, Clone, Copy)]
pub(super) struct Repeatable;

/// How many times a read has been given up for falling behind. Each uses one of its retries, so it must not go on.
#[derive(Debug, Clone, Default)]
pub(super) struct Abandoned(Arc<AtomicU32>);

/// Options for a read of a range, whose reply may be given up and the rest asked for again.
pub(super) fn resumable(range: Range<u64>) -> GetOptions {
    let mut options = GetOptions::new().with_range(Some(range));
    options.extensions.insert(Abandoned::default());
    options
}

pub(super) fn is_repeatable(request: &HttpRequest) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
        || request.extensions().get::<Repeatable>().is_some()
}

/// The first request's reply, or a clear answer to a repeat of it if that comes sooner. `send` is told which it makes.
pub(super) async fn first_answer<T, F>(
    is_late: impl Fn(Duration) -> bool,
    status_of: impl Fn(&T) -> StatusCode,
    send: impl Fn(bool) -> F,
) -> Result<T, HttpError>
where
    F: Future<Output = Result<T, HttpError>>,
{
    let (mut first, mut repeats) = (std::pin::pin!(send(false)), FuturesUnordered::new());
    let (mut sent, mut count) = (Instant::now(), 0);
    loop {
        tokio::select! {
            biased;
            reply = &mut first => {
                // S3 says so while another write to the key is in flight, which may be the repeat.
                let is_conflict = Result::as_ref(&reply).is_ok_and(|reply| status_of(reply) == StatusCode::CONFLICT);
                return if is_conflict { repeats.next().await.unwrap_or(reply) } else { reply };
            }
            Some(reply) = repeats.next() => {
                let is_clear = |status: StatusCode| status.is_success() || status == StatusCode::NOT_FOUND;
                if Result::as_ref(&reply).is_ok_and(|reply| is_clear(status_of(reply))) {
                    return reply;
                }
            }
            () = tokio::time::sleep(look_pause(sent.elapsed())), if count < REPEATS_MAX => {
                if is_late(sent.elapsed()) {
                    repeats.push(send(true));
                    (sent, count) = (Instant::now(), count + 1);
                }
            }
        }
    }
}

struct Watched {
    body: HttpResponseBody,
    link: Arc<Link>,
    in_flight: Option<InFlight>,
    /// Set if `object_store` would resume the reply, which it does only with an ETag, and only for
    /// so long.
    resumable: Option<(Abandoned, Instant)>,
    length: u64,
    received: u64,
    arrears: Duration,
}

/// An object's bytes, within the limit on bandwidth. They break off if they fall far behind those of other
/// requests, and `object_store` then asks for the rest.
pub(super) fn watch(
    request: &HttpRequest,
    reply: HttpResponse,
    link: Arc<Link>,
    in_flight: Option<InFlight>,
) -> HttpResponse {
    let (length, (head, body)) = (length_of(&reply), reply.into_parts());
    let abandoned =
        request.extensions().get::<Abandoned>().filter(|_| head.headers.contains_key(ETAG));
    let resumable = abandoned.map(|count| (count.clone(), Instant::now() + silence() / 2));
    let watched =
        Watched { body, link, in_flight, resumable, length, received: 0, arrears: Duration::ZERO };
    let body =
        HttpResponseBody::new(StreamBody::new(stream::try_unfold(watched, |mut own| async move {
            let asked = Instant::now();
            let frame = loop {
                match tokio::time::timeout(4 * LOOK_EVERY, own.body.frame()).await {
                    Ok(Some(frame)) => break frame?,
                    Ok(None) => return Ok(None),
                    Err(_) => own.check(own.arrears + asked.elapsed())?,
                }
            };
            let bytes = frame.data_ref().map_or(0, bytes::Bytes::len);
            own.arrears = own.link.arrears(own.arrears, asked.elapsed(), bytes);
            own.received += bytes as u64;
            bandwidth::take_turn(bytes).await;
            if own.received < own.length {
                own.check(own.arrears)?;
            } else if let Some(in_flight) = own.in_flight.take() {
                in_flight.finish(own.received);
            }
            Ok(Some((frame, own)))
        })));
    HttpResponse::from_parts(head, body)
}

impl Watched {
    fn check(&self, arrears: Duration) -> Result<(), HttpError> {
        let Some((Abandoned(count), until)) = &self.resumable else { return Ok(()) };
        if count.load(Relaxed) >= REPEATS_MAX
            || Instant::now() > *until
            || !self.link.should_abandon(arrears)
        {
            return Ok(());
        }
        count.fetch_add(1, Relaxed);
        let cause = std::io::Error::other("the reply has fallen behind");
        Err(HttpError::new(HttpErrorKind::Interrupted, cause))
    }
}

/// Which way a request moves data, and how much. `None` for one that is about names and settings.
pub(super) fn load_of(request: &HttpRequest) -> Option<(Way, u64)> {
    match *request.method() {
        Method::PUT => Some((Way::Up, request.body().content_length() as u64)),
        Method::GET => {
            let range = request.headers().get(RANGE)?.to_str().ok()?;
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            Some((
                Way::Down,
                last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)?.saturating_add(1),
            ))
        }
        _ => None,
    }
}

pub(super) fn length_of(reply: &HttpResponse) -> u64 {
    reply.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0)
}
