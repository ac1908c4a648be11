//! Telling a signal for Tender alone from one for its whole group.
//!
//! Schedulers and `timeout` signal every process, so the job has the signal already, and many jobs
//! take a second as an order to quit without saving. A signal does not say whom else it was for. So
//! Tender keeps an idle process beside the job, which dies of any signal that both would get.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, setrlimit};

/// The witness's process name. Not "tender", so that `pkill tender` passes it by.
const NAME: &str = "signal-witness";
/// How long a signal waits to be passed on, while a scheduler goes through the processes.
pub(super) const DELAY: Duration = Duration::from_millis(50);
/// For how long one signal to the group may still be arriving.
pub(super) const ECHO: Duration = Duration::from_millis(300);

pub(super) struct Witness {
    process: Option<Child>,
    /// The signal that ended the last witness process, and when.
    seen: Option<(i32, Instant)>,
}

/// Serves as a witness and returns true, if this process was started as one. Call it first in
/// `main`.
pub fn serve_if_witness() -> bool {
    let is_witness = std::env::args_os().next().is_some_and(|name| name == NAME);
    if is_witness {
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        let _ = io::stdin().read(&mut [0]);
    }
    is_witness
}

pub(super) fn is_witness(id: u32) -> bool {
    std::fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|name| name.starts_with(NAME.as_bytes()))
}

fn start() -> Option<Child> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0(NAME)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .ok()
}

impl Witness {
    pub(super) fn new() -> Self {
        Self { process: start(), seen: None }
    }

    pub(super) fn is(&self, id: u32) -> bool {
        self.process.as_ref().is_some_and(|process| process.id() == id)
    }

    /// Tells the witness of any child that has been reaped.
    pub(super) fn note_end(&mut self, id: Pid, signal: Option<i32>) {
        if self.is(id.as_raw_pid() as u32) {
            self.seen = signal.map(|signal| (signal, Instant::now()));
            self.process =
                signal.filter(|signal| super::PASSED_ON.contains(signal)).and_then(|_| start());
        }
    }

    pub(super) fn has_had(&self, signal: i32) -> bool {
        self.seen.is_some_and(|(seen, when)| seen == signal && when.elapsed() < ECHO)
    }

    pub(super) fn dismiss(&mut self) {
        let _ = self.process.take().map(|mut process| process.kill().and_then(|()| process.wait()));
    }
}
