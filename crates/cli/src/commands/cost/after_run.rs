//! The few lines that `tender run` prints when a job has ended.

use anyhow::Result;
use tender_client::bills::{Billed, bill_json, billed};
use tender_client::main_metrics;
use tender_cost::{Cause, Component, Money, losses};
use tender_lifecycle::Books;
use tender_policy::Goal;
use tender_pool::{Name, Pool, show_path};

use crate::commands::advise::of_loss;
use crate::terminal::{for_shell, units};

/// A run that keeps more checkpoints than this, with no rule, is told of `--keep`.
const KEPT: usize = 5;

pub(crate) fn after_run(pool: &Pool, name: &Name, as_json: bool) -> Result<String> {
    let books = Books::open(pool)?;
    let run = books.only_run(name.as_str())?;
    let own @ (_, bill) = &billed(&books, &[run])?.remove(0);
    if as_json {
        // The JSON is one line, so that it can be told from what the job wrote.
        return Ok(format!("{}\n", bill_json(&books, own)));
    }
    let tiers = Vec::from_iter(bill.tiers.iter().map(|tier| books.terms.tariff.get(tier)));
    let price = match tiers.iter().find_map(|own| own.price.unverified.as_ref()) {
        _ if tiers.iter().any(|own| own.is_assumed) => ", at an assumed price".into(),
        Some(what) => format!(" (its price is unverified: {what})"),
        None => String::new(),
    };
    let idle = match (bill.waits.charged(), bill.usd_of(Component::IdleAccelerators)) {
        (None, _) => "unknown".into(),
        (Some(time), usd) => {
            let usd = usd.map(|usd| format!(", or {}", units::money(usd))).unwrap_or_default();
            let has_lost = bill.waits.on(Cause::LostProgress).seconds() > Some(0.0);
            let lost = if has_lost { " and redoing lost steps" } else { "" };
            let time = units::seconds(time.as_secs_f64());
            format!("at most {time} of waiting for storage{lost}{usd}")
        }
    };
    let saved = match bill.plain.usd - bill.plain.tender_usd {
        usd if usd > Money::ZERO => format!(
            "about {} through the next 12 months, against keeping plain files",
            units::money(usd)
        ),
        _ => "nothing yet, against keeping plain files".into(),
    };
    let lines = [
        format!("Bill for {name} (`tender cost {}` has the detail)", for_shell(name.as_str())),
        format!("  Spent:     {} on storage{price}", units::money(bill.storage_usd())),
        format!("  Idle GPUs: {idle}"),
        format!("  From now:  {} a month to keep what it stored", units::money(bill.usd_per_month)),
        format!("  Savings:   {saved}"),
        format!("  To do:     {}", next_step(&books, (run, name), own)),
    ];
    Ok(lines.iter().map(|line| show_path(line.as_bytes()) + "\n").collect())
}

/// The one suggestion that is worth most. Unlike `advise`, this tries out no rule, since that is
/// slow in a large pool.
fn next_step(books: &Books<'_>, (run, name): (u32, &Name), (usage, bill): &Billed<'_>) -> String {
    let state = books.pool.state();
    let versions = state.names.get(name).into_iter().flat_map(|history| history.versions.values());
    let (kept, all) = (
        versions.clone().filter(|held| held.trashed_in.is_none()).count(),
        versions.clone().count(),
    );
    let is_hoarding = kept > KEPT && books.retention(name).keep.is_none();
    let year = bill.usd_of(Component::Retention).filter(|_| is_hoarding);
    let own = losses(&books.accounts()).into_iter().filter(|loss| loss.run == run);
    // A loss of under a minute is not worth anyone's time.
    let worst =
        own.filter(|loss| loss.seconds >= 60.0).max_by_key(|loss| (loss.usd, loss.seconds as u64));
    if let Some(loss) = worst.filter(|loss| loss.usd >= year) {
        let item = of_loss(&loss, &usage.name);
        format!("{}. {} {}", item.title, item.remedy, item.commands.join("; ")).trim_end().into()
    } else if is_hoarding {
        let is_evaluation =
            |metric: &&str| metric.contains("val") && Goal::implied_by(metric).is_some();
        let best = main_metrics(versions).into_iter().find(is_evaluation);
        let best = best.map(|metric| format!(",best=3:{metric}")).unwrap_or_default();
        let rule = for_shell(&format!("last={KEPT},log{best}"));
        format!("no rule prunes its {kept} checkpoints; launch with --keep {rule}")
    } else if all > kept {
        "what was pruned is billed until it leaves the trash; run `tender tidy --apply` daily"
            .into()
    } else if usage.attempts.last().is_some_and(|last| last.model.is_some())
        && bill.compute_usd.is_none()
    {
        "its GPUs have no price; give `tender run` --gpu-price".into()
    } else {
        "nothing".into()
    }
}
