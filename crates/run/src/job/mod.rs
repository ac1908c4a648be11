//! The job's processes: starting them, passing signals on, and waiting for the last. They share
//! Tender's terminal, streams and process group.

pub(crate) mod outside;
pub(crate) mod pause;
pub(crate) mod plain_saves;
pub(crate) mod probe;
pub(crate) mod processes;
pub(crate) mod provenance;
pub(crate) mod secrets;
pub(crate) mod stand_in;
pub(crate) mod whereabouts;
pub(crate) mod witness;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use processes::{Descendant, descendants};
use rustix::process::{Pid, Signal, WaitOptions, getpgid, getpgrp, kill_process};
use signal_hook::consts::{
    SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU,
};
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::iterator::{Signals, SignalsInfo};
use signal_hook::low_level::siginfo::Cause;
use tender_pool::Outcome;
use tender_saves::Ending;
use witness::Witness;

use crate::launch::Launch;
use crate::observer::{Observer, list_some};

/// The signals by which people and schedulers end a job.
pub const PASSED_ON: [i32; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
/// How often to look for descendants, once the job's first process has ended.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How long the work after the job has to stop by itself, after an interrupt.
const BRAKING: Duration = Duration::from_secs(2);
const TELL_AFTER: Duration = Duration::from_secs(3);
/// A process that has outlived the job and used under 1% of a core for this long is a server, and
/// may never end.
const IDLE: Duration = Duration::from_secs(30);
const IDLE_TICKS: u64 = 30;

pub(crate) enum Event {
    Signal {
        number: i32,
        is_from_keyboard: bool,
    },
    /// Everything that could be stored has been.
    Finished,
}

pub(crate) struct Job {
    child: Pid,
    /// The exit status as a shell would report it, once the first process has ended.
    code: Option<u8>,
    was_killed: bool,
    signalled: Option<Instant>,
    grace: Option<Duration>,
    witness: Witness,
    events: Receiver<Event>,
}

#[derive(Clone, Copy)]
pub(crate) struct Exit {
    pub(crate) code: u8,
    pub(crate) outcome: Outcome,
}

impl Exit {
    /// Whether a signal ended the job, going by its status as a shell reports it.
    pub(crate) fn was_killed(self) -> bool {
        self.code > 128
    }

    pub(crate) fn ending(self) -> Ending {
        match self {
            Self { outcome: Outcome::Succeeded, .. } => Ending::Succeeded,
            Self { code: 0, outcome: Outcome::Preempted } => Ending::Stopped,
            _ => Ending::Died,
        }
    }
}

/// Finds a mistyped command before anything is restored, and before other nodes start theirs.
pub(crate) fn check_program(command: &[OsString], is_restored: bool) -> tender_pool::Result<()> {
    let program = Path::new(command.first().map_or("".as_ref(), OsString::as_os_str));
    let is_found = match std::env::var_os("PATH").filter(|_| program.components().count() == 1) {
        Some(folders) => {
            std::env::split_paths(&folders).any(|folder| folder.join(program).is_file())
        }
        // A relative path may be in the output that is about to be restored.
        None => program.is_relative() && !is_restored || program.is_file(),
    };
    if is_found { Ok(()) } else { Err(not_started(command, &io::ErrorKind::NotFound.into())) }
}

/// Whether a command runs a shell, which may exit with 0 though a program that it ran has crashed.
pub(crate) fn has_shell(command: &[OsString]) -> bool {
    let is_shell = |word: &Path| {
        let name = word.extension().or(word.file_name()).and_then(|name| name.to_str());
        matches!(name, Some("sh" | "bash" | "dash" | "ksh" | "zsh" | "fish" | "make"))
    };
    // A script's first line names its interpreter.
    let mut start = String::new();
    let script = command.first().and_then(|program| File::open(program).ok());
    let _ = script.map(|script| BufReader::new(script.take(256)).read_line(&mut start));
    let interpreter = start.strip_prefix("#!").unwrap_or_default().split_whitespace();
    command.iter().map(Path::new).chain(interpreter.map(Path::new)).any(is_shell)
}

pub(crate) fn not_started(command: &[OsString], error: &io::Error) -> tender_pool::Error {
    let program = command.first().cloned().unwrap_or_default();
    let cause = if error.kind() == io::ErrorKind::NotFound {
        "it was not found".into()
    } else {
        error.to_string()
    };
    tender_pool::Error::Refused(format!(
        "{} could not be started: {cause}; check the command after `--`",
        program.display()
    ))
}

/// Whether the signal was ignored when Tender started, as under `nohup`.
pub fn is_ignored(signal: &i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Whether SIGINT and SIGTERM end Tender, as they do until a job starts.
static IS_MORTAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// Lets SIGINT and SIGTERM end Tender as process 1. The kernel drops a signal that a container's
/// first process does not handle. Call this at once.
pub fn heed_signals_as_first_process() {
    for signal in [SIGINT, SIGTERM]
        .into_iter()
        .filter(|signal| std::process::id() == 1 && !is_ignored(signal))
    {
        let _ = signal_hook::flag::register_conditional_shutdown(
            signal,
            128 + signal,
            IS_MORTAL.clone(),
        );
    }
}

/// Makes a signal that comes before the job has started unmount everything before it ends Tender,
/// so that no dead mount is left.
pub(crate) fn unmount_at_signals() -> tender_pool::Result<()> {
    let failed = |error| tender_pool::Error::of_read("catching signals", error);
    let mut signals =
        Signals::new(PASSED_ON.into_iter().filter(|signal| !is_ignored(signal))).map_err(failed)?;
    let watch = move || {
        for signal in signals.forever().filter(|_| IS_MORTAL.load(Ordering::SeqCst)) {
            tender_mount::unmount_all_and(|| {
                _ = signal_hook::low_level::emulate_default_handler(signal)
            });
        }
    };
    std::thread::Builder::new().name("notify-signals".into()).spawn(watch).map(drop).map_err(failed)
}

impl Job {
    /// Starts the job. From here on, the signals that are meant for the job are caught. Call it on
    /// the main thread, which is the one that orphans are given to.
    pub(crate) fn start(
        &Launch { ref command, inside, grace, .. }: &Launch,
        variables: Vec<(&str, OsString)>,
    ) -> io::Result<(Self, Sender<Event>)> {
        let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        // The job inherits an ignored signal only if it is still ignored here.
        let (ignored, others): (Vec<_>, Vec<_>) = PASSED_ON.into_iter().partition(is_ignored);
        let mut signals = SignalsInfo::<WithOrigin>::new(others.into_iter().chain([SIGCHLD]))?;
        IS_MORTAL.store(false, Ordering::SeqCst);
        #[cfg(target_os = "linux")]
        let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        let mut job = Command::new(program);
        job.args(arguments);
        if let Some(host) = inside {
            processes::count_as_job(host);
            job = stand_in::command(&variables);
        }
        let child = Pid::from_child(&job.envs(variables).spawn()?);
        ignored
            .into_iter()
            .filter(|&signal| signal != SIGHUP)
            .for_each(|signal| _ = signals.add_signal(signal));
        let (send, events) = mpsc::channel();
        let relay = send.clone();
        std::thread::Builder::new().name("notify-signals".into()).spawn(move || {
            signals.forever().try_for_each(|origin| {
                // A key at the terminal signals the whole foreground group.
                let is_from_keyboard =
                    origin.cause == Cause::Kernel && matches!(origin.signal, SIGINT | SIGQUIT);
                relay.send(Event::Signal { number: origin.signal, is_from_keyboard })
            })
        })?;
        Ok((
            Self {
                child,
                code: None,
                was_killed: false,
                signalled: None,
                grace,
                witness: Witness::new(),
                events,
            },
            send,
        ))
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.as_raw_pid() as u32
    }

    /// Returns when the job and all that it started have ended. `on_signal` is called at each signal.
    pub(crate) fn wait(&mut self, observer: &dyn Observer, on_signal: impl Fn()) -> Exit {
        let (mut lingering, mut is_killing) = (None, false);
        loop {
            self.reap();
            if let Some(code) = self.code
                && !self.is_outlived(&mut lingering, observer)
            {
                let code = if is_killing && code == 0 { 128 + SIGKILL as u8 } else { code };
                let outcome = match code {
                    _ if self.signalled.is_some() || self.was_killed => Outcome::Preempted,
                    0 => Outcome::Succeeded,
                    _ => Outcome::Failed,
                };
                return Exit { code, outcome };
            }
            // The last fifth of a short grace is kept for the report.
            let left = self.time_left(|grace| (grace / 5).min(Duration::from_secs(2)));
            if left.is_zero() {
                if !std::mem::replace(&mut is_killing, true) {
                    observer.warn("--grace is nearly up, so the job is killed");
                }
                self.targets(false)
                    .into_iter()
                    .for_each(|target| _ = kill_process(target, Signal::KILL));
            }
            let pause = if self.code.is_some() || is_killing { LOOK_EVERY } else { left };
            if let Ok(Event::Signal { number, is_from_keyboard }) = self.events.recv_timeout(pause)
                && number != SIGCHLD
            {
                self.signalled.get_or_insert_with(Instant::now);
                on_signal();
                self.pass_on(number, is_from_keyboard);
            }
        }
    }

    /// After the job: returns true at [`Event::Finished`], or false when the grace is over or an interrupt goes unheeded.
    pub(crate) fn wait_for_finish(&mut self, on_signal: impl Fn(i32)) -> bool {
        self.witness.dismiss();
        let mut interrupted = None::<Instant>;
        loop {
            let left = self.time_left(|grace| (grace / 20).min(Duration::from_millis(500)));
            let left =
                interrupted.map_or(left, |since| left.min(BRAKING.saturating_sub(since.elapsed())));
            match self.events.recv_timeout(left) {
                Ok(Event::Signal { number: SIGCHLD, .. }) => _ = self.reap(),
                Ok(Event::Signal { number, .. }) => {
                    // A sender may signal a process and then its group.
                    if self.signalled.is_none_or(|first| first.elapsed() > witness::ECHO) {
                        on_signal(number);
                        interrupted = interrupted.or((number == SIGINT).then(Instant::now));
                    }
                    self.signalled.get_or_insert_with(Instant::now);
                }
                event => return event.is_ok(),
            }
        }
    }

    /// The time left of the grace, less a reserve.
    fn time_left(&self, reserve: impl Fn(Duration) -> Duration) -> Duration {
        let left = |(since, grace): (Instant, Duration)| {
            (grace - reserve(grace)).saturating_sub(since.elapsed())
        };
        self.signalled.zip(self.grace).map_or(Duration::MAX, left)
    }

    /// Collects the children that have ended, orphans among them. Returns whether there were any.
    fn reap(&mut self) -> bool {
        let mut has_reaped = false;
        /// Linux's `__WNOTHREAD`, which leaves the children of other threads, such as a
        /// `credential_process`, to those threads.
        const OWN_THREAD: u32 = if cfg!(target_os = "linux") { 0x2000_0000 } else { 0 };
        while let Ok(Some((id, status))) =
            rustix::process::wait(WaitOptions::NOHANG | WaitOptions::from_bits_retain(OWN_THREAD))
        {
            let signal = status.terminating_signal();
            if id == self.child {
                self.was_killed = signal.is_some();
                self.code =
                    Some(signal.map(|signal| 128 + signal).or(status.exit_status()).unwrap_or(1)
                        as u8);
            }
            self.witness.note_end(id, signal);
            has_reaped = true;
        }
        has_reaped
    }

    fn others(&self) -> Vec<Descendant> {
        descendants().into_iter().filter(|process| !self.witness.is(process.id)).collect()
    }

    /// The processes to signal. With `only_children`, that is the job's first process while it
    /// lives, and then the children that it has left. Otherwise it is all of them.
    fn targets(&self, only_children: bool) -> Vec<Pid> {
        let first = self.code.is_none().then_some(self.child);
        let others = if only_children && first.is_some() { Vec::new() } else { self.others() };
        let others = others.into_iter().filter(|process| process.is_child || !only_children);
        first
            .into_iter()
            .chain(others.filter_map(|process| Pid::from_raw(process.id as i32)))
            .collect()
    }

    /// Gives the job the signal, unless it has it already.
    fn pass_on(&mut self, number: i32, is_from_keyboard: bool) {
        let (targets, asked) = (self.targets(true), Instant::now());
        while !is_from_keyboard && !self.witness.has_had(number) && asked.elapsed() < witness::DELAY
        {
            std::thread::sleep(witness::DELAY / 10);
            self.reap();
        }
        let is_for_all = is_from_keyboard || self.witness.has_had(number);
        let is_living = |target: &Pid| *target != self.child || self.code.is_none();
        for target in targets
            .into_iter()
            .filter(is_living)
            .filter(|&target| !(is_for_all && getpgid(Some(target)) == Ok(getpgrp())))
        {
            let _ = Signal::from_named_raw(number).map(|signal| kill_process(target, signal));
        }
    }

    /// Whether something that the job started is still worth waiting for.
    fn is_outlived(&mut self, lingering: &mut Option<Lingering>, observer: &dyn Observer) -> bool {
        let others = self.others();
        let (ticks, now) =
            (others.iter().map(|process| process.ticks).sum::<u64>(), Instant::now());
        let lingering = lingering.get_or_insert(Lingering { began: Some(now), active: now, ticks });
        let names = || list_some(others.iter().map(Descendant::label));
        if ticks.abs_diff(lingering.ticks) >= IDLE_TICKS {
            (lingering.active, lingering.ticks) = (now, ticks);
        }
        if others.is_empty() {
            // A process that ended during the look may have left a child that the look missed.
            return self.reap();
        }
        if lingering.began.take_if(|began| began.elapsed() > TELL_AFTER).is_some() {
            let advice = if self.was_killed && self.signalled.is_some() {
                "; the signal ended only their parent, so send it again, and start them with `exec` next time"
            } else {
                ""
            };
            observer.note(&format!("waiting for what the job left running: {}{advice}", names()));
        }
        let is_idle = lingering.active.elapsed() > IDLE;
        if is_idle {
            observer.warn(&format!("no longer waiting for {}: it is idle", names()));
        }
        !is_idle
    }
}

/// Processes that have outlived the job's first.
struct Lingering {
    /// When the wait began. `None` once the user has been told.
    began: Option<Instant>,
    /// When the processes last used the processor, and how much they had used then.
    active: Instant,
    ticks: u64,
}
