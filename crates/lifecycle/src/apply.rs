//! Carrying out a plan. Stopping at any point loses nothing, and the next tidy finishes the work.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tender_policy::HOME;
use tender_pool::{
    Error, Lease, PackUse, Pool, Precondition, Progress, Protected, Result, Rework, Route, State,
    TIDY, Version,
};
use tender_storage::ErrorKind;

use crate::TidyPlan;
use crate::judge::{Judge, RuleVerdict};
use crate::plan::ShelfStep;
use crate::shrink::{Shrunk, shrink};

/// What was done, which is less than the plan if the pool changed meanwhile.
#[derive(Debug, Default, Serialize)]
pub struct Done {
    #[serde(rename = "pruned_versions")]
    pub pruned: usize,
    pub replaced: Vec<Replaced>,
    #[serde(rename = "expired_versions")]
    pub expired: usize,
    /// The number of shelves released. `compacted` and `moved` count shelves too.
    #[serde(rename = "released_shelves")]
    pub released: usize,
    #[serde(rename = "compacted_shelves")]
    pub compacted: usize,
    #[serde(rename = "moved_shelves")]
    pub moved: usize,
    #[serde(rename = "packs_given_parity")]
    pub protected: usize,
    pub deleted_objects: u64,
    /// The bytes deleted, less those written.
    pub freed_bytes: u64,
    /// The bytes deleted but not freed, because the bucket keeps them.
    pub kept_bytes: u64,
    /// Set if a run's keys may not delete. What it let go of is left for a tidy to sweep.
    #[serde(skip)]
    pub is_delete_refused: bool,
    /// Set if a step was left for lack of room on the disk.
    #[serde(skip)]
    pub has_lacked_room: bool,
    /// Set if a move was not made, as when its data has been read or renamed since the plan.
    #[serde(skip)]
    pub has_left_moves: bool,
    pub warnings: Vec<String>,
    /// Tiers that failed. The rest of the plan was still done.
    pub failures: Vec<String>,
}

/// The refs of a version and of what is left of it.
#[derive(Debug, Serialize)]
pub struct Replaced {
    pub old: String,
    pub new: String,
    /// Whether the version was stripped, rather than trimmed.
    pub stripped: bool,
}

impl std::fmt::Display for Replaced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let lost = if self.stripped { "optimizer state" } else { "expired files" };
        write!(f, "{} is {} without its {lost}", self.new, self.old)
    }
}

pub fn apply(pool: &Pool, plan: &TidyPlan, progress: &Progress) -> Result<Done> {
    let mut work = TidyJob {
        pool,
        plan,
        progress,
        lease: None,
        done: Done::default(),
        written: 0,
        swept: 0,
        failed: BTreeSet::new(),
    };
    pool.close_leases(&Vec::from_iter(plan.close.iter().map(|stale| stale.id)))?;
    progress.start(
        plan.rework.iter().map(|step| step.copied_bytes).sum::<u64>() + plan.without_parity.1,
    );
    let changed = work.change();
    changed.and(work.close_lease())?;
    work.sweep()?;
    if !plan.surveys.is_empty() && pool.location().folder().is_some() {
        // The disk may still be full, and then the next tidy returns the mirrors.
        let _ = pool.return_mirrors();
    }
    Ok(Done {
        freed_bytes: work.swept.saturating_sub(work.written),
        has_left_moves: work.done.moved < plan.rework.iter().filter(|step| step.is_move).count(),
        ..work.done
    })
}

fn is_full(error: &Error) -> bool {
    error.storage_kind() == Some(ErrorKind::Full)
}

struct TidyJob<'a> {
    pool: &'a Pool,
    plan: &'a TidyPlan,
    progress: &'a Progress,
    /// The tidy's lease, opened when it is first needed.
    lease: Option<Lease>,
    done: Done,
    written: u64,
    swept: u64,
    failed: BTreeSet<String>,
}

impl TidyJob<'_> {
    /// The tidy's lease, opened anew if another tidy took this one for dead and closed it.
    fn lease(&mut self) -> Result<&Lease> {
        let is_open = |lease: &Lease| self.pool.state().leases.contains_key(&lease.id());
        let lease = self
            .lease
            .take()
            .filter(is_open)
            .map_or_else(|| self.pool.open_lease(TIDY, None), Ok)?;
        Ok(self.lease.insert(lease))
    }

    fn close_lease(&mut self) -> Result<()> {
        self.lease.take().map_or(Ok(()), Lease::close)
    }

    fn change(&mut self) -> Result<()> {
        self.prune()?;
        let shrunk = self.shrink();
        self.unless_full(shrunk, "stripping")?;
        self.free()?;
        let protected = self.add_parity();
        self.unless_full(protected, "adding parity")
    }

    /// Turns a full disk into a warning, so that a step that needs room does not keep the others
    /// from making some.
    fn unless_full(&mut self, done: Result<()>, step: &str) -> Result<()> {
        match done {
            Err(error) if is_full(&error) => {
                self.done.warnings.push(format!("{step} is left for the next tidy: {error}"));
                self.done.has_lacked_room = true;
                Ok(())
            }
            done => done,
        }
    }

    fn add_parity(&mut self) -> Result<()> {
        let (plan, progress) = (self.plan, self.progress);
        for &shelf in &plan.unprotected {
            match self.lease()?.add_parity(shelf, progress) {
                Ok(Protected { packs, added_bytes, problems }) => {
                    self.done.protected += packs;
                    self.written += added_bytes;
                    let warning =
                        |cause| format!("shelf {} has a pack without parity: {cause}", shelf.0);
                    self.done.warnings.extend(problems.first().map(warning));
                }
                Err(Error::Conflict(_)) => {}
                Err(error) if error.storage_kind() == Some(ErrorKind::Archived) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn prune(&mut self) -> Result<()> {
        let pruned = self.plan.sentenced.iter().filter_map(|(version, verdict)| match verdict {
            RuleVerdict::Prune(rule) => Some((&**version, &**rule)),
            _ => None,
        });
        self.done.pruned = self.pool.prune(&Vec::from_iter(pruned), |state, versions| {
            let verdicts = self.plan.verdicts(state, versions.iter().map(|(version, _)| *version));
            verdicts.iter().map(|verdict| matches!(verdict, RuleVerdict::Prune(_))).collect()
        })?;
        Ok(())
    }

    fn shrink(&mut self) -> Result<()> {
        let (pool, plan) = (self.pool, self.plan);
        let judge = Judge::new(&plan.state, &plan.terms, &plan.ages);
        for (version, verdict) in &plan.sentenced {
            let (RuleVerdict::Strip(rule) | RuleVerdict::Trim(rule)) = verdict else { continue };
            self.progress.advance(0)?;
            let (lease, still) = (self.lease()?, |state: &State| {
                plan.verdicts(state, [&**version].into_iter()) == [verdict.clone()]
            });
            match shrink(pool, &judge, (version, verdict), |reduction| {
                lease.reduce(version, reduction, rule, still)
            }) {
                Ok(Shrunk::To((reduced, written))) => {
                    self.written += written;
                    self.done.replaced.push(Replaced {
                        old: version.to_string(),
                        new: reduced.to_string(),
                        stripped: reduced.is_stripped(),
                    });
                }
                Ok(Shrunk::Whole(reason)) => {
                    self.done.warnings.push(format!("{version} is kept whole: {reason}"))
                }
                Err(Error::Conflict(Precondition::NeedsHeld)) if pool.state().is_live(version) => {
                    self.done.warnings.push(format!(
                        "{version} is kept whole: it is damaged; run `tender verify --deep`"
                    ))
                }
                Ok(Shrunk::Same) | Err(Error::Conflict(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn free(&mut self) -> Result<()> {
        let (pool, plan, state) = (self.pool, self.plan, self.pool.state());
        let unkept =
            plan.unkept.iter().filter_map(|version| state.find(&version.name, version.number));
        let due = plan.expire.iter().chain(unkept.filter(|held| held.pruned_by.is_some()));
        self.done.expired = pool.expire(&Vec::from_iter(due.cloned()), &plan.state)?;
        self.done.released =
            pool.release(&Vec::from_iter(plan.release.iter().map(|shelf| shelf.id)))?;
        for step in &plan.rework {
            match self.rework(step, &step.rework) {
                Err(error) if is_full(&error) => self.rework_in_pieces(step)?,
                reworked => reworked?,
            }
            self.progress.advance(step.copied_bytes)?;
        }
        Ok(())
    }

    /// Reworks a shelf in pieces, for a disk with no room for all that a shelf keeps. The packs
    /// that hold nothing go first, and then one at a time, emptiest first. Each is deleted before
    /// the next is begun.
    fn rework_in_pieces(&mut self, step: &ShelfStep) -> Result<()> {
        let (pool, id) = (self.pool, step.rework.shelf.id);
        let mut pieces = Vec::new();
        for route in &step.rework.routes {
            let kept = Vec::from_iter(route.kept.iter().map(|(_, ordinals)| ordinals));
            let mut uses = pool.pack_use(&step.rework.shelf, &kept)?.unwrap_or_default();
            uses.retain(|used| route.packs.as_ref().is_none_or(|packs| packs.contains(&used.pack)));
            let needed = |used: &PackUse| used.needed_bytes.iter().sum::<u64>();
            uses.sort_by_key(needed);
            pieces.extend(uses.chunk_by(|_, next| needed(next) == 0).map(|group| {
                let packs = Some(group.iter().map(|used| used.pack).collect());
                (needed(&group[0]), Route { packs, ..route.clone() })
            }));
        }
        pieces.sort_by_key(|(needed, _)| *needed);
        for (_, route) in pieces {
            // The leftovers of an attempt that did not fit can be deleted only once its lease is
            // closed.
            self.close_lease()?;
            self.sweep()?;
            let Some(shelf) = pool.state().shelves.get(&id).cloned() else { break };
            let reworked = self.rework(step, &Rework { shelf, routes: vec![route] });
            if reworked.as_ref().is_err_and(is_full) {
                return self.unless_full(reworked, &format!("compacting shelf {}", id.0));
            }
            reworked?;
        }
        Ok(())
    }

    fn rework(&mut self, ShelfStep { is_move, .. }: &ShelfStep, rework: &Rework) -> Result<()> {
        let (planned, shelf) = (&*self.plan.state, &rework.shelf);
        let from = BTreeSet::from_iter(shelf.packs.iter().map(|span| span.tier.as_str()));
        let to = BTreeSet::from_iter(
            rework.routes.iter().flat_map(|route| &route.kept).map(|(tier, _)| tier.as_str()),
        );
        let others = Vec::from_iter(from.union(&to).copied().filter(|tier| *tier != HOME));
        if others.iter().any(|tier| self.failed.contains(*tier)) {
            return Ok(());
        }
        let left = |cause: &dyn std::fmt::Display| {
            format!("shelf {} is left as it is: {cause}", shelf.id.0)
        };
        match self.lease()?.rework(rework, planned) {
            Ok(Some(bytes)) => {
                self.written += bytes;
                *(if !is_move { &mut self.done.compacted } else { &mut self.done.moved }) += 1;
            }
            Ok(None) | Err(Error::Conflict(Precondition::LeaseOpen)) => {}
            Err(Error::Damaged(cause)) => {
                self.done.warnings.push(left(&format_args!("{cause}; run `tender verify --deep`")))
            }
            Err(error) if error.storage_kind() == Some(ErrorKind::Archived) => {
                self.done.warnings.push(left(&error))
            }
            Err(error @ Error::Storage(_)) if !others.is_empty() => {
                self.done.failures.push(error.to_string());
                self.failed.extend(others.into_iter().map(String::from));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Deletes garbage. A plan that listed nothing deletes only under the leases of what it has let
    /// go of.
    fn sweep(&mut self) -> Result<()> {
        let (pool, plan, mut swept) = (self.pool, self.plan, Vec::new());
        if plan.surveys.is_empty() {
            let shelves =
                plan.release.iter().chain(plan.rework.iter().map(|step| &step.rework.shelf));
            let objects = shelves.flat_map(|shelf| {
                shelf.packs.iter().map(|span| span.first).chain([shelf.table.object])
            });
            match pool.sweep_leases(&objects.map(|object| object.lease).collect()) {
                Err(error) if error.storage_kind() == Some(ErrorKind::Denied) => {
                    self.done.is_delete_refused = true
                }
                count => swept.push((HOME, count?)),
            }
        }
        for (tier, survey) in &plan.surveys {
            match pool.sweep(tier).and_then(|count| pool.abandon(tier, survey).map(|()| count)) {
                Ok(count) => swept.push((tier, count)),
                Err(error) if tier == HOME => return Err(error),
                Err(error) => self.done.failures.push(error.to_string()),
            }
        }
        for (tier, (objects, bytes)) in swept {
            self.done.deleted_objects += objects;
            let is_kept = plan.terms.after_delete.contains_key(tier);
            *(if is_kept { &mut self.done.kept_bytes } else { &mut self.swept }) += bytes;
        }
        Ok(())
    }
}

impl TidyPlan {
    /// What the plan's rules make of some versions in a later state. If the settings have changed
    /// since, all are kept.
    fn verdicts<'v>(
        &self,
        state: &State,
        versions: impl Iterator<Item = &'v Version>,
    ) -> Vec<RuleVerdict> {
        let judge = Judge::new(state, &self.terms, &self.ages).knowing(&self.damaged);
        let mut by_name = BTreeMap::new();
        let verdict = |version: &'v Version| {
            let judged: &BTreeMap<_, _> = by_name.entry(&version.name).or_insert_with(|| {
                judge
                    .name(&version.name, drop)
                    .into_iter()
                    .map(|one| (one.held.version.number, one.verdict))
                    .collect()
            });
            judged
                .get(&version.number)
                .filter(|_| state.settings == self.state.settings)
                .cloned()
                .unwrap_or(RuleVerdict::Keep)
        };
        versions.map(verdict).collect()
    }
}
