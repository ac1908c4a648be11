//! What must hold after a kill, going only by what the job wrote and when.

use std::collections::BTreeMap;

use crate::store::Store;
use crate::trainer::{SECOND, Schedule, Span};

/// A save has had time to be stored when it has been on the disk this long: the longest wait for
/// more of it, twice over for a piece and its save, and the commits.
const ENOUGH: u64 = 14 * SECOND;

/// How much the oracle had to judge.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Checked {
    pub(crate) resumes: u64,
    /// Resumes from before a save that the kill cut short.
    pub(crate) cut_saves: u64,
    pub(crate) pruned: u64,
}

impl Checked {
    pub(crate) fn add(&mut self, other: Self) {
        self.resumes += other.resumes;
        self.cut_saves += other.cut_saves;
        self.pruned += other.pruned;
    }
}

/// The last save that nothing wrote over or cut off before it could be stored. One that lacks what
/// all before it had cannot be told from a hung save, until the job begins the next.
fn last_with_time(saves: &[Span], killed: u64) -> Option<usize> {
    (0..saves.len()).rfind(|&at| {
        let Span { ended, is_as_before, .. } = saves[at];
        let next = saves.get(at + 1).map_or(u64::MAX, |next| next.began);
        is_as_before && ended + ENOUGH <= killed.min(next)
    })
}

pub(crate) fn check(schedule: &Schedule, store: &Store) -> Result<Checked, String> {
    let (restored, mut checked) = (store.restored(), Checked::default());
    for (training, saves) in schedule.saves.iter().enumerate() {
        // A job takes the highest number that it finds.
        let mut newest = BTreeMap::new();
        for file in restored
            .iter()
            .filter(|file| file.origin.training == training && file.origin.is_regular)
        {
            let found = newest.entry(file.origin.role).or_insert(file);
            if file.origin.save >= found.origin.save {
                *found = file;
            }
        }
        let found =
            Vec::from_iter(schedule.regular.iter().map(|role| Some(newest.get(role)?.origin.save)));
        let together = if schedule.may_be_one_training {
            &schedule.saves[..]
        } else {
            std::slice::from_ref(saves)
        };
        let due =
            together.iter().map(|saves| last_with_time(saves, schedule.killed)).min().flatten();
        // Nothing shows where a job's first save ends, so some of it may be stored before the rest.
        if due.is_none() && found.iter().all(|save| save.is_none_or(|save| save == 0)) {
            continue;
        }
        let Some(save) = found[0].filter(|_| found.iter().all(|save| *save == found[0])) else {
            return Err(format!("training {training} mixes saves {found:?}, and {due:?} had time"));
        };
        if newest.values().any(|file| !file.is_whole) {
            return Err(format!(
                "training {training} gets a file of save {save} that is cut short"
            ));
        }
        if Some(save) < due {
            return Err(format!("training {training} gets save {save}, though {due:?} had time"));
        }
        checked.resumes += 1;
        let is_cut = |span: &Span| (span.began..span.ended).contains(&schedule.killed);
        checked.cut_saves += u64::from(saves.iter().any(is_cut));
    }
    for gone in store.pruned.iter().map(|file| file.origin) {
        let supersedes = |kept: &crate::store::Copy| {
            (kept.origin.training, kept.origin.role) == (gone.training, gone.role)
                && kept.origin.save >= gone.save
        };
        if !store.kept().any(supersedes) {
            return Err(format!("{gone:?} was pruned, and was not superseded"));
        }
        checked.pruned += 1;
    }
    Ok(checked)
}
