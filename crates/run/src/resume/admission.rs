//! Whether a launch may start, and what has changed since the attempt before.

use jiff::{SignedDuration, Timestamp};
use tender_pool::{Attempt, Error, Kind, Lease, Outcome, Pool, Result, Run, State};

use crate::job::processes::Process;
use crate::job::secrets;
use crate::launch::{Launch, job_name};
use crate::observer::Observer;

/// The note in which a running attempt says, each minute, what time it is.
const ALIVE: &str = "alive";
/// An attempt on another machine that has said nothing for this long is taken for dead.
const SILENCE: SignedDuration = SignedDuration::from_mins(3);

pub(crate) fn last_attempt<'a>(
    state: &'a State,
    launch: &Launch,
) -> Option<(&'a Run, &'a Attempt)> {
    let run = state.runs.get(&launch.name)?;
    Some((run, run.attempts.values().next_back()?))
}

pub(crate) fn outcome_of(run: &Run, attempt: &Attempt) -> Option<Outcome> {
    run.reports.get(&attempt.number)?.outcome
}

pub(crate) fn check_name(state: &State, launch: &Launch, owner: &str) -> Result<()> {
    match last_attempt(state, launch) {
        Some((_, last)) if last.owner != owner && !launch.start.take_over => {
            Err(Error::Refused(format!(
                "{} belongs to {}, and you are {owner}; choose another --name, or add --take-over",
                launch.name, last.owner
            )))
        }
        Some(_) => Ok(()),
        None => {
            let mut live = state.names.get(&launch.name).into_iter().flat_map(|own| own.live());
            live.find(|own| matches!(own.kind, Kind::Dataset | Kind::Derived)).map_or(
                Ok(()),
                |own| {
                    Err(Error::Refused(format!(
                        "{} is the name of a dataset; choose another --name",
                        own.name
                    )))
                },
            )
        }
    }
}

/// Refuses a name that an unrelated job is running under. Two people who pick one name must not
/// resume from each other's checkpoints, or prune them. A relaunch has the same command, the same
/// folder or the same job, and is never refused.
pub(crate) fn check_unrelated(pool: &Pool, launch: &Launch, out: &std::path::Path) -> Result<()> {
    let state = pool.state();
    let Some((run, last)) = last_attempt(&state, launch) else { return Ok(()) };
    let is_related =
        last.out == out.to_string_lossy() || last.job.is_some() && last.job == job_name();
    if is_related
        || launch.start.take_over
        || outcome_of(run, last).is_some()
        || pool.command_of(last)? == secrets::masked(&launch.command)
        || !is_alive(pool, &state, last)?
    {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "{} is still running as another job, which {} started in {}; choose another --name, or add --take-over",
        launch.name, last.owner, last.out
    )))
}

fn is_alive(pool: &Pool, state: &State, attempt: &Attempt) -> Result<bool> {
    let mut leases =
        state.leases.iter().filter(|(_, lease)| lease.run.as_ref() == Some(&attempt.run));
    let Some((&lease, _)) = leases.next() else { return Ok(false) };
    if let Some(is_alive) = attempt.process.as_deref().and_then(Process::is_named_alive) {
        return Ok(is_alive);
    }
    let said = pool
        .read_note(lease, ALIVE)?
        .and_then(|note| std::str::from_utf8(&note).ok()?.parse::<Timestamp>().ok());
    Ok(pool.options().environment.now().duration_since(said.unwrap_or(attempt.started)) < SILENCE)
}

/// Posts the `ALIVE` note. Call it each minute while the job runs. One that is missed does no harm.
pub(crate) fn say_alive(lease: &Lease) {
    let _ = lease.post(ALIVE, lease.pool().options().environment.now().to_string().into());
}

/// Refuses a finished run, without `--again`. A trainer that resumes one may train past its end,
/// and rotate its last checkpoint away.
pub(crate) fn check_unfinished(state: &State, launch: &Launch) -> Result<()> {
    match last_attempt(state, launch) {
        Some((run, last))
            if outcome_of(run, last) == Some(Outcome::Succeeded) && !launch.start.again =>
        {
            Err(Error::Refused(format!(
                "{} has finished; add --again to go on with it, or --fresh to start over",
                launch.name
            )))
        }
        _ => Ok(()),
    }
}

/// Warns of what has changed since the last attempt, for one that goes on from a checkpoint of the
/// same run.
pub(crate) fn warn_of_changes(
    pool: &Pool,
    new: &Attempt,
    command: &[String],
    observer: &dyn Observer,
) {
    let state = pool.state();
    let earlier =
        state.runs.get(&new.run).and_then(|run| run.attempts.range(..new.number).next_back());
    let Some((number, old)) = earlier else { return };
    let warn = |what: &str, old: String, new: String, risk: &str| {
        if old != new {
            observer.warn(&format!(
                "the {what} has changed since attempt {number}, from {old} to {new}{risk}"
            ));
        }
    };
    warn(
        "output path",
        old.out.clone(),
        new.out.clone(),
        "; paths inside the checkpoint may be stale",
    );
    if let Some(earlier) = pool.command_of(old).ok().filter(|earlier| !earlier.is_empty()) {
        let [was, is] = differing(&earlier, command);
        warn("command", was, is, "");
    }
    let size = |attempt: &Attempt| match attempt
        .accelerators
        .filter(|_| old.accelerators.and(new.accelerators).is_some())
    {
        Some(count) => format!("{} node(s) with {count} GPU(s)", attempt.nodes),
        None => format!("{} node(s)", attempt.nodes),
    };
    warn("world size", size(old), size(new), RESHARDING);
}

const RESHARDING: &str = "; not every framework can resume across that";

/// Warns if the world size has changed. Call it once the job has said how many ranks it has.
pub(crate) fn warn_of_world_size(
    state: &State,
    new: &Attempt,
    world: u32,
    observer: &dyn Observer,
) {
    let reports =
        state.runs.get(&new.run).into_iter().flat_map(|run| run.reports.range(..new.number).rev());
    let old = reports.into_iter().find_map(|(number, report)| Some((number, report.world_size?)));
    if let Some((number, old)) = old.filter(|(_, old)| *old != world) {
        observer.warn(&format!(
            "the world size has changed since attempt {number}, from {old} to {world}{RESHARDING}"
        ));
    }
}

/// What is left of two commands without their common start and end, but for an option's name.
fn differing(old: &[String], new: &[String]) -> [String; 2] {
    const SHOWN_BYTES: usize = 200;
    let start = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    let end = old[start..]
        .iter()
        .rev()
        .zip(new[start..].iter().rev())
        .take_while(|(a, b)| a == b)
        .count();
    [old, new].map(|command| {
        let text = command[start.saturating_sub(1)..command.len() - end].join(" ");
        if text.len() > SHOWN_BYTES {
            format!(
                "`{}…` ({:.6})",
                &text[..text.floor_char_boundary(SHOWN_BYTES)],
                tender_codec::Hash::of(text.as_bytes())
            )
        } else {
            format!("`{text}`")
        }
    })
}
