//! Changes that touch only the catalogue: tags, the trash, settings and a run's attempts.

use std::sync::Arc;

use crate::names::check_tag;
use crate::{Attempt, Error, Lease, Name, Op, Pool, Ref, Report, Result, State, Version};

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

    /// Starts a run's next attempt, whatever number `attempt` has, and closes the leases of the ones before.
    pub fn start_attempt(&self, mut attempt: Attempt) -> Result<(Attempt, Lease)> {
        let run = attempt.run.clone();
        let entry = self.transact(|state| {
            attempt.number = state
                .runs
                .get(&run)
                .and_then(|run| run.attempts.keys().last())
                .map_or(1, |last| last.saturating_add(1));
            let earlier = state.leases.iter().filter(|(_, lease)| lease.run.as_ref() == Some(&run));
            let open = Op::OpenLease { purpose: format!("run {run}"), run: Some(run.clone()) };
            Ok(earlier
                .map(|(&lease, _)| Op::CloseLease { lease })
                .chain([open, Op::StartAttempt(attempt.clone())])
                .collect())
        })?;
        Ok((attempt, self.lease_opened_by(entry)))
    }
}

impl Lease {
    /// Closes the lease with an attempt's last report.
    pub fn close_with(&self, report: &Report) -> Result<()> {
        self.pool()
            .transact(|_| Ok(vec![Op::Report(report.clone()), Op::CloseLease { lease: self.id() }]))
            .map(drop)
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
