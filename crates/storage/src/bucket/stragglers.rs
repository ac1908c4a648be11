//! Sending a late request again, and giving up on a reply that has fallen behind.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use http::header::{ETAG, RANGE};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody};

use super::transport::{length_of, silence};
use crate::link::{InFlight, Link, Way, bandwidth};

const LOOK_EVERY: Duration = Duration::from_millis(25);
const REPEATS_MAX: u32 = 2;

/// Marks a write that does no harm if it lands twice, or late.
#[derive(Debug, Clone, Copy)]
pub(super) struct Repeatable;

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
            reply = &mut first => return reply,
            Some(reply) = repeats.next() => {
                let is_clear = |status: StatusCode| status.is_success() || status == StatusCode::NOT_FOUND;
                if Result::as_ref(&reply).is_ok_and(|reply| is_clear(status_of(reply))) {
                    return reply;
                }
            }
            () = tokio::time::sleep(LOOK_EVERY), if count < REPEATS_MAX => {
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
    /// `object_store` resumes only a reply that has an ETag, and only for so long.
    resumable_until: Option<Instant>,
    length: u64,
    received: u64,
    arrears: Duration,
}

/// An object's bytes, within the limit on bandwidth. They break off if they fall far behind those of other
/// requests, and `object_store` then asks for the rest.
pub(super) fn watch(
    reply: HttpResponse,
    link: Arc<Link>,
    in_flight: Option<InFlight>,
) -> HttpResponse {
    let (length, (head, body)) = (length_of(&reply), reply.into_parts());
    let resumable_until = head.headers.contains_key(ETAG).then(|| Instant::now() + silence());
    let watched = Watched {
        body,
        link,
        in_flight,
        resumable_until,
        length,
        received: 0,
        arrears: Duration::ZERO,
    };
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
        let can_resume = self.resumable_until.is_some_and(|until| Instant::now() < until);
        if !can_resume || self.in_flight.is_none() || !self.link.should_abandon(arrears) {
            return Ok(());
        }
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
