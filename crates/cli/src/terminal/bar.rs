//! A progress bar on stderr, for work that lasts long enough to need one.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tender_pool::{Progress, show_path};

use super::units;

const FIRST_DRAW: Duration = Duration::from_millis(400);
const REDRAW: Duration = Duration::from_millis(100);
/// How often a log gets a line of progress, in place of a bar.
const LOG_EVERY: Duration = Duration::from_secs(30);
const TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
/// The bar's template for work whose size is not known.
const OPEN_TEMPLATE: &str = "{msg} {decimal_bytes} {elapsed}";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A progress bar, shown until it is dropped.
pub(crate) struct Bar {
    pub(crate) progress: Arc<Progress>,
    drawing: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Bar {
    pub(crate) fn new(label: &str) -> Self {
        Self::of(label, Arc::default())
    }

    pub(crate) fn of(label: &str, progress: Arc<Progress>) -> Self {
        let (label, watched, (stop, stopped)) =
            (show_path(label.as_bytes()), progress.clone(), mpsc::channel());
        let draw = move || {
            let outlasts = |pause| stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
            if !io::stderr().is_terminal() {
                while outlasts(LOG_EVERY) {
                    let (done, total) = watched.position();
                    let of = if total > 0 {
                        format!(" of {}", units::bytes(total))
                    } else {
                        String::new()
                    };
                    super::note(&match done.max(total) {
                        0 => label.clone(),
                        _ => format!("{label}: {}{of}", units::bytes(done)),
                    });
                }
            } else if outlasts(FIRST_DRAW) {
                let style = |template| {
                    ProgressStyle::with_template(template)
                        .unwrap_or_else(|_| ProgressStyle::default_bar())
                };
                let bar = BARS.add(ProgressBar::no_length().with_message(label));
                while outlasts(REDRAW) {
                    let (done, total) = watched.position();
                    bar.set_style(style(match (done, total) {
                        (0, 0) => "{msg} {elapsed}",
                        (_, 0) => OPEN_TEMPLATE,
                        _ => TEMPLATE,
                    }));
                    bar.update(|state| {
                        state.set_len(total);
                        state.set_pos(done);
                    });
                }
                bar.finish_and_clear();
            }
        };
        Self {
            progress,
            drawing: std::thread::Builder::new().spawn(draw).ok().map(|thread| (stop, thread)),
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.drawing.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

pub(super) fn suspend(write: impl FnOnce()) {
    BARS.suspend(write);
}
