//! Changes that touch only the catalogue: tags, the trash, reads, settings and a run's attempts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::SignedDuration;

use crate::names::check_tag;
use crate::{
    Attempt, Error, Lease, LeaseId, Name, Note, Op, Pool, Precondition, Ref, Report, Result,
    Selector, State, TierPlace, Twin, Version, VersionId,
};

/// Keeps an entry that removes many versions to a few hundred kilobytes.
pub(crate) const OPS_PER_ENTRY: usize = 2000;

/// The limit on a note's message, since notes are in every client's memory.
const MESSAGE_BYTES_MAX: usize = 4096;
const METRIC_BYTES_MAX: usize = 255;
const METRICS_MAX: usize = 1000;

/// A read is not recorded this soon after the last.
const READS_APART: SignedDuration = SignedDuration::from_mins(10);

/// Settings, with what the pool itself needs to know of them.
#[derive(Debug, Clone, Default)]
pub struct Agreement {
    pub text: String,
    pub tiers: BTreeMap<String, TierPlace>,
    pub records_reads: bool,
    /// The tiers in buckets whose packs get parity.
    pub parity: BTreeSet<String>,
}

impl Agreement {
    /// Refuses settings that would remove a tier that has packs, set it up again, or change its
    /// class.
    pub fn check(&self, state: &State) -> Result<()> {
        for (name, old) in state.tiers.iter().filter(|(name, _)| state.has_packs_on(name)) {
            let change = match self.tiers.get(name) {
                None => "be removed",
                Some(new) if new.class != old.class => "change its class",
                Some(new) if new.id != old.id => "be set up again",
                Some(_) => continue,
            };
            return Err(Error::Refused(format!(
                "the tier {name} has packs, so it cannot {change}; first remove the moves to it, and empty it with `tender tidy --apply`"
            )));
        }
        Ok(())
    }
}

impl Pool {
    /// Points a tag at a version, moving it from any other version of that name.
    pub fn tag(&self, reference: &Ref, tag: &str) -> Result<Arc<Version>> {
        check_tag(tag)?;
        let version = self.state().resolve(reference)?;
        self.transact(|state| {
            still_live(state, &version)?;
            let set = |name: &Name, number| Op::Tag { name: name.clone(), tag: tag.into(), number };
            // A run's name may mean a version of another series, and its own tag would hide that one's.
            let is_hiding = reference.name != version.name
                && !matches!(reference.selector, Selector::BestBelow(_))
                && state.names.get(&reference.name).is_some_and(|own| own.tags.contains_key(tag));
            let hiding = is_hiding.then(|| set(&reference.name, None));
            Ok(hiding.into_iter().chain([set(&version.name, Some(version.number))]).collect())
        })?;
        Ok(version)
    }

    pub fn untag(&self, name: &Name, tag: &str) -> Result<()> {
        let removal = |state: &State| {
            let holder = state.holder_of_tag(name, tag);
            match state.history(holder)?.tags.get(tag) {
                Some(_) => {
                    Ok(vec![Op::Tag { name: holder.clone(), tag: tag.into(), number: None }])
                }
                None => Err(Error::Missing(format!(
                    "{name} has no tag {tag:?}; `tender ls {name}` shows its tags"
                ))),
            }
        };
        self.transact(removal).map(drop)
    }

    /// A note by this pool's user, now. `None` if there is nothing in it.
    pub fn new_note(
        &self,
        message: Option<&str>,
        metrics: &[(String, f64)],
    ) -> Result<Option<Note>> {
        let message = message.map(str::trim).filter(|message| !message.is_empty());
        let is_name = |name: &str| {
            !name.is_empty() && name.len() <= METRIC_BYTES_MAX && !name.contains(char::is_control)
        };
        let fault = if message.is_some_and(|message| message.len() > MESSAGE_BYTES_MAX) {
            format!(
                "a message can have {MESSAGE_BYTES_MAX} bytes; store longer text with `tender put`"
            )
        } else if metrics.len() > METRICS_MAX {
            format!("a note can have {METRICS_MAX} metrics, and this has {}", metrics.len())
        } else if let Some((name, _)) = metrics.iter().find(|(name, _)| !is_name(name.trim())) {
            format!(
                "{name:?} is not a metric's name: it needs 1 to {METRIC_BYTES_MAX} bytes, and no control characters"
            )
        } else if let Some((name, value)) = metrics.iter().find(|(_, value)| !value.is_finite()) {
            format!("{name} is {value}, and a metric must be a finite number")
        } else {
            return Ok((message.is_some() || !metrics.is_empty()).then(|| Note {
                time: self.options().environment.now(),
                by: self.options().owner.clone(),
                message: message.map(String::from),
                metrics: metrics.iter().map(|(name, value)| (name.trim().into(), *value)).collect(),
            }));
        };
        Err(Error::Refused(fault))
    }

    /// Adds a note to a version. An evaluator may be late, so the version may be in the trash, or
    /// stripped since. Returns the one that stands for it now.
    pub fn note(&self, reference: &Ref, note: &Note) -> Result<Arc<Version>> {
        let find = |state: &State| {
            state.resolve(reference).or_else(|error| {
                let trashed = || state.select(reference, true).ok().flatten();
                let is_exact =
                    matches!(reference.selector, Selector::Number(_) | Selector::Step(_));
                state.left_of(reference).cloned().or_else(trashed).filter(|_| is_exact).ok_or(error)
            })
        };
        self.refresh()?;
        let mut version = find(&self.state())?;
        self.transact(|state| {
            version = find(state)?;
            Ok(vec![Op::Note {
                name: version.name.clone(),
                number: version.number,
                note: note.clone(),
            }])
        })?;
        Ok(version)
    }

    /// Moves versions to the trash, or with `now` ends them. Those already gone are passed over.
    pub fn remove(&self, versions: &[Arc<Version>], now: bool) -> Result<()> {
        for versions in versions.chunks(OPS_PER_ENTRY) {
            let removal = |state: &State, version: &Version| {
                let VersionId { name, number } = state.id_now(version.id());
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

    pub fn undelete(&self, versions: &[Arc<Version>]) -> Result<()> {
        let restoration = |state: &State, version: &Version| {
            let VersionId { name, number } = state.id_now(version.id());
            match state.find(&name, number) {
                // The version's whole run has been removed meanwhile, and comes back only as a
                // whole.
                Some(_) if name != version.name && state.is_of_removed_run(&name) => {
                    Some(Err(Error::Missing(format!(
                        "the run of {version} has just been removed; `tender undelete RUN/` brings it back"
                    ))))
                }
                Some(held) => held.trashed_in.map(|_| Ok(Op::Undelete { name, number })),
                None => Some(Err(Error::Missing(format!("{version} has expired from the trash")))),
            }
        };
        for versions in versions.chunks(OPS_PER_ENTRY) {
            self.transact(|state| {
                versions.iter().filter_map(|version| restoration(state, version)).collect()
            })?;
        }
        Ok(())
    }

    /// Stores new settings. The caller has checked their text.
    pub fn apply_settings(&self, agreement: &Agreement) -> Result<()> {
        let Agreement { text, tiers, records_reads, parity } = agreement.clone();
        agreement.check(&self.state())?;
        self.set_up_tiers(&tiers)?;
        let before = self.state();
        self.transact(|state| {
            agreement.check(state)?;
            // A tier that was empty when its new place was set up may have been filled since.
            let is_stranded = |(name, old): (&String, &TierPlace)| {
                tiers.get(name) != Some(old)
                    && state.has_packs_on(name)
                    && !before.has_packs_on(name)
            };
            self.require(Precondition::StillCold, !state.tiers.iter().any(is_stranded))?;
            let is_new = (&state.settings, &state.tiers) != (&text, &tiers);
            Ok(Vec::from_iter(is_new.then(|| Op::Settings {
                text: text.clone(),
                tiers: tiers.clone(),
                records_reads,
                parity: parity.clone(),
            })))
        })
        .map(drop)
    }

    /// Records a read if a rule asks about reads, or if `run` is open, which then holds on to the
    /// version. Reading needs no write access, so this cannot fail.
    pub fn note_read(&self, version: &Version, run: Option<&Name>) {
        let now = self.options().environment.now();
        let record = |state: &State| {
            let held = state.held_now(version.id())?;
            let id = held.version.id();
            let lease =
                state.leases.iter().find(|(_, lease)| run.is_some() && lease.run.as_ref() == run);
            let is_due = state.reads_since.is_some()
                && held.last_read.is_none_or(|last| now.duration_since(last).abs() >= READS_APART);
            let is_unpinned = lease.is_some_and(|(_, lease)| !lease.reading.contains(&id));
            (is_due || is_unpinned).then(|| Op::Read {
                name: id.name,
                number: id.number,
                lease: lease.map(|(id, _)| *id),
            })
        };
        if record(&self.state()).is_some() {
            let _ = self.transact(|state| Ok(Vec::from_iter(record(state))));
        }
    }

    /// Adds a twin to a version. Returns false, having written nothing, unless the version is live and intact.
    pub fn add_twin(&self, version: &Version, twin: &Twin) -> Result<bool> {
        if !self.is_intact(version)? {
            return Ok(false);
        }
        let mut is_live = false;
        self.transact(|state| {
            is_live = still_live(state, version).is_ok();
            let (name, number) = (version.name.clone(), version.number);
            Ok(Vec::from_iter(is_live.then(|| Op::Twin { name, number, twin: twin.clone() })))
        })?;
        Ok(is_live)
    }

    /// Starts a run's next attempt under a new lease, and closes the leases of the ones before.
    /// `planned` is the state from which it chose what to resume.
    pub fn start_attempt(&self, mut attempt: Attempt, planned: &State) -> Result<(Attempt, Lease)> {
        let (run, lineage) = (attempt.run.clone(), attempt.lineage);
        let entry = self.transact(|state| {
            state.check_not_renamed(&run, planned)?;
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

/// The purpose of a run's leases. A write continues what an earlier one uploaded under a lease with
/// the same purpose.
fn purpose_of(run: &Name) -> String {
    format!("run {run}")
}

fn starting(state: &State, attempt: &mut Attempt, lineage: u32, own: Option<LeaseId>) -> Vec<Op> {
    let last = state.runs.get(&attempt.run).and_then(|run| run.attempts.keys().last());
    attempt.number = last.map_or(1, |last| last.saturating_add(1));
    attempt.lineage = if lineage == 0 { attempt.number } else { lineage };
    // The attempt's inputs may have been renamed while it was restoring.
    for input in &mut attempt.inputs {
        input.version = state.id_now(input.version.clone());
    }
    if let Some(origin) = attempt.origin() {
        attempt.resumed_from = Some(state.id_now(origin).to_string());
    }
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
        self.pool().transact(|state| {
            if state.has_closed(self.id()) {
                Err(Error::Conflict(Precondition::LeaseOpen))
            } else {
                Ok(starting(state, &mut attempt, lineage, Some(self.id())))
            }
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
    state.resolve(&Ref::from(&version.id())).map(drop)
}
