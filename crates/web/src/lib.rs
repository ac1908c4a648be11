//! Report pages, and the zone's server: a read-only cache in front of a pool, for other Tenders and
//! for Hub clients, which also shows those pages live.

mod chunks;
mod gate;
mod hub;
mod listener;
mod metrics;
pub mod page;
mod peer;
mod reply;
mod reports;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::WWW_AUTHENTICATE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

use gate::Caller;
pub use gate::{Audience, limited_token};
use listener::Listener;
pub use listener::Tls;
pub use metrics::Gauge;
use metrics::{Metrics, Route};
pub use peer::can_tell_users;
use reply::Refusal;
pub use reports::{Reporter, href_of_run};
use tender_pool::{Feeds, Frames, Pool};
use tender_storage::Zone;
use tokio::signal::unix::{SignalKind, signal};

/// How long to wait for the journal. A Hub client gives up on a request after ten seconds.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(3);
const UNANSWERED: &str =
    "this is a Tender cache, which answers only the Hub's downloads and listings, / and /metrics";
const BODY_BYTES_MAX: usize = 4 << 20;

struct Server {
    feeds: Feeds,
    frames: Arc<Frames>,
    audience: Audience,
    metrics: Metrics,
    /// Makes the reports. A report folds the pool's whole history, so they are made one at a time.
    reporter: parking_lot::Mutex<Reporter>,
}

/// Serves until it is interrupted or terminated.
pub fn serve(
    pool: Pool,
    listener: TcpListener,
    tls: Option<Tls>,
    audience: Audience,
    reporter: Reporter,
) -> io::Result<()> {
    let frames = Frames::for_server_of(&pool);
    let (feeds, reporter) = (Feeds::new(pool, PATIENCE), reporter.into());
    let server =
        Arc::new(Server { feeds, frames, audience, metrics: Metrics::default(), reporter });
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let router = Router::new()
        .fallback(handle)
        .with_state(server.clone())
        .into_make_service_with_connect_info::<Caller>();
    let served = runtime.block_on(async {
        let listener = Listener::new(listener, tls)?;
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            served = axum::serve(listener, router) => served,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    });
    // Clients resume, or turn to the pool. The pool's own runtime must not end on one of these threads.
    runtime.shutdown_background();
    std::mem::forget(server);
    served
}

async fn handle(
    State(server): State<Arc<Server>>,
    ConnectInfo(caller): ConnectInfo<Caller>,
    request: Request,
) -> Response {
    let route = match request.uri().path() {
        Zone::ROUTE => Route::Chunks,
        "/metrics" => Route::Metrics,
        "/" => Route::Reports,
        _ => Route::Hub,
    };
    let mut response = answer(server.clone(), &caller, route, request).await.into_response();
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, gate::challenge(route));
    }
    server.metrics.count(route, response.status());
    response
}

async fn answer(
    server: Arc<Server>,
    caller: &Caller,
    route: Route,
    request: Request,
) -> Result<Response, Refusal> {
    let scope = gate::check(&server.audience, caller, route, request.headers())?;
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, BODY_BYTES_MAX).await;
    let body =
        body.map_err(|_| Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the request is too large"))?;
    let work = move || match (route, &head.method) {
        (Route::Chunks, &Method::POST) => chunks::answer(&server, &scope, &body),
        (Route::Metrics, &Method::GET) => {
            scope.check_whole_pool().map(|()| metrics::answer(&server))
        }
        (Route::Reports, &Method::GET | &Method::HEAD) => {
            scope.check_whole_pool().and_then(|()| reports::answer(&server, &head.uri))
        }
        (Route::Hub, &Method::GET | &Method::HEAD) => hub::answer(&server, &scope, &head),
        _ => Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, UNANSWERED)),
    };
    let failed = |_| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "the request failed");
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}
