//! Filling in a plan: a survey of the stores, then each version's part, then the shelves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tender_cost::Objects;
use tender_policy::HOME;
use tender_pool::{ChunkSet, Held, Pool, Result, ShelfId, State, Version};

use crate::actions::Actions;
use crate::ages::Ages;
use crate::judge::{Judge, JudgedVersion, RuleVerdict};
use crate::plan::PlanScope;
use crate::shelves::{Demand, Resident, ShelfClaim, Shelving};
use crate::shrink::{Shrunk, shrink};
use crate::weigh::{Scales, signed};
use crate::{Figures, Heading, Stale, Terms, TidyPlan, Verb, bases};

/// The least time in the trash for a run whose nodes store shares of a checkpoint. A share cannot
/// be stored again, so chunks that it may reuse must outlast its commit.
const TRASH_FOR_SHARES: SignedDuration = SignedDuration::from_hours(1);

pub(crate) fn fill(
    pool: &Pool,
    judge: &Judge<'_>,
    scope: PlanScope<'_>,
    plan: &mut TidyPlan,
) -> Result<()> {
    let Judge { state, terms, ages, .. } = *judge;
    Planner { pool, state, terms, ages, judge, scope, actions: Actions::default() }.fill(plan)
}

struct Planner<'a> {
    pool: &'a Pool,
    state: &'a State,
    terms: &'a Terms,
    ages: &'a Ages,
    judge: &'a Judge<'a>,
    scope: PlanScope<'a>,
    actions: Actions,
}

/// Versions with their claims on shelves, and what will be left of the versions that shrink.
#[derive(Default)]
struct Cast<'a> {
    stored: Vec<(&'a Version, ShelfClaim<'a>)>,
    foreseen: Vec<(ChunkSet, ShelfClaim<'a>)>,
}

impl<'a> Planner<'a> {
    fn fill(mut self, plan: &mut TidyPlan) -> Result<()> {
        let pending = self.survey(plan)?;
        let scales = Scales::new(self.pool, self.state, self.terms, self.ages, |tier| {
            tier == HOME
                || plan.surveys.contains_key(tier)
                || matches!(self.scope, PlanScope::Forecast(_))
        });
        for (tier, survey) in &plan.surveys {
            let (count, bytes) = survey.garbage;
            if count > 0 {
                let figures = scales.deleting(
                    self.terms.tariff.rank(tier),
                    Objects { count, bytes },
                    SignedDuration::MAX,
                );
                self.actions.credit(
                    Heading::of_packs(Verb::Sweep, "nothing names them"),
                    &Figures { packs: count, ..figures },
                );
            }
        }
        let mut cast = Cast::default();
        self.cast_trash(&scales, plan, &mut cast);
        self.cast_live(&scales, plan, &mut cast)?;

        let ends_some = cast.stored.iter().any(|(_, part)| matches!(part, ShelfClaim::Gone(_)));
        if matches!(self.scope, PlanScope::Pool | PlanScope::Below(_) | PlanScope::Forecast(_))
            || matches!(self.scope, PlanScope::Run(..)) && ends_some
        {
            let (mut demand, mut below) = (Demand::default(), BTreeSet::new());
            self.pool.needs_of_each(
                cast.stored.iter().map(|(version, _)| *version),
                |at, needs| {
                    if matches!(self.scope, PlanScope::Below(_))
                        && self.scope.has(cast.stored[at].0)
                    {
                        below.extend(needs.shelves().map(|(shelf, _)| shelf));
                    }
                    demand.add(cast.stored[at].1, &needs)
                },
            )?;
            cast.foreseen.iter().for_each(|(needs, part)| demand.add(*part, needs));
            let shelving =
                Shelving { pool: self.pool, terms: self.terms, scales: &scales, demand: &demand };
            let is_spared = |shelf: &ShelfId| {
                pending.contains(shelf)
                    || matches!(self.scope, PlanScope::Below(_)) && !below.contains(shelf)
                    || matches!(self.scope, PlanScope::Forecast(Some((_, own))) if !own.contains(shelf))
            };
            shelving.plan(
                &is_spared,
                matches!(self.scope, PlanScope::Run(..)),
                plan,
                &mut self.actions,
            )?;
        }
        if matches!(self.scope, PlanScope::Pool) {
            let shrinking = plan
                .sentenced
                .iter()
                .filter(|(_, verdict)| !matches!(verdict, RuleVerdict::Prune(_)));
            let shrinking = BTreeSet::from_iter(shrinking.map(|(version, _)| version.id()));
            let stays = |version: &Version, part: &ShelfClaim<'_>| {
                matches!(part, ShelfClaim::Live(_))
                    || !shrinking.is_empty() && shrinking.contains(&version.id())
            };
            let versions = Vec::from_iter(
                cast.stored.iter().map(|(version, part)| (*version, stays(version, part))),
            );
            plan.bases = bases::held(self.pool, self.state, &versions)?;
            self.find_unprotected(plan);
        }
        plan.actions = self.actions.finish();
        Ok(())
    }

    /// Finds the packs that lack parity. A shelf with known damage waits until that is healed.
    fn find_unprotected(&self, plan: &mut TidyPlan) {
        let released = BTreeSet::from_iter(plan.release.iter().map(|shelf| shelf.id));
        let shelves = self.state.shelves.values();
        for shelf in
            shelves.filter(|own| !own.pages && own.damaged == 0 && !released.contains(&own.id))
        {
            for span in shelf.packs.iter().filter(|span| !span.has_parity) {
                if self.pool.wants_parity(&span.tier)
                    && plan.surveys.contains_key(&span.tier)
                    && !self.state.is_archive(&span.tier)
                {
                    plan.unprotected.push(shelf.id);
                    let (packs, bytes) = plan.without_parity;
                    plan.without_parity =
                        (packs + u64::from(span.count), bytes.saturating_add(span.bytes));
                }
            }
        }
        plan.unprotected.dedup();
    }

    /// Surveys the tiers and leases, and returns the shelves that a living writer has yet to
    /// commit.
    fn survey(&self, plan: &mut TidyPlan) -> Result<BTreeSet<ShelfId>> {
        let abandoned_after = self.terms.settings.tidy.abandoned_after;
        let is_whole = matches!(self.scope, PlanScope::Pool);
        let is_surveyed = is_whole || matches!(self.scope, PlanScope::Below(_));
        for tier in [HOME]
            .into_iter()
            .chain(self.state.tiers.keys().map(String::as_str))
            .filter(|_| is_surveyed)
        {
            match self.pool.survey(tier, self.state) {
                Ok(mut survey) => {
                    // A day more, for the thaw itself.
                    let lasts = SignedDuration::from_hours(
                        24 * (i64::from(self.terms.thaw_days(tier)) + 1),
                    );
                    survey
                        .unfinished
                        .retain(|upload| self.ages.since(upload.started) >= abandoned_after);
                    survey.thawed.retain(|copy| self.ages.since(copy.modified) >= lasts);
                    plan.surveys.insert(tier.into(), survey);
                }
                Err(error) if tier == HOME => return Err(error),
                Err(error) => {
                    plan.warnings.push(format!("the tier {tier} is left as it is: {error}"))
                }
            }
        }
        let mut pending = BTreeSet::new();
        for (&id, lease) in &self.state.leases {
            let writes = plan.surveys.values().filter_map(|survey| Some(survey.leases.get(&id)?.0));
            let last_seen = writes.fold(self.ages.time_of(id.0), Timestamp::max);
            if !is_whole || self.ages.since(last_seen) < abandoned_after {
                pending.extend(&lease.pending);
                continue;
            }
            plan.close.push(Stale { id, lease: lease.clone(), last_seen });
            for survey in plan.surveys.values_mut() {
                let (_, (count, bytes)) = survey.leases.get(&id).copied().unwrap_or_default();
                survey.garbage = (survey.garbage.0 + count, survey.garbage.1 + bytes);
            }
        }
        Ok(pending)
    }

    fn cast_trash(&mut self, scales: &Scales<'_>, plan: &mut TidyPlan, cast: &mut Cast<'a>) {
        let trash = &self.terms.settings.trash;
        let rules = ["trash.keep", "trash.keep_pruned"].map(Arc::<str>::from);
        let matters = |held: &&Held| match self.scope {
            PlanScope::Rules => false,
            PlanScope::Forecast(_) => held.trashed_in.is_some() && self.scope.has(&held.version),
            _ => true,
        };
        for held in self.state.held().filter(matters) {
            let Some(age) = held.trashed_in.map(|entry| self.ages.of(entry)) else { continue };
            let (version, is_pruned) = (&*held.version, held.pruned_by.is_some());
            let left = if is_pruned { self.trash_for_pruned(version) } else { trash.keep } - age;
            // A run ends what it has pruned, and leaves what someone removed to a tidy.
            if left.is_positive()
                || matches!(self.scope, PlanScope::Below(_)) && !self.scope.has(version)
                || matches!(self.scope, PlanScope::Run(..))
                    && !(is_pruned && self.scope.has(version))
            {
                cast.stored
                    .push((version, ShelfClaim::Trashed { outlasts: left > trash.for_pruned() }));
                continue;
            }
            let action = self
                .actions
                .list(Heading::of(Verb::Expire, version, &rules[usize::from(is_pruned)]), version);
            self.actions.all[action]
                .figures
                .add(&scales.freeing_at_home(signed(version.list_bytes())));
            cast.stored.push((version, ShelfClaim::Gone(action)));
            plan.expire.push(held.clone());
        }
    }

    fn cast_live(
        &mut self,
        scales: &Scales<'_>,
        plan: &mut TidyPlan,
        cast: &mut Cast<'a>,
    ) -> Result<()> {
        let mut judged = Vec::new();
        for (name, history) in &self.state.names {
            if history.versions.values().any(|held| self.scope.has(&held.version)) {
                judged.extend(
                    self.judge.name(name, |doubt| plan.doubts.push(format!("{name}: {doubt}"))),
                );
            } else if matches!(self.scope, PlanScope::Below(_)) {
                // These versions stay, and keep what they share as warm as they need it.
                let others = self.judge.name(name, drop).into_iter();
                judged.extend(others.map(|one| one.kept()));
            } else if !matches!(self.scope, PlanScope::Forecast(_)) {
                let live = history.versions.values().filter(|held| held.trashed_in.is_none());
                cast.stored.extend(
                    live.map(|held| (&*held.version, ShelfClaim::Trashed { outlasts: true })),
                );
            }
        }
        plan.doubts.dedup();
        // A base model stays as warm as its adapters.
        let (mut warmest, mut shrinking) = (BTreeMap::new(), Vec::new());
        for one in judged.iter().filter(|one| !matches!(one.verdict, RuleVerdict::Prune(_))) {
            if let Some(base) = &one.held.version.adapts {
                let rank = warmest.entry((&base.name, base.number)).or_insert((usize::MAX, None));
                *rank = [*rank, (self.rank_of(one), one.moved_by)]
                    .into_iter()
                    .min_by_key(|(rank, _)| *rank)
                    .unwrap_or(*rank);
            }
        }
        for one in &judged {
            let (version, own) = (&*one.held.version, (self.rank_of(one), one.moved_by));
            let (rank, moved_by) = warmest
                .get(&(&version.name, version.number))
                .copied()
                .filter(|(rank, _)| *rank < own.0)
                .unwrap_or(own);
            let live = ShelfClaim::Live(Resident {
                version,
                rank,
                moved_by,
                used_in: one.held.used_in,
                stay: one.stay(),
            });
            match (&one.verdict, self.scope) {
                (RuleVerdict::Keep, _) => cast.stored.push((version, live)),
                (_, PlanScope::Run(_, whole))
                    if !self.scope.has(version)
                        || whole.contains(&version.id())
                            && matches!(one.verdict, RuleVerdict::Strip(_)) =>
                {
                    cast.stored.push((version, live))
                }
                (RuleVerdict::Prune(_), _) => self.sentence(one, 0, scales, plan, cast),
                _ => shrinking.push((one, live)),
            }
            if let (PlanScope::Rules, Some(each), false) =
                (self.scope, moved_by, matches!(one.verdict, RuleVerdict::Prune(_)))
            {
                let heading = Heading::of(Verb::Move, version, &each.conditions().into());
                self.actions
                    .list(Heading { to: Some(each.to.as_ref().clone()), ..heading }, version);
            }
        }
        let (pool, judge) = (self.pool, self.judge);
        let rehearse = |one: &JudgedVersion<'_>| {
            let version = &*one.held.version;
            shrink(pool, judge, (version, &one.verdict), |reduction| {
                pool.rehearse(version, reduction)
            })
        };
        pool.for_each(
            shrinking,
            |(one, live)| Ok((one, live, rehearse(one)?)),
            |(one, live, shrunk)| {
                match shrunk {
                    Shrunk::To(rehearsal) => {
                        self.sentence(one, rehearsal.added_bytes, scales, plan, cast);
                        cast.foreseen.push((rehearsal.needs, live));
                        return Ok(());
                    }
                    Shrunk::Whole(reason) => {
                        plan.kept_whole.push((one.held.version.clone(), reason))
                    }
                    Shrunk::Same => {}
                }
                cast.stored.push((&one.held.version, live));
                Ok(())
            },
        )
    }

    fn trash_for_pruned(&self, version: &Version) -> SignedDuration {
        let run = version
            .capture
            .as_ref()
            .map(|capture| &capture.run)
            .filter(|run| self.judge.pins.is_open(run));
        let has_shares = run
            .and_then(|run| self.judge.pins.last_attempt(run))
            .is_some_and(|last| last.folders > 1);
        self.terms.settings.trash.for_pruned().max(if has_shares {
            TRASH_FOR_SHARES
        } else {
            SignedDuration::ZERO
        })
    }

    fn rank_of(&self, judged: &JudgedVersion<'_>) -> usize {
        judged.moved_by.map_or(0, |each| self.terms.tariff.rank(each.to.as_ref()))
    }

    /// Plans a version's move to the trash, and what is added in its place.
    fn sentence(
        &mut self,
        judged: &JudgedVersion<'a>,
        added_bytes: u64,
        scales: &Scales<'_>,
        plan: &mut TidyPlan,
        cast: &mut Cast<'a>,
    ) {
        let (verb, rule) = match &judged.verdict {
            RuleVerdict::Keep => return,
            RuleVerdict::Prune(rule) => (Verb::Prune, rule),
            RuleVerdict::Strip(rule) => (Verb::Strip, rule),
            RuleVerdict::Trim(rule) => (Verb::Trim, rule),
        };
        let version = &judged.held.version;
        let is_final = self.trash_for_pruned(version).is_zero();
        plan.unkept.extend(is_final.then(|| version.clone()));
        let action = self.actions.list(Heading::of(verb, version, rule), version);
        let figures = &mut self.actions.all[action].figures;
        if added_bytes > 0 {
            figures.add(&scales.freeing_at_home(-signed(added_bytes)));
        }
        if version.list_bytes() > 0 {
            let list = scales.freeing_at_home(signed(version.list_bytes()));
            figures.add(&if is_final { list } else { list.beyond(&Figures::default()) });
        }
        cast.stored.push((
            version,
            if is_final { ShelfClaim::Gone(action) } else { ShelfClaim::Pruned(action) },
        ));
        plan.sentenced.push((version.clone(), judged.verdict.clone()));
    }
}
