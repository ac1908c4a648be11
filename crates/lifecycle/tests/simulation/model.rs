//! What the pool must hold, going only by what was asked of it and what it acknowledged.

use std::collections::{BTreeMap, BTreeSet};

use tender_pool::testing::Files;
use tender_pool::{Error, Op, Pool, Version};

#[derive(Default)]
pub(crate) struct Model {
    /// Everything that a writer ever tried to store. A version's step is its place here.
    pub(crate) offered: Vec<Files>,
    /// The step of each ref that a writer was given.
    acknowledged: BTreeMap<String, Option<u64>>,
    /// Refs that someone has asked to remove.
    pub(crate) may_be_gone: BTreeSet<String>,
    /// Whether a pack was corrupted, after which damage may be named. It may never be returned as data.
    pub(crate) has_rot: bool,
    pub(crate) violations: Vec<String>,
}

impl Model {
    pub(crate) fn acknowledge(&mut self, version: &Version) {
        if self.acknowledged.insert(version.to_string(), version.step).is_some() {
            self.violations.push(format!("{version} was given to two writers"));
        }
    }

    /// Only the store may fail, and only a race may refuse.
    pub(crate) fn check_error(&mut self, error: &Error) {
        match error {
            Error::Storage(_) | Error::Conflict(_) | Error::Missing(_) => {}
            Error::Damaged(_) | Error::DamagedFiles { .. } if self.has_rot => {}
            _ => self.violations.push(error.to_string()),
        }
    }

    pub(crate) fn check_read(&mut self, version: &Version, read: &Files) {
        if self.offered[version.step.unwrap() as usize] != *read {
            self.violations.push(format!("{version} read back as other bytes"));
        }
    }

    /// With the store at rest and no more faults.
    pub(crate) fn check_pool(&mut self, pool: &Pool) {
        let state = pool.state();
        let mut found = BTreeMap::new();
        for held in state.held() {
            found.insert(held.version.to_string(), held.version.step);
            match Files::read(pool, &held.version) {
                Ok(read) => self.check_read(&held.version, &read),
                Err(Error::DamagedFiles { .. }) if self.has_rot => {}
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

    pub(crate) fn check_journal(&mut self, pool: &Pool) {
        let mut captures = BTreeSet::new();
        let mut check = |op| match op {
            Op::Commit(version)
                if version.capture.clone().is_some_and(|capture| !captures.insert(capture)) =>
            {
                self.violations.push(format!("{version} repeats a capture"))
            }
            _ => {}
        };
        pool.read_journal(1..=pool.state().head, |entry| {
            entry.ops.into_iter().for_each(&mut check)
        })
        .unwrap();
    }
}
