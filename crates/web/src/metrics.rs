//! Counters, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tender_pool::Pool;

#[derive(Clone, Copy)]
pub(crate) enum Route {
    Chunks,
    Hub,
    Metrics,
    Reports,
}

const ROUTES: [&str; 4] = ["chunks", "hub", "metrics", "reports"];

#[derive(Default)]
pub(crate) struct Metrics {
    /// By route and status.
    requests: Mutex<BTreeMap<(&'static str, u16), u64>>,
    sent: [AtomicU64; ROUTES.len()],
    broken: AtomicU64,
}

fn counter(name: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let lines =
        samples.into_iter().map(|(labels, value)| format!("tender_{name}_total{labels} {value}\n"));
    format!(
        "# HELP tender_{name}_total {help}\n# TYPE tender_{name}_total counter\n{}",
        String::from_iter(lines)
    )
}

fn by<const N: usize>(label: &str, samples: [(&str, u64); N]) -> [(String, u64); N] {
    samples.map(|(name, value)| (format!("{{{label}=\"{name}\"}}"), value))
}

impl Metrics {
    pub(crate) fn count(&self, route: Route, status: StatusCode) {
        *self.requests.lock().entry((ROUTES[route as usize], status.as_u16())).or_default() += 1;
    }

    pub(crate) fn count_sent(&self, route: Route, bytes: usize) {
        self.sent[route as usize].fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn count_broken(&self) {
        self.broken.fetch_add(1, Relaxed);
    }

    pub(crate) fn page(&self, pool: &Pool) -> Response {
        let (traffic, made) = (pool.traffic(), pool.requests());
        let requests = self.requests.lock().clone().into_iter();
        let requests = requests.map(|((route, status), count)| {
            (format!("{{route=\"{route}\",status=\"{status}\"}}"), count)
        });
        let sent = [0, 1].map(|route| (ROUTES[route], self.sent[route].load(Relaxed)));
        let read = [("cache", traffic.cache_bytes()), ("pool", traffic.pool_bytes())];
        let text = [
            counter("requests", "Requests answered.", requests),
            counter("sent_bytes", "Bytes of data sent.", by("route", sent)),
            counter(
                "broken_replies",
                "Replies cut short by a failed read.",
                [(String::new(), self.broken.load(Relaxed))],
            ),
            counter(
                "read_bytes",
                "Decoded bytes read, by where they were found.",
                by("from", read),
            ),
            counter(
                "pool_requests",
                "Requests made of the pool's home tier.",
                by("kind", [("read", made.reads), ("list", made.lists)]),
            ),
        ];
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text.concat()).into_response()
    }
}
