use std::collections::BTreeMap;
use std::time::Duration;

use tender_cost::*;
use tender_policy::Settings;

pub(crate) const TB: u64 = 1_000_000_000_000;
pub(crate) const HOUR: Millis = 3_600_000;
pub(crate) const DAY: Millis = 24 * HOUR;
/// 2026-04-01, the start of a month of 30 days and of a quarter.
pub(crate) const APRIL: Millis = 20_544 * DAY;
pub(crate) const ALWAYS: std::ops::Range<Millis> = Millis::MIN..Millis::MAX;

#[derive(Debug)]
pub(crate) struct Scene {
    pub(crate) usage: Usage,
    pub(crate) prices: Prices,
}

fn tariff(settings: &Settings) -> Tariff {
    Tariff::of(settings, TierFacts::default(), &BTreeMap::new()).unwrap()
}

pub(crate) fn hours(count: f64) -> Duration {
    Duration::from_secs_f64(count * 3600.0)
}

pub(crate) fn dollars(usd: impl Into<Option<Money>>) -> String {
    let cents = usd.into().unwrap().cents();
    format!("{}.{:02}", cents / 100, cents % 100)
}

impl Scene {
    /// Its tiers are home and cool.
    pub(crate) fn new(settings: &str) -> Self {
        let usage = Usage { tiers: vec!["home".into(), "cool".into()], ..Usage::default() };
        let mut scene = Self { usage, prices: Prices::new(tariff(&Settings::default())) };
        scene.apply(APRIL, settings);
        scene
    }

    pub(crate) fn apply(&mut self, time: Millis, settings: &str) {
        let settings = Settings::parse(settings).unwrap();
        self.prices.change(time, &settings, tariff(&settings));
    }

    fn account(&mut self, name: &str, kind: Stuff, run: Option<u32>) -> u32 {
        let owner = format!("owner-{}", self.usage.accounts.len() % 3);
        self.usage.accounts.push(Account { name: name.into(), kind: Some(kind), owner, run });
        self.usage.accounts.len() as u32 - 1
    }

    /// On 64 accelerators at $2, with no wait.
    pub(crate) fn run(&mut self, name: &str, from: Millis, job: Duration) -> u32 {
        let (run, none) = (self.usage.runs.len() as u32, Some(Duration::ZERO));
        let attempt = AttemptUsage {
            account: self.account(name, Stuff::Checkpoint, Some(run)),
            from,
            has_succeeded: Some(true),
            is_restart: true,
            nodes: 8,
            accelerators: Some(64),
            price: Some(2.into()),
            job: Some(job),
            drain: none,
            data_wait: none,
            data_storage_wait: none,
            checkpoint_wait: none,
            restore_wait: none,
            ..AttemptUsage::default()
        };
        self.usage.runs.push(RunUsage {
            name: name.into(),
            attempts: vec![attempt],
            plain: Vec::new(),
        });
        run
    }

    pub(crate) fn attempt(&mut self, run: u32) -> &mut AttemptUsage {
        self.usage.runs[run as usize].attempts.last_mut().unwrap()
    }

    /// Returns the source by which runs read it.
    pub(crate) fn hold(
        &mut self,
        kind: Stuff,
        run: Option<u32>,
        tier: u32,
        bytes: u64,
        from: Millis,
        until: Option<Millis>,
    ) -> u32 {
        let (lot, account) = (self.usage.lots.len() as u32, self.account("team/data", kind, run));
        self.usage.lots.push(Lot { account, sources: run.map_or(vec![lot], |_| Vec::new()) });
        self.usage.holdings.push(Holding {
            lot,
            tier,
            objects: Objects { count: 1, bytes },
            from,
            until,
        });
        lot
    }

    pub(crate) fn read(&mut self, run: u32, source: u32, bytes: u64) {
        self.attempt(run).readings.push(VersionRead {
            source,
            size: bytes,
            bytes: Some(bytes),
            staged_bytes: 0,
        });
    }

    pub(crate) fn at(&self, now: Millis) -> Accounts<'_> {
        Accounts::new(&self.usage, &self.prices, now)
    }

    pub(crate) fn bill(&self, run: u32, now: Millis) -> Bill {
        self.at(now).bills(&[(run, Outlook::default())]).remove(0)
    }
}
