//! Pausing processes, so that they go on even if Tender is killed meanwhile.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

/// A shell script that reads the ids of the paused processes, and continues them when its input
/// closes.
const WAKER: &str = r#"while read id; do all="$all $id"; done; kill -CONT $all"#;

/// A set of paused processes, which go on when this is dropped.
pub(crate) struct Pause {
    paused: BTreeSet<u32>,
    waker: Option<Child>,
}

impl Pause {
    pub(crate) fn new() -> Self {
        let mut waker = Command::new("sh");
        waker.args(["-c", WAKER]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { paused: BTreeSet::new(), waker: waker.spawn().ok() }
    }

    /// Pauses a process. Another user's is passed over.
    pub(crate) fn add(&mut self, id: u32) {
        if self.waker.as_ref().is_some_and(|waker| waker.id() == id) || !self.paused.insert(id) {
            return;
        }
        if let Some(input) = self.waker.as_mut().and_then(|waker| waker.stdin.as_mut()) {
            let _ = writeln!(input, "{id}");
        }
        send(id, Signal::STOP);
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.paused.iter().for_each(|id| send(*id, Signal::CONT));
        if let Some(waker) = &mut self.waker {
            let _ = waker.kill().and_then(|()| waker.wait());
        }
    }
}

fn send(id: u32, signal: Signal) {
    if let Some(process) = Pid::from_raw(id as i32) {
        let _ = kill_process(process, signal);
    }
}
