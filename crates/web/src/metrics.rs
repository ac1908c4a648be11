//! Counters and gauges, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use tender_pool::Pool;

use crate::Server;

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
    /// Counts of requests, by route and status.
    requests: Mutex<BTreeMap<(&'static str, u16), u64>>,
    sent: [AtomicU64; ROUTES.len()],
    broken: AtomicU64,
    gauges: Mutex<Gauges>,
}

/// Working the gauges out reads the journal, so they are kept for this long.
const GAUGES_FRESH: Duration = Duration::from_secs(60);
/// A scrape waits this long for new gauges, and then goes on with the last.
const GAUGES_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Gauges {
    text: String,
    asked: Option<Instant>,
}

pub struct Gauge {
    pub name: &'static str,
    pub help: &'static str,
    /// The gauge's values, each with its team, if it has one.
    pub samples: Vec<(Option<String>, f64)>,
}

impl Gauge {
    fn text(&self) -> String {
        let Self { name, help, samples } = self;
        let line = |(team, value): &(Option<String>, f64)| {
            let escaped = team
                .as_ref()
                .map(|team| team.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"));
            let labels = escaped.map(|team| format!("{{team=\"{team}\"}}")).unwrap_or_default();
            format!("tender_{name}{labels} {value}\n")
        };
        format!(
            "# HELP tender_{name} {help}\n# TYPE tender_{name} gauge\n{}",
            String::from_iter(samples.iter().map(line))
        )
    }
}

pub(crate) fn answer(server: &Arc<Server>) -> Response {
    let mut gauges = server.metrics.gauges.lock();
    if gauges.asked.is_none_or(|asked| asked.elapsed() >= GAUGES_FRESH) {
        gauges.asked = Some(Instant::now());
        drop(gauges);
        let (server, (done, waiting)) = (server.clone(), std::sync::mpsc::channel::<()>());
        std::thread::spawn(move || {
            let (reporter, pool) = (server.reporter.lock(), server.feeds.pool());
            // With the pool out of reach there are no gauges, which an alert can tell from old
            // ones.
            let gauges = pool.refresh().and_then(|_| (reporter.gauges)(pool)).unwrap_or_default();
            server.metrics.gauges.lock().text = gauges.iter().map(Gauge::text).collect();
            drop(done);
        });
        let _ = waiting.recv_timeout(GAUGES_PATIENCE);
    } else {
        drop(gauges);
    }
    server.metrics.page(server.feeds.pool())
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

    fn page(&self, pool: &Pool) -> Response {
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
            self.gauges.lock().text.clone(),
        ];
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text.concat()).into_response()
    }
}
