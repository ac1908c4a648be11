//! The price of each of a pool's tiers, and their order from warm to cold.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::civil::Date;
use rust_decimal::Decimal;
use tender_policy::{HOME, Invalid, Settings, Tier, did_you_mean};

use crate::{Basis, Book, Price, listed_accelerators};

/// What a tier's URL and class show.
#[derive(Debug, Clone, Copy, Default)]
pub struct TierFacts {
    /// The entry in the book for that provider and class.
    pub price_name: Option<&'static str>,
    /// Whether the tier is also known to be in that entry's region.
    pub is_listed: bool,
    pub is_archive: bool,
    /// The storage class, as the protocol names it. Empty for the usual class.
    pub class: &'static str,
    /// Who runs the tier's server, if that is not the protocol's own provider.
    pub seller: Option<&'static str>,
    /// Whether the tier is on the home tier's server, so that the home tier's price shows whose
    /// that is.
    pub is_beside_home: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Priced {
    pub tier: String,
    pub price: Price,
    /// How well the price is known: measured if the settings or the location give it, and nothing
    /// in it is unverified.
    pub basis: Basis,
    /// Whether nothing says what the tier costs, so that the book's default stands in.
    pub is_assumed: bool,
    pub is_archive: bool,
    pub throughput_per_month: Decimal,
    pub staff_per_month: Decimal,
    pub since: Option<Date>,
}

/// The priced tiers: home, then online tiers, then archives, each group most expensive first.
#[derive(Debug, Clone)]
pub struct Tariff(Vec<Priced>);

impl Tariff {
    /// Prices each tier. `sites` has the tiers other than home.
    pub fn of(
        settings: &Settings,
        home: TierFacts,
        sites: &BTreeMap<String, TierFacts>,
    ) -> Result<Self, Invalid> {
        let book = Book::of(settings)?;
        check_provider(settings, &book)?;
        let price = |name: &str, tier: &Tier, site: TierFacts, home: Option<&Priced>| {
            let beside = home
                .filter(|_| site.is_beside_home)
                .and_then(|home| home.price.provider.as_deref());
            let sellers =
                site.seller.or(beside).and_then(|seller| book.of_class(seller, site.class));
            let listed = site.price_name.unwrap_or(Book::DEFAULT);
            let price = match (&tier.price, tier.usd_per_tb_month) {
                (Some(name), _) => {
                    book.get(name.as_ref()).map_err(|cause| settings.fault(name, cause))?.clone()
                }
                (None, Some(usd)) => self_hosted(usd, tier),
                (None, None) => {
                    sellers.map_or_else(|| book.get(listed), Ok).map_err(Invalid)?.clone()
                }
            };
            let is_given = tier.price.is_some() || tier.usd_per_tb_month.is_some();
            let is_sure = (is_given || site.is_listed) && price.unverified.is_none();
            Ok::<_, Invalid>(Priced {
                tier: name.into(),
                price,
                basis: if is_sure { Basis::Measured } else { Basis::Estimated },
                is_assumed: !is_given
                    && site.price_name.is_none()
                    && (home.is_none() || sellers.is_none()),
                is_archive: site.is_archive,
                throughput_per_month: tier.throughput_per_month.unwrap_or_default(),
                staff_per_month: tier.staff_per_month.unwrap_or_default(),
                since: tier.since,
            })
        };
        let mut tiers =
            vec![price(HOME, settings.tiers.get(HOME).unwrap_or(&Tier::default()), home, None)?];
        for (name, tier) in settings.tiers.iter().filter(|(name, _)| name.as_ref() != HOME) {
            let priced = price(
                name.as_ref(),
                tier,
                sites.get(name.as_ref()).copied().unwrap_or_default(),
                tiers.first(),
            )?;
            if priced.is_assumed {
                let cause = "this tier has no price; add usd_per_tb_month = 10, or a price from `tender settings prices`";
                return Err(settings.fault(name, cause));
            }
            tiers.push(priced);
        }
        tiers[1..].sort_by_key(|priced| (priced.is_archive, Reverse(priced.price.per_tb_month())));
        let tariff = Self(tiers);
        let mut moves = settings.rules().flat_map(|rule| &rule.moves);
        match moves.find(|each| each.unread_for.is_some() && tariff.get(each.to.as_ref()).is_archive) {
            Some(each) => Err(settings.fault(
                &each.to,
                "readers without write access go unrecorded, so unread_for cannot archive; use after, or an online tier",
            )),
            None => Ok(tariff),
        }
    }

    pub fn tiers(&self) -> &[Priced] {
        &self.0
    }

    pub fn home(&self) -> &Priced {
        &self.0[0]
    }

    /// A tier's place from warm to cold. Home is 0, as is a tier that the settings no longer have.
    pub fn rank(&self, tier: &str) -> usize {
        self.0.iter().position(|priced| priced.tier == tier).unwrap_or(0)
    }

    pub fn get(&self, tier: &str) -> &Priced {
        &self.0[self.rank(tier)]
    }
}

fn self_hosted(usd: Decimal, tier: &Tier) -> Price {
    let all = usd * tier.redundancy.unwrap_or(Decimal::ONE)
        + tier.licence_per_tb_month.unwrap_or_default();
    let parts = [
        tier.redundancy.map(|factor| format!(" × {} for redundancy", factor.normalize())),
        tier.licence_per_tb_month.map(|usd| format!(" + ${} for licences", usd.normalize())),
    ];
    let sum = match String::from_iter(parts.into_iter().flatten()) {
        parts if parts.is_empty() => parts,
        parts => format!(": ${}{parts}", usd.normalize()),
    };
    Price::per_tb(&format!("${} per TB-month{sum}", all.normalize()), all)
}

/// Refuses an unknown compute provider, since a misspelt one would charge egress on every read.
fn check_provider(settings: &Settings, book: &Book) -> Result<(), Invalid> {
    let Some(provider) = &settings.compute.provider else { return Ok(()) };
    let listed = listed_accelerators().flat_map(|(_, prices)| prices.keys());
    let known = listed.chain(book.0.values().flat_map(|price| &price.provider)).map(String::as_str);
    let known = Vec::from_iter(std::collections::BTreeSet::from_iter(known.chain(["other"])));
    if known.contains(&provider.as_ref().as_str()) {
        return Ok(());
    }
    let hint = did_you_mean(provider.as_ref(), known.iter().copied());
    Err(settings.fault(
        provider,
        format!("this is not a provider; write one of {}{hint}", known.join(", ")),
    ))
}
