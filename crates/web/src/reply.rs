//! Refusals, and bodies that are read from the pool as they are sent.

use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tender_pool::Error;
use tender_storage::ErrorKind;

use crate::{Route, Server};

const PIECES_QUEUED: usize = 1;

pub(crate) struct Refusal {
    status: StatusCode,
    /// The error code that a Hub client goes by.
    code: Option<&'static str>,
    message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, code: None, message: message.into() }
    }

    pub(crate) fn not_found(code: &'static str, message: String) -> Self {
        Self { code: Some(code), ..Self::new(StatusCode::NOT_FOUND, message) }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match (&error, error.storage_kind()) {
            (Error::Missing(_), _) => return Self::not_found("EntryNotFound", error.to_string()),
            (Error::Refused(_), _) => StatusCode::BAD_REQUEST,
            (_, Some(ErrorKind::Archived)) => StatusCode::CONFLICT,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let plain = self.message.replace(|c: char| c != ' ' && !c.is_ascii_graphic(), "?");
        let headers = [
            ("x-error-message", format!("{plain:.1000}")),
            ("x-content-type-options", "nosniff".into()),
        ];
        let code = self.code.map(|code| [("x-error-code", code)]);
        (self.status, headers, code, self.message + "\n").into_response()
    }
}

pub(crate) type Sink<'a> = &'a mut dyn FnMut(Bytes) -> tender_pool::Result<()>;

/// A streamed body. `produce` runs on a thread of its own. If it fails, the body ends short of its
/// stated length.
pub(crate) fn streamed(
    server: &Arc<Server>,
    route: Route,
    produce: impl FnOnce(Sink<'_>) -> tender_pool::Result<()> + Send + 'static,
) -> Body {
    let ((sender, mut receiver), server) =
        (tokio::sync::mpsc::channel(PIECES_QUEUED), server.clone());
    tokio::task::spawn_blocking(move || {
        let produced = produce(&mut |piece| {
            server.metrics.count_sent(route, piece.len());
            sender.blocking_send(Ok(piece)).map_err(|_| Error::Cancelled)
        });
        if let Some(error) = produced.err().filter(|error| !matches!(error, Error::Cancelled)) {
            server.metrics.count_broken();
            server.feeds.pool().warn(&format!("a reply was cut short: {error}"));
            let _ = sender.blocking_send(Err(io::Error::other(error)));
        }
    });
    Body::from_stream(futures::stream::poll_fn(move |context| receiver.poll_recv(context)))
}
