//! Bills and prices as JSON, in the form that the command and Python share.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tender_cost::{Bill, BillLine, Cause, Component, Millis, Money, Price, Priced, RunUsage, Wait};
use tender_lifecycle::Books;
use tender_pool::Pool;

pub type Billed<'a> = (&'a RunUsage, Bill);

pub fn billed<'a>(books: &'a Books<'_>, runs: &[u32]) -> Result<Vec<Billed<'a>>> {
    let usages = runs.iter().map(|run| &books.ledger.usage.runs[*run as usize]);
    Ok(usages.zip(books.bills(runs)?).collect())
}

/// One run's bill, or the bills of the runs that match a prefix such as `sweep/` or `sweep-*`.
pub fn cost(pool: &Pool, typed: &str) -> Result<Value> {
    let books = Books::open(pool)?;
    if let Some(run) = books.ledger.run(typed.trim()) {
        return Ok(bill_json(&books, &billed(&books, &[run])?[0]));
    }
    let unread = unread_usd(&books, &books.accounts_of(typed));
    Ok(bills_json(&books, &billed(&books, &books.runs(typed)?)?, unread))
}

/// What some accounts have paid for data that no run made or read.
pub fn unread_usd(books: &Books<'_>, payers: &BTreeSet<u32>) -> Money {
    let accounts = &books.ledger.usage.accounts;
    let own = BTreeSet::from_iter(
        payers.iter().copied().filter(|at| accounts[*at as usize].run.is_none()),
    );
    if own.is_empty() {
        return Money::ZERO;
    }
    books.accounts().statement(Millis::MIN..Millis::MAX, &[], Some(&own)).total.usd
}

/// The bills of several runs, with the `unread` data under the same prefix.
pub fn bills_json(books: &Books<'_>, all: &[Billed<'_>], unread: Money) -> Value {
    let total = |of: fn(&Bill) -> Money| {
        number(all.iter().map(|(_, bill)| of(bill)).sum::<Money>() + unread)
    };
    json!({
        "total_usd": total(Bill::total_usd),
        "storage_usd": total(Bill::storage_usd),
        "unallocated_usd": number(unread),
        "runs": Vec::from_iter(all.iter().map(|one| bill_json(books, one))),
    })
}

pub fn bill_json(books: &Books<'_>, (run, bill): &Billed<'_>) -> Value {
    let line = |line: &BillLine| {
        let recurring = line.component == Component::Retention;
        json!({"component": line.component.as_str(), "usd": number(line.usd), "basis": line.basis, "recurring": recurring, "quantity": line.quantity, "unit": unit(line)})
    };
    let wait = |wait: Wait| json!({"seconds": wait.seconds(), "basis": wait.basis});
    let mut waits =
        Map::from_iter(Cause::ALL.map(|cause| (cause.as_str().into(), wait(bill.waits.on(cause)))));
    waits["data"] = wait(bill.waits.batches);
    waits["data"]["storage_seconds"] = bill.waits.on(Cause::Data).seconds().into();
    waits["checkpoint"]["avoided_seconds"] = bill.waits.avoided.seconds().into();
    let (last, retention) =
        (run.attempts.last(), bill.usd_of(Component::Retention).unwrap_or_default());
    let (price, share) =
        (last.and_then(|last| books.prices.accelerator(last)), |part: Option<Money>| {
            part?.share_of(bill.compute_usd?)
        });
    let totals = [
        ("total_usd", bill.total_usd()),
        ("one_off_usd", bill.total_usd() - retention),
        ("storage_usd", bill.storage_usd()),
        ("usd_per_month", bill.usd_per_month),
    ];
    let flat = (totals.iter().map(|(name, usd)| (name.to_string(), number(*usd))))
        .chain([("compute_usd".into(), number(bill.compute_usd))])
        .chain(
            bill.lines
                .iter()
                .map(|line| (format!("{}_usd", line.component.as_str()), number(line.usd))),
        )
        .chain(Cause::ALL.map(|cause| {
            (format!("{}_wait_seconds", cause.as_str()), bill.waits.on(cause).seconds())
        }));
    let metrics = Map::from_iter(
        flat.filter_map(|(name, value)| Some((format!("tender/{name}"), value?.into()))),
    );
    let mut result = json!({"run": run.name, "attempts": run.attempts.len()});
    totals.into_iter().for_each(|(name, usd)| result[name] = number(usd).into());
    result["lines"] = bill.lines.iter().map(line).collect();
    result["waits"] = waits.into();
    result["compute"] = json!({
        "usd": number(bill.compute_usd),
        "basis": bill.compute_basis,
        "seconds": run.wall_seconds(),
        "accelerators": last.and_then(|last| last.accelerators),
        "model": last.and_then(|last| last.model.as_ref()),
        "usd_per_hour": price.map(|price| price.usd.as_f64()),
        "listed_by": price.and_then(|price| price.listed_by),
        "storage_share": share(Some(bill.storage_usd())),
        "idle_share": share(bill.usd_of(Component::IdleAccelerators)),
        "with_storage_usd": number(bill.with_compute_usd()),
    });
    result["plain_files"] = json!({"bytes": bill.plain.bytes, "usd": number(bill.plain.usd), "tender_usd": number(bill.plain.tender_usd), "basis": "estimated"});
    result["prices"] = prices_json(books, &bill.tiers);
    result["metrics"] = metrics.into();
    result
}

pub fn unit(line: &BillLine) -> Option<&'static str> {
    line.quantity.map(|_| match line.component {
        Component::Requests => "requests",
        Component::IdleAccelerators => "seconds",
        _ => "bytes",
    })
}

pub fn number(usd: impl Into<Option<Money>>) -> Option<f64> {
    usd.into().map(Money::as_f64)
}

pub fn prices_json(books: &Books<'_>, tiers: &BTreeSet<String>) -> serde_json::Value {
    tiers
        .iter()
        .map(|tier| tier_json(books.prices.tier(tier, books.now.as_millisecond())))
        .collect()
}

pub fn price_json(price: &Price) -> Value {
    json!({
        "title": price.title,
        "as_of": price.as_of,
        "unverified": price.unverified,
        "usd_per_tb_month": price.per_tb_month().as_f64(),
        "minimum_seconds": price.minimum_duration.as_secs(),
    })
}

pub fn tier_json(priced: &Priced) -> Value {
    let mut row = price_json(&priced.price);
    row["tier"] = priced.tier.as_str().into();
    row["basis"] = json!(priced.basis);
    row["assumed"] = priced.is_assumed.into();
    row
}
