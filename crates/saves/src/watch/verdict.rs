//! Whether the save that the job is on has ended.

use std::time::Duration;

use tender_layouts::may_be_result;

use super::job::{Ending, JobActivity, LONG_QUIET, QUIET};
use super::save::{PieceRole, PieceWrite, SaveEnd, WatchedSave};
use super::usual::{Lack, Usual};

/// A job that is killed closes its files a moment before its end is known.
const DYING: Duration = Duration::from_millis(250);

/// A reason to think that more is coming.
struct Doubt {
    reason: String,
    /// How long the job must be quiet for the doubt to pass. `None` if it never does by itself.
    lasts: Option<Duration>,
    /// Whether the save is cut short if the job ends first.
    is_fatal: bool,
}

/// How the save ended, or `None` while it is too early to say.
pub(super) fn fate_of<T>(
    save: &WatchedSave<T>,
    usual: &Usual,
    is_occasional: bool,
    job: &JobActivity,
) -> Option<SaveEnd> {
    let awaited = save.entries.iter().find(|entry| {
        entry.is_unfinished() && usual.places.contains_key(&entry.key) && entry.is_state()
    });
    if job.has_succeeded() {
        let after_death = || {
            let died = JobActivity { ending: Some(Ending::Died), ..*job };
            let SaveEnd::CutShort(reason) = fate_of(save, usual, is_occasional, &died)? else {
                return None;
            };
            Some(SaveEnd::of_shortfall(reason, job)).filter(|_| job.may_hide_crash)
        };
        let fate = if awaited.is_some() { SaveEnd::Partial } else { SaveEnd::Whole };
        return Some(doubt_of_size(save, job).or_else(after_death).unwrap_or(fate));
    }
    if let Some(entry) = awaited {
        return job.ending.map(|_| SaveEnd::CutShort(format!("{} is unfinished", entry.path)));
    }
    let changed = save.entries.iter().filter(|entry| entry.is_state() || !entry.is_unfinished());
    let changed = changed.map(|entry| entry.seen).max().unwrap_or_default();
    let is_sufficient = save.part() >= Some(PieceRole::Sufficient);
    let seen = if is_sufficient { save.seen() } else { changed };
    if job.has_gone_on_since(seen) {
        return Some(SaveEnd::Whole);
    }
    let quiet = if job.is_saving { Duration::ZERO } else { job.since(seen) };
    let mut doubts = doubts_of(save, usual, is_occasional, job);
    doubts.retain(|doubt| doubt.lasts.is_none_or(|lasts| quiet < lasts));
    if job.ending.is_none() {
        return if doubts.is_empty() { Some(SaveEnd::Whole) } else { None };
    }
    Some(
        doubts
            .into_iter()
            .find(|doubt| doubt.is_fatal)
            .map_or(SaveEnd::Whole, |doubt| SaveEnd::CutShort(doubt.reason)),
    )
}

/// Doubts a save that has a short piece. A job that says it succeeded has all its pieces held, even
/// those that a death would leave unfinished.
pub(super) fn doubt_of_size<T>(save: &WatchedSave<T>, job: &JobActivity) -> Option<SaveEnd> {
    let short = save.entries.iter().filter(|entry| entry.is_short && entry.is_held());
    let short = short.max_by_key(|entry| entry.has_no_end);
    let short = short.filter(|_| job.has_succeeded() && job.may_hide_crash)?;
    Some(if short.has_no_end || job.has_lost_program {
        SaveEnd::Doubtful(format!("{} looks cut short", short.path))
    } else {
        SaveEnd::Unusual(format!("{} has less in it than before", short.path))
    })
}

fn doubts_of<T>(
    save: &WatchedSave<T>,
    usual: &Usual,
    is_occasional: bool,
    job: &JobActivity,
) -> Vec<Doubt> {
    let part = save.part().unwrap_or(PieceRole::Note);
    let is_sufficient = part >= PieceRole::Sufficient;
    let mut doubts =
        Vec::from_iter(usual.lacking(save).iter().filter_map(|lack| doubt_of_lack(lack, part)));
    if let Some((entry, _)) = usual.stale(save).first() {
        let reason = format!("{} is from the save before", entry.path);
        doubts.push(Doubt { reason, lasts: None, is_fatal: true });
    }
    for entry in save.entries.iter().filter(|entry| entry.is_unfinished()) {
        let is_usual = usual.places.contains_key(&entry.key);
        if is_usual || entry.is_state() && !is_sufficient && part > PieceRole::Note {
            let reason = format!("{} is unfinished", entry.path);
            doubts.push(Doubt { reason, lasts: Some(LONG_QUIET), is_fatal: true });
        }
    }
    let is_new = |entry: &PieceWrite<T>| entry.is_held() && !usual.places.contains_key(&entry.key);
    if save.entries.iter().any(is_new) && (!is_sufficient || is_occasional) {
        // A job that the probe sees stepping will soon show that it has gone on.
        let lasts =
            if job.stepped.is_some() && part > PieceRole::Note { LONG_QUIET } else { QUIET };
        let is_fresh = job.is_saving || job.since(save.seen()) < QUIET;
        let is_fatal =
            job.was_killed && is_fresh && part == PieceRole::State && usual.places.is_empty();
        let reason = "the job ended before the save was seen to finish".into();
        doubts.push(Doubt { reason, lasts: Some(lasts), is_fatal });
    }
    let last = save.finished().max_by_key(|entry| (entry.time, entry.is_unchecked));
    if let Some(entry) = last.filter(|entry| entry.is_unchecked && entry.is_held()) {
        let reason = format!("the job was killed as it wrote {}", entry.path);
        let is_fatal = job.was_killed && job.since(entry.seen) < DYING;
        doubts.push(Doubt { reason, lasts: Some(QUIET), is_fatal });
    }
    doubts
}

fn doubt_of_lack(lack: &Lack<'_>, part: PieceRole) -> Option<Doubt> {
    let (is_note, is_regular) = (lack.place.part == PieceRole::Note, lack.place.saves > 1);
    let is_sufficient = part >= PieceRole::Sufficient;
    // A job that is stopped in an evaluation has finished its save.
    let is_evaluation = !lack.is_close && may_be_result(lack.key);
    let (lasts, is_fatal) = if is_note && !lack.follows || is_evaluation {
        return None;
    } else if is_note && !is_regular {
        (Some(LONG_QUIET), part > PieceRole::Note && (lack.says_the_step() || !is_sufficient))
    } else if lack.follows && lack.place.is_late && !is_regular {
        (Some(if is_sufficient { QUIET } else { LONG_QUIET }), !is_sufficient)
    } else if lack.follows {
        // A rank that hangs in a save is killed only minutes later, so no pause is long enough.
        (None, true)
    } else if !lack.is_close {
        return None;
    } else if is_regular {
        (Some(LONG_QUIET), true)
    } else {
        (Some(QUIET), !is_sufficient)
    };
    let reason = format!("it has no new {}, which the save before it had", lack.key);
    Some(Doubt { reason, lasts, is_fatal })
}
