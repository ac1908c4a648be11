//! What of a version is in an archive, what making it readable would cost, and doing so.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use tender_cost::{Decimal, Objects, Priced};
use tender_pool::{ArchiveSearch, Archived, Name, Pool, Reader, Result, Thawed, Version};
use tender_storage::{Speed, ThawRequest, Warmth};

use crate::Terms;

/// The packs that some versions need and that cannot be read yet.
#[derive(Debug, Default)]
pub struct Frozen(Vec<(Archived, Warmth)>);

/// The cost and time of thawing the packs that are not thawing already.
#[derive(Debug, Clone)]
pub struct Quote<'a> {
    pub speed: Speed,
    /// The cost of the thaw. This and `takes` are `None` if a tier's price does not say.
    pub usd: Option<Decimal>,
    pub takes: Option<SignedDuration>,
    /// What reading the version then costs in requests and egress, from beside the home tier.
    pub reading_usd: Decimal,
    pub days: u32,
    pub prices: Vec<&'a Priced>,
}

impl Frozen {
    pub fn of(pool: &Reader, versions: &[&Version], search: ArchiveSearch) -> Result<Self> {
        Self::among(pool, pool.maybe_archived(versions, search)?)
    }

    fn among(pool: &Reader, packs: Vec<Archived>) -> Result<Self> {
        let warmths = pool.warmths(&packs)?;
        Ok(Self(
            packs
                .into_iter()
                .zip(warmths)
                .filter(|(_, warmth)| *warmth != Warmth::Readable)
                .collect(),
        ))
    }

    /// Checks only these packs again.
    pub fn again(self, pool: &Pool) -> Result<Self> {
        Self::among(pool, self.0.into_iter().map(|(pack, _)| pack).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self, warmth: Warmth) -> u64 {
        self.packs(warmth).map(|pack| pack.bytes).sum()
    }

    fn packs(&self, warmth: Warmth) -> impl Iterator<Item = &Archived> {
        self.0.iter().filter(move |(_, own)| *own == warmth).map(|(pack, _)| pack)
    }

    fn by_tier(&self) -> BTreeMap<&String, Objects> {
        let mut by_tier = BTreeMap::<_, Objects>::new();
        self.packs(Warmth::Frozen).for_each(|pack| {
            *by_tier.entry(&pack.tier).or_default() += Objects { count: 1, bytes: pack.bytes }
        });
        by_tier
    }

    /// What [`Self::start`] asks for, as the bill needs it.
    pub fn order(&self, name: &Name, terms: &Terms, speed: Speed) -> Vec<Thawed> {
        let thawed = |(tier, Objects { count, bytes }): (&String, Objects)| Thawed {
            name: name.clone(),
            tier: tier.clone(),
            speed: speed.as_str().into(),
            days: terms.thaw_days(tier),
            packs: count,
            bytes,
        };
        self.by_tier().into_iter().map(thawed).collect()
    }

    /// A quote for thawing at `speed`. `None` if the price of one of the tiers lists speeds, but
    /// not this one.
    pub fn quote<'a>(&self, terms: &'a Terms, speed: Speed, now: Timestamp) -> Option<Quote<'a>> {
        let (usd, takes) = (Some(Decimal::ZERO), Some(SignedDuration::ZERO));
        let mut quote = Quote {
            speed,
            usd,
            takes,
            reading_usd: Decimal::ZERO,
            days: u32::MAX,
            prices: Vec::new(),
        };
        for (tier, objects) in self.by_tier() {
            let (priced, days, home) =
                (terms.tariff.get(tier), terms.thaw_days(tier), terms.tariff.home());
            let thaw = priced.price.of_thaw(objects, speed.as_str(), days, now);
            if thaw.is_none() && !priced.price.thaws.is_empty() {
                return None;
            }
            quote.usd = quote.usd.zip(thaw).map(|(usd, thaw)| usd + thaw.usd);
            quote.takes = quote.takes.zip(thaw).map(|(takes, thaw)| takes.max(thaw.takes));
            quote.reading_usd += priced.price.of_reading(
                objects,
                home.is_assumed || home.price.provider != priced.price.provider,
            );
            quote.days = quote.days.min(days);
            quote.prices.push(priced);
        }
        Some(quote)
    }

    pub fn start(&self, pool: &Pool, terms: &Terms, speed: Speed) -> Result<()> {
        pool.thaw(
            self.packs(Warmth::Frozen)
                .map(|pack| (pack, ThawRequest { speed, days: terms.thaw_days(&pack.tier) })),
        )
    }
}
