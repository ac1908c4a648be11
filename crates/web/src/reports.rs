//! Reports, made as they are asked for: `/` for the pool, and `/?run=NAME` for a run.

use axum::http::Uri;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY};
use axum::response::{Html, IntoResponse, Response};
use tender_pool::Pool;
use url::form_urlencoded;

use crate::Gauge;
use crate::page::{POLICY, Page};
use crate::{Refusal, Server};

/// Makes the page of a run, or of the whole pool.
pub struct Reporter {
    pub page: fn(&Pool, Option<&str>) -> tender_pool::Result<Page>,
    pub gauges: fn(&Pool) -> tender_pool::Result<Vec<Gauge>>,
}

/// The link to a run's report. It is relative, so that it works behind a proxy.
pub fn href_of_run(run: &str) -> String {
    format!("?run={}", String::from_iter(form_urlencoded::byte_serialize(run.as_bytes())))
}

pub(crate) fn answer(server: &Server, uri: &Uri) -> Result<Response, Refusal> {
    let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let run = query.find(|(key, _)| key == "run").map(|(_, run)| run);
    let reporter = server.reporter.lock();
    server.feeds.pool().refresh()?;
    let page = (reporter.page)(server.feeds.pool(), run.as_deref())?;
    let headers = [(CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-store")];
    Ok((headers, Html(page.to_html())).into_response())
}
