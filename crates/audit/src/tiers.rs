//! The price of each source's storage classes.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow};
use tender_cost::{Book, Money, Monthly, Price};
use tender_storage::{Class, Location, Provider};

use crate::tree::FileId;
use crate::{AuditedSource, Options, SourceKind, Sum, Survey, Tree};

/// The providers to try where a listing does not name its own. No two of them price a class name
/// that the first has.
const PROVIDERS: [Provider; 3] = [Provider::S3, Provider::Azure, Provider::Google];

/// One storage class of one source.
pub struct PricedClass {
    pub source: usize,
    /// The class's name as listed. Empty if none was.
    pub name: String,
    /// The class's price. `None` if it is unknown.
    pub price: Option<Price>,
    /// Whether the price is only a stand-in for the store's own.
    pub is_assumed: bool,
    pub(crate) class: Option<Class>,
    /// Whether this is the store's usual class, or one that is faster still.
    pub(crate) is_fast: bool,
    /// The bytes that have the same price, and so count towards its volume steps.
    pub(crate) volume: u64,
    /// The first tier that has the same price.
    pub(crate) account: usize,
    /// The mean monthly price, which is what a file costs. What deleting it saves differs by the
    /// volume steps.
    pub(crate) mean: Monthly,
    pub(crate) marginal: Monthly,
}

impl PricedClass {
    pub(crate) fn sum(&self, files: u64, bytes: u64, per_month: Money) -> Sum {
        let unpriced_bytes = if self.price.is_none() { bytes } else { 0 };
        Sum { files, bytes, per_month, unpriced_bytes }
    }
}

/// Prices each source's classes, and returns remarks on the prices that are unknown or assumed.
pub(crate) fn of(
    tree: &Tree,
    sources: &[AuditedSource],
    Options { book, class_prices: typed, .. }: &Options,
) -> Result<(Vec<PricedClass>, Vec<String>)> {
    let (mut remarks, mut tiers) = (BTreeSet::new(), Vec::new());
    let listed = |name: &str| book.get(name).cloned().map_err(|cause| anyhow!(cause));
    for (at, name) in &tree.tiers {
        let source = &sources[*at];
        let providers = source.provider.as_ref().map_or(&PROVIDERS[..], std::slice::from_ref);
        let class = providers.iter().find_map(|provider| {
            if name.is_empty() {
                source.provider.and(provider.classes().first().copied())
            } else {
                provider.listed_class(name)
            }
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
        // A price that is given for a source shows who sells it, whose classes then have their prices.
        let named_seller = source.price.as_ref().and_then(|price| price.provider.as_deref());
        let seller = named_seller.or(source.location.as_ref().and_then(Location::seller));
        let sellers = seller.and_then(|seller| book.of_class(seller, name));
        let of_protocol = class.and_then(|class| class.price_name).map(listed).transpose()?;
        let of_protocol = of_protocol
            .filter(|price| seller.is_none_or(|own| price.provider.as_deref() == Some(own)));
        let has_no_class = name.is_empty() && source.format == SourceKind::Listing;
        let given = own.or(source.price.as_ref().filter(|_| is_usual));
        let (price, is_assumed) = match (given.or(sellers), of_protocol) {
            (Some(price), _) => (Some(price.clone()), false),
            (None, Some(price)) => {
                let is_unsure = !source.is_providers || source.provider.is_none() || has_no_class;
                (Some(price), is_unsure && seller.is_none() || has_no_class)
            }
            (None, None) if is_usual => (Some(listed(Book::DEFAULT)?.without_fees()), true),
            (None, None) => (None, false),
        };
        let label = source.label();
        remarks.extend(match &price {
            None => Some(format!("{label}: the storage class {name:?} has no known price, so its cost is left out; give one with --class-price")),
            Some(price) if is_assumed && has_no_class && source.provider.is_some() => Some(format!("{label} shows no storage classes, so all of it is priced as {}; for an exact figure, audit the bucket or its inventory", price.title)),
            Some(price) if is_assumed => Some(format!("{label} is priced as {}; give its own price with --price", price.title)),
            Some(price) if given.is_none() && is_usual => Some(format!("{label} is priced as {}; for another region or a discount, give --price", price.title)),
            Some(_) => None,
        });
        let is_fast = is_usual || class.is_some_and(|class| class.name == "EXPRESS_ONEZONE");
        let (mean, marginal) = Default::default();
        tiers.push(PricedClass {
            source: *at,
            name: name.clone(),
            price,
            is_assumed,
            class,
            is_fast,
            volume: 0,
            account: 0,
            mean,
            marginal,
        });
    }
    for id in 0..tree.files.len() as FileId {
        tiers[usize::from(tree.file(id).tier)].volume += tree.held(id);
    }
    let mut volumes = HashMap::<Option<String>, u64>::new();
    let title = |tier: &PricedClass| tier.price.as_ref().map(|price| price.title.clone());
    tiers.iter().for_each(|tier| *volumes.entry(title(tier)).or_default() += tier.volume);
    let titles = Vec::from_iter(tiers.iter().map(title));
    for (tier, own) in tiers.iter_mut().zip(&titles) {
        tier.volume = volumes[own];
        tier.account = titles.iter().position(|other| other == own).unwrap_or_default();
        if let Some(price) = &tier.price {
            if tier.volume < price.floor_bytes() {
                remarks.insert(format!(
                    "{} costs the same up to {}, so deleting saves nothing there",
                    price.title,
                    tender_policy::show_bytes(price.floor_bytes())
                ));
            }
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

    /// The file systems that may be billed by provisioned size, each with whether that is known for
    /// sure.
    pub fn provisioned(&self) -> impl Iterator<Item = (&AuditedSource, bool)> {
        self.sources.iter().enumerate().filter_map(|(at, source)| {
            let has_classes =
                self.tiers.iter().any(|tier| tier.source == at && !tier.name.is_empty());
            let is_known = source.price.as_ref().is_some_and(|price| price.is_provisioned);
            let is_by_use = source.price.as_ref().is_some_and(|price| price.provider.is_some());
            (is_known || source.provider.is_none() && !is_by_use && !has_classes)
                .then_some((source, is_known))
        })
    }

    pub(crate) fn tier_of(&self, id: FileId) -> &PricedClass {
        &self.tiers[usize::from(self.tree.file(id).tier)]
    }
}
