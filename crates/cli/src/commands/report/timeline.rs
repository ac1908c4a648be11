//! A run's attempts, as computing and waiting.

use std::time::Duration;

use tender_cost::{AttemptUsage, Cause, Waits};
use tender_ledger::StoredCheckpoint;
use tender_lifecycle::Books;
use tender_web::page::{Block, Segment, Timeline, Track};

use super::checkpoints::title;
use crate::terminal::{TextTable, units};

const ATTEMPTS_MAX: usize = 30;
/// The most stretches drawn for one attempt. More would be thinner than a pixel.
const STRETCHES_MAX: usize = 100;

/// The kinds of time, each with its colour. The waits are in the order of [`Cause::ALL`].
const KINDS: [(&str, usize); 8] = [
    ("Waiting on data", 1),
    ("Saving", 4),
    ("Restoring", 2),
    ("Staging data", 5),
    ("Storing the last saves", 6),
    ("Work lost to a restart", 3),
    ("Computing", 0),
    ("Running, with its waits unknown", 7),
];
const COMPUTING: usize = 6;
const UNSEEN: usize = 7;

pub(super) fn of(books: &Books<'_>, run: u32) -> [Block; 3] {
    let usage = &books.ledger.usage.runs[run as usize];
    let (mut tracks, mut totals, mut from) = (Vec::new(), [0.0; KINDS.len()], 0.0);
    let hidden = usage.attempts.len().saturating_sub(ATTEMPTS_MAX);
    for (at, (attempt, (number, saves))) in
        usage.attempts.iter().zip(books.ledger.saves_of(run)).enumerate()
    {
        let segments = segments(attempt, &Waits::of_attempt(usage, at), saves);
        segments.iter().for_each(|segment| totals[segment.kind] += segment.seconds);
        let length = segments.iter().map(|segment| segment.seconds).sum::<f64>();
        let outcome = attempt
            .has_succeeded
            .map_or("no end was seen", |is_done| if is_done { "finished" } else { "stopped" });
        let event = |save: &StoredCheckpoint| {
            ((attempt.lead + attempt.staging + save.into).as_secs_f64(), title(save))
        };
        if at >= hidden {
            tracks.push(Track {
                label: format!(
                    "Attempt {number}: {}, {}, {outcome}",
                    units::seconds(length),
                    units::count(saves.len(), "checkpoint")
                ),
                events: thinned(saves).map(event).collect(),
                from,
                segments,
            });
            from += length;
        }
    }
    let (all, mut table) = (totals.iter().sum::<f64>(), TextTable::new(["TIME", ">", ">SHARE"]));
    for (kind, seconds) in totals.into_iter().enumerate().filter(|(_, seconds)| *seconds > 0.0) {
        table.row([KINDS[kind].0.into(), units::seconds(seconds), units::percent(seconds / all)]);
    }
    let remarks = [
        Some("Attempts are drawn end to end, without the time between them. A wait's total is measured, and its place between two checkpoints is not.".into()),
        (hidden > 0).then(|| format!("The first {hidden} are left out.")),
    ];
    [
        Block::Timeline(Timeline { kinds: KINDS.into(), tracks }),
        Block::Text(remarks.into_iter().flatten().collect()),
        Block::Folded("Figures", table.into()),
    ]
}

/// At most [`STRETCHES_MAX`] of the saves, evenly spread and including the last.
fn thinned(saves: &[StoredCheckpoint]) -> impl Iterator<Item = &StoredCheckpoint> {
    saves.chunks(saves.len().div_ceil(STRETCHES_MAX).max(1)).filter_map(<[StoredCheckpoint]>::last)
}

/// An attempt's segments. They add up to the attempt's time, and each kind of wait to the bill's,
/// as far as that fits.
fn segments(attempt: &AttemptUsage, waits: &Waits, saves: &[StoredCheckpoint]) -> Vec<Segment> {
    let wait = |cause| waits.on(cause).time.unwrap_or_default();
    let lead = attempt.lead.min(wait(Cause::Restore));
    let work = if waits.are_seen() { COMPUTING } else { UNSEEN };
    let mut parts = vec![
        (work, attempt.lead - lead),
        (Cause::Restore as usize, lead),
        (Cause::Staging as usize, attempt.staging),
    ];
    let (restore, job) = (wait(Cause::Restore) - lead, attempt.job_or_least());
    let ends = thinned(saves)
        .map(|save| (save.into, [save.data_wait, save.checkpoint_wait], Duration::ZERO));
    let last = (job, [Cause::Data, Cause::Checkpoint].map(wait), wait(Cause::LostProgress));
    let (mut time, mut drawn) = (Duration::ZERO, [Duration::ZERO; 4]);
    let mut ends = Vec::from_iter(ends.chain([last]));
    // A wait that is first reported after the last save is drawn before it, if it does not fit behind.
    if let [.., before, last] = &mut ends[..] {
        let mut room = last.0.saturating_sub(before.0).saturating_sub(last.2);
        for (own, all) in before.1.iter_mut().zip(last.1) {
            let behind = all.saturating_sub(*own).min(room);
            (*own, room) = (all - behind, room - behind);
        }
    }
    for (end, [data, saving], lost) in ends {
        let mut room = end.saturating_sub(time);
        time += room;
        let due = [restore, data, saving, lost];
        let [restore, data, saving, lost] = std::array::from_fn(|at| {
            let part = due[at].saturating_sub(drawn[at]).min(room);
            (drawn[at], room) = (drawn[at] + part, room - part);
            part
        });
        parts.extend([
            (Cause::Restore as usize, restore),
            (Cause::Data as usize, data),
            (work, room),
            (Cause::Checkpoint as usize, saving),
            (Cause::LostProgress as usize, lost),
        ]);
    }
    parts.push((Cause::Drain as usize, wait(Cause::Drain)));
    parts.into_iter().map(|(kind, time)| Segment { kind, seconds: time.as_secs_f64() }).collect()
}
