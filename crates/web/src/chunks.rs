//! Another Tender's request for chunks.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tender_pool::{ChunkRequest, Error, Ref, State};

use crate::gate::ReadScope;
use crate::reply::streamed;
use crate::{Refusal, Route, Server};

/// For how long a version may still be served after it is removed.
const STALENESS: Duration = Duration::from_secs(60);

pub(crate) fn answer(
    server: &Arc<Server>,
    scope: &ReadScope,
    body: &[u8],
) -> Result<Response, Refusal> {
    let request: ChunkRequest = serde_json::from_slice(body)
        .map_err(|_| Refusal::new(StatusCode::BAD_REQUEST, "the request is not understood"))?;
    if request.pool != server.feeds.pool().state().pool {
        return Err(Error::Missing("this server is for another pool".into()).into());
    }
    let find = |state: &State| {
        let id = state.id_now(request.version.clone());
        scope.check(&id.name)?;
        Ok::<_, Refusal>(state.resolve(&Ref::from(&id))?)
    };
    let version = server.feeds.ask(STALENESS, find)?;
    let reply = server.feeds.of(&version)?.reply_to(&request, scope.is_whole_pool())?;
    let frames = server.frames.clone();
    let send =
        move |sink: crate::reply::Sink<'_>| reply.send(&frames, &mut |chunks| sink(chunks.into()));
    Ok(streamed(server, Route::Chunks, send).into_response())
}
