//! Changes that touch only the catalogue: tags, the trash, settings and a run's attempts.

use std::sync::Arc;

use crate::names::check_tag;
use crate::{
    Attempt, Error, Lease, LeaseId, Name, Op, Pool, Precondition, Ref, Report, Result, State, Twin,
    Version,
};

/// Keeps an entry that removes many versions to a few hundred kilobytes.
pub(crate) const OPS_PER_ENTRY: usize = 2000;

impl Pool {
    /// Points a tag at a version, moving it from any other version of that name.
    pub fn tag(&self, reference: &Ref, tag: &str) -> Result<Arc<Version>> {
        check_tag(tag)?;
        let version = self.state().resolve(reference)?;
        self.transact(|state| {
            still_live(state, &version)?;
            Ok(vec![Op::Tag {
                name: version.name.clone(),
                tag: tag.into(),
                number: Some(version.number),
            }])
        })?;
        Ok(version)
    }

    pub fn untag(&self, name: &Name, tag: &str) -> Result<()> {
        let removal = |state: &State| match state.history(name)?.tags.get(tag) {
            Some(_) => Ok(vec![Op::Tag { name: name.clone(), tag: tag.into(), number: None }]),
            None => Err(Error::Missing(format!(
                "{name} has no tag {tag:?}; `tender ls {name}` shows its tags"
            ))),
        };
        self.transact(removal).map(drop)
    }

    /// Moves versions to the trash, or with `now` ends them. Those already gone are passed over.
    pub fn remove(&self, versions: &[Arc<Version>], now: bool) -> Result<()> {
        for versions in versions.chunks(OPS_PER_ENTRY) {
            let removal = |state: &State, version: &Version| {
                let (name, number) = (version.name.clone(), version.number);
                match state.find(&name, number)?.trashed_in {
                    _ if now => Some(Op::Remove { name, number }),
                    None => Some(Op::Trash { name, number }),
                    Some(_) => None,
                }
            };
            self.transact(|state| {
                Ok(versions.iter().filter_map(|version| removal(state, version)).collect())
            })?;
        }
        Ok(())
    }

    /// The newest version in the trash that a ref matches.
    pub fn resolve_trashed(&self, reference: &Ref) -> Result<Arc<Version>> {
        let missing = || {
            Error::Missing(format!(
                "{reference} is not in the trash; `tender ls {} --trash` shows what is",
                reference.name
            ))
        };
        self.state().select(reference, true)?.ok_or_else(missing)
    }

    pub fn undelete(&self, version: &Version) -> Result<()> {
        let (name, number) = (&version.name, version.number);
        let restoration = |state: &State| match state.find(name, number) {
            Some(held) => Ok(held
                .trashed_in
                .map(|_| Op::Undelete { name: name.clone(), number })
                .into_iter()
                .collect()),
            None => Err(Error::Missing(format!("{version} has expired from the trash"))),
        };
        self.transact(restoration).map(drop)
    }

    /// The caller has checked the text.
    pub fn apply_settings(&self, text: &str) -> Result<()> {
        self.transact(|state| {
            Ok(if state.settings == text {
                vec![]
            } else {
                vec![Op::Settings { text: text.into() }]
            })
        })
        .map(drop)
    }

    /// Adds a twin to a version. Returns false, having written nothing, unless the version is live.
    pub fn add_twin(&self, version: &Version, twin: &Twin) -> Result<bool> {
        let mut is_live = false;
        self.transact(|state| {
            is_live = still_live(state, version).is_ok();
            let (name, number) = (version.name.clone(), version.number);
            Ok(Vec::from_iter(is_live.then(|| Op::Twin { name, number, twin: twin.clone() })))
        })?;
        Ok(is_live)
    }

    /// Starts a run's next attempt under a new lease, and closes the leases of the ones before.
    pub fn start_attempt(&self, mut attempt: Attempt) -> Result<(Attempt, Lease)> {
        let (run, lineage) = (attempt.run.clone(), attempt.lineage);
        let entry = self.transact(|state| {
            let mut ops = starting(state, &mut attempt, lineage, None);
            ops.push(Op::OpenLease { purpose: purpose_of(&run), run: Some(run.clone()) });
            Ok(ops)
        })?;
        Ok((attempt, self.lease_opened_by(entry)))
    }

    /// A lease for what is left to store of a run's attempt.
    pub fn open_run_lease(&self, run: &Name) -> Result<Lease> {
        self.open_lease(&purpose_of(run), Some(run))
    }
}

/// A write continues what an earlier one uploaded under a lease with the same purpose.
fn purpose_of(run: &Name) -> String {
    format!("run {run}")
}

fn starting(state: &State, attempt: &mut Attempt, lineage: u32, own: Option<LeaseId>) -> Vec<Op> {
    let last = state.runs.get(&attempt.run).and_then(|run| run.attempts.keys().last());
    attempt.number = last.map_or(1, |last| last.saturating_add(1));
    attempt.lineage = if lineage == 0 { attempt.number } else { lineage };
    let earlier = state
        .leases
        .iter()
        .filter(|(id, lease)| lease.run.as_ref() == Some(&attempt.run) && Some(**id) != own);
    earlier
        .map(|(&lease, _)| Op::CloseLease { lease })
        .chain([Op::StartAttempt(attempt.clone())])
        .collect()
}

impl Lease {
    /// Like [`Pool::start_attempt`], under this lease.
    pub fn start_attempt(&self, mut attempt: Attempt) -> Result<Attempt> {
        let lineage = attempt.lineage;
        self.pool().transact(|state| match state.has_closed(self.id()) {
            true => Err(Error::Conflict(Precondition::LeaseOpen)),
            false => Ok(starting(state, &mut attempt, lineage, Some(self.id()))),
        })?;
        Ok(attempt)
    }

    /// Writes an attempt's report. With `close` it is the last, and the lease ends.
    pub fn report(&self, report: &Report, close: bool) -> Result<()> {
        let ops = || {
            [Op::Report(report.clone())]
                .into_iter()
                .chain(close.then_some(Op::CloseLease { lease: self.id() }))
        };
        self.pool().transact(|_| Ok(ops().collect())).map(drop)
    }
}

fn still_live(state: &State, version: &Version) -> Result<()> {
    state
        .resolve(&Ref {
            name: version.name.clone(),
            selector: crate::Selector::Number(version.number),
        })
        .map(drop)
}
