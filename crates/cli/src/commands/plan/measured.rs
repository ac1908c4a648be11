//! A real run, in a plan's terms.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use tender_cost::{Bill, Cause, RunUsage, Stuff};
use tender_lifecycle::Books;
use tender_plan::{InputOrigin, Inputs};
use tender_policy::HOME;

pub(crate) struct Measured<'a> {
    books: &'a Books<'a>,
    pub(crate) usage: &'a RunUsage,
    pub(crate) bill: Bill,
    pub(crate) wall_seconds: f64,
    pub(crate) saves: f64,
    /// The mean size of a checkpoint as the job wrote it. `stored_bytes` is its size in the pool.
    pub(crate) bytes: Option<f64>,
    pub(crate) stored_bytes: Option<f64>,
}

impl<'a> Measured<'a> {
    pub(crate) fn of(books: &'a Books<'a>, name: &str) -> Result<Self> {
        let run = books.only_run(name)?;
        let (all, Some(bill)) = (&books.ledger.usage, books.bills(&[run])?.pop()) else {
            bail!("{name} has no bill")
        };
        let usage = &all.runs[run as usize];
        let sum =
            |of: fn(&tender_cost::AttemptUsage) -> f64| usage.attempts.iter().map(of).sum::<f64>();
        // A lot that was moved or compacted is held again.
        let mut lots = BTreeMap::<u32, u64>::new();
        for held in &all.holdings {
            let account = all.account_of(held.lot);
            if account.run == Some(run) && account.kind == Some(Stuff::Checkpoint) {
                lots.entry(held.lot).or_insert(held.objects.bytes);
            }
        }
        let saves = sum(|attempt| attempt.saves.count.into());
        let each = |bytes: f64| (saves > 0.0).then(|| (bytes / saves).round());
        Ok(Self {
            wall_seconds: usage.wall_seconds(),
            bytes: each(sum(|attempt| attempt.saves.bytes as f64)),
            stored_bytes: each(lots.into_values().map(|bytes| bytes as f64).sum()),
            books,
            usage,
            bill,
            saves,
        })
    }

    pub(super) fn fill(&self, inputs: &mut Inputs) -> Result<()> {
        let (last, waits) = (self.usage.attempts.last(), self.bill.waits);
        let retention = self.books.retention(&self.usage.name.parse()?);
        let working =
            (self.wall_seconds - waits.charged().unwrap_or_default().as_secs_f64()).max(0.001);
        let each_save =
            |total: Option<f64>| total.filter(|_| self.saves > 0.0).map(|total| total / self.saves);
        let steps =
            last.and_then(|last| last.saves.steps_apart()).filter(|steps| *steps <= 1_000_000_000);
        let readings = || self.usage.attempts.iter().flat_map(|attempt| &attempt.readings);
        let data: u64 = BTreeMap::from_iter(readings().map(|read| (read.source, read.size)))
            .into_values()
            .sum();
        let read = readings().map(|read| read.bytes).sum::<Option<u64>>().filter(|_| data > 0);
        let gpus = last.and_then(|last| last.accelerators).filter(|count| *count > 0);
        let price = last.and_then(|last| self.books.prices.accelerator(last));
        let gpus = gpus.filter(|_| price.is_some());
        let (seconds, bytes) =
            (|time: f64| format!("{time:.6} s"), |count: f64| format!("{count} B"));
        let of_saves = [
            ("checkpoint.size", self.bytes.map(|size| bytes(size.max(1.0)))),
            (
                "checkpoint.every",
                each_save(Some(working)).map(|time| seconds((time - 1e-6).max(0.001))),
            ),
            ("checkpoint.steps", steps.map(|steps| steps.to_string())),
            ("checkpoint.stall", each_save(waits.on(Cause::Checkpoint).seconds()).map(seconds)),
            ("checkpoint.keep", Some(retention.keep.map_or("all".into(), |rule| rule.to_string()))),
            ("checkpoint.keep_optimizer", retention.keep_optimizer.map(|rule| rule.to_string())),
            (
                "pool.checkpoints_stored_as",
                self.stored_bytes.zip(self.bytes).map(|(stored, size)| {
                    format!("{:.4}", (stored / size.max(1.0)).clamp(0.0001, 2.0))
                }),
            ),
        ];
        let of_run = [
            ("run.name", Some(self.usage.name.clone())),
            ("run.duration", Some(seconds(working))),
            ("run.gpus", gpus.map(|count| count.to_string())),
            (
                "run.gpus_per_node",
                gpus.zip(last).map(|(count, last)| count.div_ceil(last.nodes.max(1)).to_string()),
            ),
            (
                "run.gpu",
                gpus.map(|_| {
                    last.and_then(|last| last.model.clone()).unwrap_or("accelerator".into())
                }),
            ),
            ("run.gpu_price", gpus.and(price).map(|price| price.usd.to_string())),
            ("run.reads", read.map(|count| bytes(count as f64))),
            ("dataset.size", (data > 0).then(|| bytes(data as f64))),
            ("pool.tender", Some("true".into())),
            (
                "pool.trash",
                Some(seconds(self.books.terms.settings.trash.for_pruned().as_secs_f64())),
            ),
            self.home_price(),
        ];
        for (key, typed) in
            of_run.into_iter().chain(of_saves.into_iter().filter(|_| self.saves > 0.0))
        {
            typed.iter().try_for_each(|typed| inputs.set(key, typed, &InputOrigin::Measured))?;
        }
        Ok(())
    }

    /// The home tier's price as a plan input: its name in the price book, unless the team has its
    /// own price.
    fn home_price(&self) -> (&'static str, Option<String>) {
        let (settings, home) = (&self.books.terms.settings, self.books.terms.tariff.home());
        let tier = settings.tiers.get(HOME).cloned().unwrap_or_default();
        let name = tier.price.map(|name| name.into_inner()).or(self
            .books
            .pool
            .list_price()
            .map(|listed| listed.name.into()));
        if tier.usd_per_tb_month.is_some()
            || name.as_deref().is_some_and(|name| settings.prices.contains_key(name))
        {
            ("tier.home.usd_per_tb_month", Some(home.price.per_tb_month().round_dp(6).to_string()))
        } else {
            ("tier.home.price", name)
        }
    }
}
