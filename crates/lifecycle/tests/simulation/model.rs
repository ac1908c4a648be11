//! What the pool must hold, going only by what was asked of it and what it acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use tender_lifecycle::Frozen;
use tender_pool::testing::MemoryFiles;
use tender_pool::{ArchiveSearch, Error, Name, Op, Pool, Version};

use crate::stock::{LAST, OPTIMIZER, UNRULED};

#[derive(Default)]
pub(crate) struct Model {
    /// Everything that a writer ever tried to store. A version's step is its place here.
    pub(crate) offered: Vec<MemoryFiles>,
    /// The step of each ref that a writer was given.
    acknowledged: BTreeMap<String, Option<u64>>,
    /// Refs that someone has asked to remove.
    pub(crate) may_be_gone: BTreeSet<String>,
    /// Those too that have been undeleted. The trash has no say in where its chunks are.
    pub(crate) ever_removed: BTreeSet<String>,
    /// How often an object has been ruined. After that damage may be named, and may never be returned as data.
    pub(crate) sabotages: u64,
    /// The versions whose writers began after the last of those, which must read back all the same.
    sound: BTreeSet<(Name, u64)>,
    /// The packs that have rotted within the reach of their parity.
    pub(crate) rotted: BTreeSet<String>,
    pub(crate) violations: Vec<String>,
}

impl Model {
    pub(crate) fn note_sabotage(&mut self) {
        self.sabotages += 1;
        self.sound.clear();
    }

    pub(crate) fn may_be_damaged(&self, version: &Version) -> bool {
        self.sabotages > 0 && !self.sound.contains(&(version.name.clone(), version.place()))
    }

    /// `sabotages` is their count when its writer began.
    pub(crate) fn acknowledge(&mut self, version: &Version, sabotages: u64) {
        if sabotages == self.sabotages {
            self.sound.insert((version.name.clone(), version.place()));
        }
        if self.acknowledged.insert(version.to_string(), version.step).is_some() {
            self.violations.push(format!("{version} was given to two writers"));
        }
    }

    /// Only the store may fail, and only a race may refuse.
    pub(crate) fn check_error(&mut self, error: &Error) {
        match error {
            Error::Storage(_) | Error::Conflict(_) | Error::Missing(_) => {}
            Error::Damaged(_) | Error::DamagedFiles { .. } if self.sabotages > 0 => {}
            _ => self.violations.push(error.to_string()),
        }
    }

    pub(crate) fn check_read(&mut self, version: &Version, read: &MemoryFiles) {
        let mut offered = self.offered[version.step.unwrap() as usize].clone();
        offered.0.retain(|path, _| !version.is_stripped() || path != OPTIMIZER);
        if offered != *read {
            self.violations.push(format!("{version} read back as other bytes"));
        }
    }

    /// With the store at rest and no more faults.
    pub(crate) fn check_pool(&mut self, pool: &Pool) {
        let state = pool.state();
        let mut found = BTreeMap::new();
        for held in state.held() {
            found.insert(held.version.to_string(), held.version.step);
            let is_hot = held.version.name.as_str() == UNRULED
                && !self.ever_removed.contains(&held.version.to_string());
            let archived = pool
                .maybe_archived(&[&held.version], ArchiveSearch::ArchiveTiers)
                .unwrap_or_default();
            let frozen = Frozen::of(pool, &[&held.version], ArchiveSearch::Everything);
            let is_frozen = !frozen.is_ok_and(|frozen| frozen.is_empty());
            if is_hot && !self.may_be_damaged(&held.version) && (is_frozen || !archived.is_empty())
            {
                self.violations.push(format!("{} is archived, by no rule", held.version));
            }
            match crate::actors::read(pool, &held.version) {
                Ok((read, _)) => self.check_read(&held.version, &read),
                Err(Error::DamagedFiles { .. }) if self.may_be_damaged(&held.version) => {}
                Err(error) => self.violations.push(error.to_string()),
            }
        }
        for (reference, step) in &self.acknowledged {
            if found
                .get(reference)
                .map_or(!self.may_be_gone.contains(reference), |found| found != step)
            {
                self.violations.push(format!("{reference} was acknowledged, and is lost"));
            }
        }
    }

    /// What the journal shows to be pruned, and rightly so, may be gone.
    pub(crate) fn check_journal(&mut self, pool: &Pool) {
        let mut replay = Replay::default();
        pool.read_journal(1..=pool.state().head, |entry, _| {
            for op in &entry.ops {
                self.violations.extend(replay.apply(op));
                if let Op::Prune { name, number, .. } = op {
                    self.may_be_gone.insert(format!("{name}@{number}"));
                }
            }
        })
        .unwrap();
    }
}

/// The versions and tags at some entry.
#[derive(Default)]
struct Replay {
    captures: BTreeSet<tender_pool::Capture>,
    /// Each with whether it is live.
    versions: BTreeMap<(Name, u64), (Version, bool)>,
    tagged: BTreeMap<Name, u64>,
}

impl Replay {
    /// Returns what is wrong with an op, if anything.
    fn apply(&mut self, op: &Op) -> Option<String> {
        let mut set_live = |name: &Name, number: &u64, is_live| {
            self.versions.entry((name.clone(), *number)).and_modify(|(_, own)| *own = is_live);
        };
        match op {
            Op::Commit(version) => {
                self.versions.insert(
                    (version.name.clone(), version.number),
                    (Version::clone(version), true),
                );
                let capture = version.capture.clone().filter(|_| version.origin.is_none())?;
                return (!self.captures.insert(capture))
                    .then(|| format!("{version} repeats a capture"));
            }
            Op::Tag { name, number, .. } => _ = self.tagged.insert(name.clone(), (*number)?),
            Op::Trash { name, number } | Op::Remove { name, number } => {
                set_live(name, number, false)
            }
            Op::Undelete { name, number } => set_live(name, number, true),
            Op::Prune { name, number, .. } => {
                set_live(name, number, false);
                return (!self.may_prune(&self.versions[&(name.clone(), *number)].0))
                    .then(|| format!("{name}@{number} was pruned against the rules"));
            }
            _ => {}
        }
        None
    }

    /// Enough live versions must follow it. Or its weights must remain, and a resumable one follow.
    fn may_prune(&self, pruned: &Version) -> bool {
        let order = |version: &Version| (version.capture.clone(), version.place());
        let live = || {
            self.versions
                .values()
                .filter(|(version, is_live)| *is_live && version.name == pruned.name)
                .map(|(version, _)| version)
        };
        let later = || live().filter(|version| order(version) > order(pruned));
        let is_stripped = live().any(|version| version.place() == pruned.place())
            && later().any(Version::is_resumable);
        let is_outdone = BTreeSet::from_iter(later().map(Version::place)).len() >= LAST
            && (!pruned.is_resumable() || later().any(Version::is_resumable));
        pruned.name.as_str() != UNRULED
            && self.tagged.get(&pruned.name) != Some(&pruned.number)
            && (is_stripped || is_outdone)
    }
}
