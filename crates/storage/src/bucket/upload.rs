//! Sending a large body. It may rightly take minutes, so it is timed by its progress and not its length.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use http::Response;
use http_body_util::BodyExt;
use object_store::client::{HttpError, HttpErrorKind, HttpRequest};
use parking_lot::Mutex;

use crate::link::bandwidth;
use crate::patience::silence;
use crate::web::Authorities;

/// A body of this size is large, and progress is noted after each piece of this size.
pub(super) const PIECE_BYTES: usize = 256 << 10;
/// The most that the kernel and the network hold of a body that seems to have been sent.
const BUFFERED_BYTES_MAX: usize = 8 << 20;
/// The slowest upload allowed for. With ten uploads in flight, this suits any link of 5 Mbit/s or
/// more.
const BYTES_PER_SECOND_MIN: usize = 64 << 10;
const CONNECT: Duration = Duration::from_secs(5);

pub(super) fn client(
    is_encrypted: bool,
    authorities: &Authorities,
) -> Result<reqwest::Client, HttpError> {
    let builder = reqwest::Client::builder()
        .user_agent(crate::web::USER_AGENT)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT)
        .http1_only();
    let builder = if is_encrypted {
        builder.tls_certs_merge(authorities.certificates())
    } else {
        builder.tls_certs_only([])
    };
    builder.build().map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))
}

/// How long each try may go without progress. The last allows for the slowest link.
pub(super) fn patiences(body_bytes: usize) -> [Duration; 3] {
    let draining = body_bytes.min(BUFFERED_BYTES_MAX) / BYTES_PER_SECOND_MIN;
    [silence(), silence() * 3, silence() + Duration::from_secs(draining as u64)]
}

pub(super) async fn send(
    client: &reqwest::Client,
    request: HttpRequest,
    patience: Duration,
) -> Result<Response<Bytes>, HttpError> {
    let (start, (head, body)) = (Instant::now(), request.into_parts());
    let progressed = Arc::new(Mutex::new(start));
    let noted = progressed.clone();
    let pieces = body.into_data_stream().map_ok(pieces_of).try_flatten();
    let pieces = pieces.and_then(|piece| bandwidth::take_turn(piece.len()).map(|()| Ok(piece)));
    let body = reqwest::Body::wrap_stream(pieces.inspect(move |_| *noted.lock() = Instant::now()));
    let exchange = async {
        let request = client.request(head.method, head.uri.to_string()).headers(head.headers);
        let (head, body) = Response::from(request.body(body).send().await?).into_parts();
        Ok::<_, reqwest::Error>(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    // A link that took long to accept the body takes long to deliver the end of it.
    let deadline = || {
        let last = *progressed.lock();
        last + patience + (last - start)
    };
    let stall = async {
        while Instant::now() < deadline() {
            tokio::time::sleep_until(deadline().into()).await;
        }
    };
    tokio::select! {
        reply = exchange => reply.map_err(|error| HttpError::new(HttpErrorKind::Request, error.without_url())),
        () = stall => Err(HttpError::new(HttpErrorKind::Timeout, std::io::Error::other("the upload has stalled"))),
    }
}

fn pieces_of(part: Bytes) -> impl stream::Stream<Item = Result<Bytes, HttpError>> {
    let starts = (0..part.len()).step_by(PIECE_BYTES);
    stream::iter(starts.map(move |at| Ok(part.slice(at..part.len().min(at + PIECE_BYTES)))))
}
