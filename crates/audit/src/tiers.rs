//! The price of each source's storage classes.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow};
use tender_cost::{Book, Money, Monthly, Price};
use tender_policy::Settings;
use tender_storage::{Class, Provider};

use crate::tree::FileId;
use crate::{Source, Sum, Survey, Tree};

/// Where a listing does not say whose it is. No two of these price a name that the first has.
const PROVIDERS: [Provider; 3] = [Provider::S3, Provider::Azure, Provider::Google];

/// One storage class of one source.
pub struct Tier {
    pub source: usize,
    /// As it was listed. Empty if none was.
    pub name: String,
    /// `None` is unknown.
    pub price: Option<Price>,
    /// Whether the price is only a stand-in for the store's own.
    pub is_assumed: bool,
    pub(crate) class: Option<Class>,
    /// Whether it is the store's usual class, or one that is faster still.
    pub(crate) is_fast: bool,
    /// The bytes that have the same price, and so count towards its volume steps.
    pub(crate) volume: u64,
    /// What a file costs, and what is saved without it. They differ by the volume steps.
    pub(crate) mean: Monthly,
    pub(crate) marginal: Monthly,
}

impl Tier {
    pub(crate) fn sum(&self, files: u64, bytes: u64, per_month: Money) -> Sum {
        let unpriced_bytes = if self.price.is_none() { bytes } else { 0 };
        Sum { files, bytes, per_month, unpriced_bytes }
    }
}

pub(crate) fn book() -> Result<Book> {
    Ok(Book::of(&Settings::default())?)
}

/// Also returns remarks on the prices that are unknown or assumed.
pub(crate) fn of(
    tree: &Tree,
    sources: &[Source],
    typed: &[(String, Price)],
) -> Result<(Vec<Tier>, Vec<String>)> {
    let (book, mut remarks, mut tiers) = (book()?, BTreeSet::new(), Vec::new());
    let listed = |name: &str| book.get(name).cloned().map_err(|cause| anyhow!(cause));
    for (at, name) in &tree.tiers {
        let source = &sources[*at];
        let providers = source.provider.as_ref().map_or(&PROVIDERS[..], std::slice::from_ref);
        let class = providers.iter().find_map(|provider| match name.is_empty() {
            true => source.provider.and(provider.classes().first().copied()),
            false => provider.listed_class(name),
        });
        let is_usual = name.is_empty()
            || providers.iter().any(|provider| {
                class.is_some_and(|class| {
                    class.price_name == provider.classes()[0].price_name && !class.is_archive
                })
            });
        let own = typed
            .iter()
            .rfind(|(class, _)| class.eq_ignore_ascii_case(name))
            .map(|(_, price)| price);
        let (price, is_assumed) = match (
            own.or(source.price.as_ref().filter(|_| is_usual)),
            class.and_then(|class| class.price_name),
        ) {
            (Some(price), _) => (Some(price.clone()), false),
            (None, Some(name)) => {
                (Some(listed(name)?), !source.is_providers || source.provider.is_none())
            }
            (None, None) if is_usual => (Some(listed(Book::DEFAULT)?.without_fees()), true),
            (None, None) => (None, false),
        };
        let label = source.label();
        remarks.extend(match &price {
            None => Some(format!("{label}: the storage class {name:?} has no known price, so its cost is left out; give one with --class-price")),
            Some(price) if is_assumed => Some(format!("{label} is priced as {}; give its own price with --price", price.title)),
            Some(price) if source.price.is_none() && own.is_none() => Some(format!("{label} is priced as {}; for another region or a discount, give --price", price.title)).filter(|_| is_usual),
            Some(_) => None,
        });
        let is_fast = is_usual || class.is_some_and(|class| class.name == "EXPRESS_ONEZONE");
        let (mean, marginal) = Default::default();
        tiers.push(Tier {
            source: *at,
            name: name.clone(),
            price,
            is_assumed,
            class,
            is_fast,
            volume: 0,
            mean,
            marginal,
        });
    }
    for id in 0..tree.files.len() as FileId {
        tiers[usize::from(tree.file(id).tier)].volume += tree.held(id);
    }
    let mut volumes = HashMap::<Option<String>, u64>::new();
    let title = |tier: &Tier| tier.price.as_ref().map(|price| price.title.clone());
    tiers.iter().for_each(|tier| *volumes.entry(title(tier)).or_default() += tier.volume);
    for tier in &mut tiers {
        tier.volume = volumes[&title(tier)];
        if let Some(price) = &tier.price {
            (tier.mean, tier.marginal) =
                (price.monthly(tier.volume), price.at_volume(tier.volume).monthly(0));
        }
    }
    Ok((tiers, remarks.into_iter().collect()))
}

impl Survey {
    pub fn has_assumed_price(&self) -> bool {
        self.tiers.iter().any(|tier| tier.is_assumed)
    }

    pub(crate) fn tier_of(&self, id: FileId) -> &Tier {
        &self.tiers[usize::from(self.tree.file(id).tier)]
    }
}
