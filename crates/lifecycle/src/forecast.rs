//! What the rules will save over the next twelve months: the plan of a tidy, made for each of several days.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use tender_cost::{Decimal, Outlook, Relief};
use tender_pool::{Pool, Result, State};

use crate::judge::{Judge, RuleVerdict};
use crate::plan::{PlanScope, Share};
use crate::planning::{plan_at, read_ages};
use crate::{Figures, Terms, Verb};

/// The days ahead that a forecast plans for, besides the rules' own durations. What comes due
/// between two of them counts from the later.
const DAYS: [i64; 13] = [0, 1, 2, 4, 7, 14, 21, 30, 45, 60, 90, 180, 270];
const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);

#[derive(Debug, Default)]
pub struct Forecast {
    pub outlook: Outlook,
    /// The changes in the tiers' sizes: how long from now, which tier, and the bytes that it gains.
    pub growth: Vec<(SignedDuration, String, i64)>,
}

/// What the rules will save if nothing more is stored or read, and the pool is tidied as soon as
/// anything is due.
pub(crate) fn forecast(
    pool: &Pool,
    state: &Arc<State>,
    terms: &Terms,
    share: Option<Share<'_>>,
    now: Timestamp,
) -> Result<Forecast> {
    let (scope, settings) = (PlanScope::Forecast(share), &terms.settings);
    let present = read_ages(pool, state, terms, scope, now)?;
    let names = Vec::from_iter(
        state
            .names
            .iter()
            .filter(|(_, history)| history.versions.values().any(|held| scope.has(&held.version))),
    );
    let trashed = Vec::from_iter(
        names
            .iter()
            .flat_map(|(_, history)| history.versions.values())
            .filter(|held| held.trashed_in.is_some()),
    );
    let trash_for = |is_pruned| settings.trash.keeps(is_pruned);
    let moves = settings
        .rules()
        .flat_map(|rule| &rule.moves)
        .flat_map(|each| [each.after, each.unread_for])
        .flatten();
    let waits = moves
        .chain(settings.rules().flat_map(|rule| &rule.expire).map(|expiry| expiry.after))
        .chain([true, false].map(trash_for));
    let mut days = BTreeSet::from_iter(
        DAYS.map(|day| SignedDuration::from_hours(24 * day)).into_iter().chain(waits),
    );
    let has_ages = present.is_read() || settings.rules().any(|rule| !rule.moves.is_empty());
    days.retain(|after| *after < YEAR && (has_ages || after.is_zero()));

    let (mut forecast, mut last_due) = (Forecast::default(), None);
    let mut so_far = <[Figures; 2]>::default();
    for after in days {
        let ages = present.later(after);
        let judge = Judge::new(state, terms, &ages);
        let judged = names.iter().flat_map(|(name, _)| judge.name(name, drop));
        let fates = Vec::from_iter(
            judged.map(|one| (one.verdict, one.moved_by.map(|each| each.to.as_ref().clone()))),
        );
        // Which files a trim takes depends on the day too.
        let trims = fates
            .iter()
            .any(|(verdict, _)| matches!(verdict, RuleVerdict::Trim(_)))
            .then_some(after);
        let expired = trashed.iter().filter(|held| {
            held.trashed_in
                .is_some_and(|entry| ages.of(entry) >= trash_for(held.pruned_by.is_some()))
        });
        let due = Some((fates, trims, expired.count()));
        if last_due == due {
            continue;
        }
        last_due = due;
        let mut sums = <[Figures; 2]>::default();
        for action in plan_at(pool, state.clone(), terms.clone(), ages, scope)?
            .actions
            .iter()
            .filter(|action| action.heading.declined.is_none())
        {
            let is_trashed = matches!(action.heading.verb, Verb::Prune | Verb::Strip | Verb::Trim);
            sums[usize::from(is_trashed)].add(&action.figures);
        }
        // What a rule lets go is paid for while it is in the trash.
        for ((sum, before), delay) in
            sums.into_iter().zip(&mut so_far).zip([SignedDuration::ZERO, trash_for(true)])
        {
            // A move is no longer planned once its version is pruned, and its saving lasts as long.
            let is_undone = sum.saving_per_month < before.saving_per_month;
            let delay = if is_undone { trash_for(true) } else { delay };
            let relief = Relief {
                after: after.saturating_add(delay),
                saving_per_month: sum.saving_per_month - before.saving_per_month,
                fees: (sum.fees - before.fees).max(Decimal::ZERO),
            };
            let is_new = (sum.saving_per_month, sum.fees) != (before.saving_per_month, before.fees);
            forecast.outlook.0.extend(is_new.then_some(relief));
            let growth =
                sum.clone().beyond(before).tiers.into_iter().filter(|(_, bytes)| *bytes != 0);
            forecast.growth.extend(growth.map(|(rank, bytes)| {
                (relief.after, terms.tariff.tiers()[rank].tier.clone(), bytes)
            }));
            *before = Figures { fees: sum.fees.max(before.fees), ..sum };
        }
    }
    Ok(forecast)
}
