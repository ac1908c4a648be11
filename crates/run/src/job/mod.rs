//! The job's process: starting it, and passing signals on. It shares Tender's terminal and streams.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::siginfo::Cause;

pub(crate) type Signals = SignalsInfo<WithOrigin>;

pub(crate) struct Job {
    child: Child,
}

pub(crate) struct Exit {
    /// As a shell would report it.
    pub(crate) code: u8,
    /// Whether a signal ended it, or asked it to end.
    pub(crate) was_signalled: bool,
}

/// Whether the signal was ignored when Tender started, as under `nohup`.
fn is_ignored(signal: &i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

impl Job {
    /// From here on, the signals that are meant for the job are caught.
    pub(crate) fn start(
        command: &[OsString],
        variables: Vec<(&str, OsString)>,
    ) -> io::Result<(Self, Signals)> {
        let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        // The job inherits an ignored signal only if it is still ignored here.
        let (ignored, others): (Vec<_>, Vec<_>) =
            [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().partition(is_ignored);
        let signals = Signals::new(others.into_iter().chain([SIGCHLD]))?;
        let child = Command::new(program).args(arguments).envs(variables).spawn()?;
        ignored
            .into_iter()
            .filter(|&signal| signal != SIGHUP)
            .for_each(|signal| _ = signals.add_signal(signal));
        Ok((Self { child }, signals))
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn wait(mut self, signals: &mut Signals, on_signal: impl Fn()) -> Exit {
        let mut was_signalled = false;
        loop {
            match self.child.try_wait() {
                Ok(None) => {}
                ended => return Exit::of(ended.ok().flatten(), was_signalled),
            }
            for origin in signals.wait().filter(|origin| origin.signal != SIGCHLD) {
                was_signalled |= !matches!(origin.signal, SIGUSR1 | SIGUSR2);
                on_signal();
                // A key at the terminal signals the whole foreground group, the job included.
                let is_from_keyboard =
                    origin.cause == Cause::Kernel && matches!(origin.signal, SIGINT | SIGQUIT);
                if let Some(signal) =
                    Signal::from_named_raw(origin.signal).filter(|_| !is_from_keyboard)
                {
                    let _ = kill_process(Pid::from_child(&self.child), signal);
                }
            }
        }
    }
}

impl Exit {
    fn of(status: Option<ExitStatus>, was_signalled: bool) -> Self {
        match status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => Self { code: code as u8, was_signalled },
            Some((_, Some(signal))) => Self { code: 128 + signal as u8, was_signalled: true },
            _ => Self { code: 1, was_signalled },
        }
    }
}
