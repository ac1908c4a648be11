//! Data in the wrong class: small objects where there is a minimum size, and cold data on a fast tier.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use tender_cost::{Book, Change, Money, Objects, Price, Side};

use super::{Claims, Entry, Waste};
use crate::{FileId, Item, Sum, Tier, What};

/// The usual minimum size. A move is weighed apart for the objects below it.
const SMALL_BYTES: u64 = 128 << 10;

/// A move that would cost more than it saves.
#[derive(Debug)]
pub struct Declined {
    pub path: Vec<u8>,
    pub files: u64,
    pub bytes: u64,
    /// The title of the colder tier's price.
    pub to: String,
    /// Negative if it costs more there.
    pub saving_per_month: Money,
    pub fees: Money,
    /// `None` is never.
    pub break_even: Option<Timestamp>,
}

impl Claims<'_> {
    pub(super) fn claim_by_class(&mut self) -> Result<()> {
        let book = crate::tiers::book()?;
        let colder = |tier: &Tier| match (&self.rules.cold_price, &tier.price) {
            (_, None) => Ok(None),
            _ if !tier.is_fast => Ok(None),
            (Some(typed), _) => Ok(Some(typed.clone())),
            (None, Some(price)) => next_class(&book, price).map(Some),
        };
        let colder = self.survey.tiers.iter().map(colder).collect::<Result<Vec<_>>>()?;
        // A pool moves its own data.
        for item in self.survey.items.iter().filter(|item| !matches!(item.what, What::Pool)) {
            self.claim_small(item);
            self.claim_cold(item, &colder);
        }
        Ok(())
    }

    /// A link takes no room, and a file with several names is freed by no move of one.
    fn is_movable(&self, id: FileId) -> bool {
        self.is_free(id) && !self.tree.file(id).is_link() && self.tree.inode(id).is_none()
    }

    fn claim_small(&mut self, item: &Item) {
        let (mut sum, mut class) = (Sum::default(), "");
        for &id in &item.files {
            let (tier, bytes) = (self.survey.tier_of(id), self.tree.held(id));
            let per_month = tier.marginal.padding(bytes);
            if bytes < SMALL_BYTES && per_month > Money::ZERO && self.is_movable(id) {
                sum += Sum { per_month, ..self.claim(id) };
                class = tier.price.as_ref().map_or("", |price| &price.title);
            }
        }
        let reason =
            format!("{class} bills each of its {} small objects for more than it holds", sum.files);
        if sum.files > 0 {
            self.add(
                Waste::SmallObjects,
                Entry { path: item.path(self.tree), sum, reason, ..Entry::default() },
            );
        }
    }

    fn claim_cold(&mut self, item: &Item, colder: &[Option<Price>]) {
        let tree = self.tree;
        let files = || item.files.iter().map(|&id| tree.file(id)).filter(|file| !file.is_link());
        let touched = files().map(|file| file.modified.max(file.used)).max().unwrap_or(0);
        let idle = self.age_of(touched);
        if idle < self.rules.cold_after || files().any(|file| file.modified == 0) {
            return;
        }
        let (days, is_estimated) = (idle.as_hours() / 24, files().all(|file| file.used == 0));
        let part_of = |id: FileId| (tree.file(id).tier, tree.held(id) < SMALL_BYTES);
        let mut parts = BTreeMap::<_, Objects>::new();
        for &id in item.files.iter().filter(|&&id| self.is_movable(id)) {
            *parts.entry(part_of(id)).or_default() += Objects { count: 1, bytes: tree.held(id) };
        }
        let all: u64 = parts.values().map(|objects| objects.bytes).sum();
        for (part, objects) in parts {
            let tier = &self.survey.tiers[usize::from(part.0)];
            let Some((price, to)) = tier.price.as_ref().zip(colder[usize::from(part.0)].as_ref())
            else {
                continue;
            };
            let old = Side { price: &price.at_volume(tier.volume), objects };
            let new = vec![Side { price: to, objects }];
            let worth =
                Change { home: None, old, age: idle, new, stay: None }.worth(self.survey.now);
            let (path, per_month, fees) =
                (item.path(tree), worth.saving_per_month.into(), worth.fees.into());
            if worth.break_even.is_some_and(|date| {
                date.duration_since(self.survey.now) <= self.rules.pay_back_within
            }) {
                for &id in &item.files {
                    if self.is_movable(id) && part_of(id) == part {
                        self.claim(id);
                    }
                }
                let since = if is_estimated {
                    "written, and its reads are unknown"
                } else {
                    "written or read"
                };
                let reason = format!("{days} days since it was {since}; move it to {}", to.title);
                let sum = Sum {
                    files: objects.count,
                    bytes: objects.bytes,
                    per_month,
                    unpriced_bytes: 0,
                };
                self.add(
                    Waste::Cold,
                    Entry { path, sum, fees, reason, is_estimated, ..Entry::default() },
                );
            } else if objects.bytes >= SMALL_BYTES && objects.bytes >= all / 10 {
                let Objects { count: files, bytes } = objects;
                let (to, break_even) = (to.title.clone(), worth.break_even);
                self.findings.declined.push(Declined {
                    path,
                    files,
                    bytes,
                    to,
                    saving_per_month: per_month,
                    fees,
                    break_even,
                });
            }
        }
    }
}

/// The provider's first class for data that is seldom read. It still answers at once.
fn next_class(book: &Book, price: &Price) -> Result<Price> {
    let mut classes =
        ["s3-standard-ia", "gcs-nearline", "azure-cool", "r2-infrequent", "coreweave-warm"]
            .iter()
            .filter_map(|name| book.get(name).ok());
    let own = classes.clone().find(|class| class.provider == price.provider);
    own.or(classes.next()).cloned().ok_or_else(|| anyhow!("the price book has no colder class"))
}
