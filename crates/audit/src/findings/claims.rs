//! The files that findings have claimed, and what each claim frees.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use jiff::SignedDuration;
use tender_cost::{Money, Objects};

use super::{Finding, FindingEntry, Findings, Rules, Waste};
use crate::tree::Inode;
use crate::{FileId, Sum, Survey, Tree};

pub(super) struct Claims<'a> {
    pub(super) survey: &'a Survey,
    pub(super) tree: &'a Tree,
    pub(super) rules: &'a Rules,
    pub(super) findings: Findings,
    /// For each [`crate::PricedClass::account`], the bytes that can still go before a minimum or an
    /// allowance is reached.
    pub(super) above_floor: Vec<u64>,
    entries: BTreeMap<Waste, Vec<FindingEntry>>,
    /// Whether each file is claimed.
    claimed: Vec<bool>,
    /// How many of each file's names are claimed.
    links: HashMap<Inode, u32>,
    /// The source of the last file claimed, and so of the next entry.
    pub(super) source: usize,
}

impl<'a> Claims<'a> {
    pub(super) fn new(survey: &'a Survey, rules: &'a Rules) -> Self {
        let (tree, (findings, entries, links)) = (&survey.tree, Default::default());
        let above_floor = |tier: &crate::PricedClass| {
            tier.volume.saturating_sub(tier.price.as_ref().map_or(0, |price| price.floor_bytes()))
        };
        Self {
            above_floor: survey.tiers.iter().map(above_floor).collect(),
            survey,
            tree,
            rules,
            findings,
            entries,
            claimed: vec![false; tree.files.len()],
            links,
            source: 0,
        }
    }

    pub(super) fn is_free(&self, id: FileId) -> bool {
        !self.claimed[id as usize]
    }

    /// Claims a file, and returns what that frees: nothing if it is claimed already, or has an
    /// unclaimed hard link.
    pub(super) fn claim(&mut self, id: FileId) -> Sum {
        self.source = self.survey.tier_of(id).source;
        if std::mem::replace(&mut self.claimed[id as usize], true) {
            return Sum::default();
        }
        let is_last = self.tree.inode(id).is_none_or(|inode| {
            let count = self.links.entry(inode).or_default();
            *count += 1;
            *count == inode.links
        });
        if !is_last || self.tree.file(id).is_link() {
            return Sum { files: 1, ..Sum::default() };
        }
        let (tier, bytes) = (self.survey.tier_of(id), self.tree.allocated(id));
        let above_floor = &mut self.above_floor[tier.account];
        let paid = bytes.min(*above_floor);
        *above_floor -= paid;
        tier.sum(
            1,
            bytes,
            if paid == bytes {
                tier.marginal.of(bytes)
            } else {
                tier.marginal.without_padding(paid)
            },
        )
    }

    /// Whether moving a file would free room. A symbolic link takes none, and moving one of several
    /// hard links frees none.
    pub(super) fn is_movable(&self, id: FileId) -> bool {
        self.is_free(id) && !self.tree.file(id).is_link() && self.tree.inode(id).is_none()
    }

    /// Notes files that are not to be deleted yet, and leaves them unclaimed.
    pub(super) fn doubt(&mut self, path: Vec<u8>, files: &[FileId], reason: String) {
        let sum = self.survey.sum_of(files);
        if sum.bytes > 0 {
            self.findings.unsure.push(FindingEntry {
                path,
                sum,
                reason,
                ..FindingEntry::default()
            });
        }
    }

    pub(super) fn delete(
        &mut self,
        path: Vec<u8>,
        files: &[FileId],
        mut reason: String,
    ) -> FindingEntry {
        // A backup or another audit reads files too, so a recent read is no ground to keep them.
        let is_fresh = |file: &crate::TreeFile| {
            file.used > file.modified.saturating_add(3600) && self.age_of(file.used).as_hours() < 24
        };
        if files.iter().any(|&id| is_fresh(self.tree.file(id))) {
            reason += "; something has read it in the last day";
        }
        let to_delete = Vec::from_iter(files.iter().copied().filter(|&id| self.is_free(id)));
        let sum = to_delete.iter().map(|&id| self.claim(id)).sum();
        FindingEntry {
            path,
            sum,
            fees: self.early_fees(&to_delete),
            reason,
            to_delete,
            ..FindingEntry::default()
        }
    }

    /// The fees for deleting these files before their class's minimum duration ends.
    fn early_fees(&self, files: &[FileId]) -> Money {
        let mut young = BTreeMap::<(u8, i64), Objects>::new();
        for &id in files {
            let (file, days) =
                (self.tree.file(id), self.age_of(self.tree.file(id).modified).as_hours() / 24);
            if let Some(price) = &self.survey.tier_of(id).price
                && days * 24 < price.minimum_duration.as_hours()
            {
                *young.entry((file.tier, days)).or_default() +=
                    Objects { count: 1, bytes: file.size.max(price.minimum_size) };
            }
        }
        let fee = |((tier, days), objects): ((u8, i64), Objects)| {
            let price = self.survey.tiers[usize::from(tier)].price.as_ref()?;
            Some(Money::from(price.of_removal(
                objects,
                SignedDuration::from_hours(24 * days),
                self.survey.now,
            )))
        };
        young.into_iter().filter_map(fee).sum()
    }

    pub(super) fn age_of(&self, seconds: u32) -> SignedDuration {
        SignedDuration::from_secs((self.survey.now.as_second() - i64::from(seconds)).max(0))
    }

    pub(super) fn add(&mut self, waste: Waste, entry: FindingEntry) {
        if entry.sum.files > 0 || entry.sum.bytes > 0 {
            *self.findings.by_source.entry(self.source).or_default() += entry.sum.per_month;
            self.entries.entry(waste).or_default().push(entry);
        }
    }

    pub(super) fn finish(self) -> Findings {
        let Self { mut findings, entries, .. } = self;
        for (waste, mut entries) in entries {
            entries.sort_by_key(|entry| Reverse((entry.sum.per_month, entry.sum.bytes)));
            let sum: Sum = entries.iter().map(|entry| entry.sum).sum();
            let fees = entries.iter().map(|entry| entry.fees).sum();
            if sum.bytes > 0 || sum.per_month > Money::ZERO {
                findings.found.push(Finding { waste, sum, fees, entries });
            }
        }
        findings.found.sort_by_key(|finding| Reverse((finding.sum.per_month, finding.sum.bytes)));
        findings.unsure.sort_by_key(|entry| Reverse(entry.sum.bytes));
        findings.declined.sort_by_key(|declined| Reverse(declined.bytes));
        findings
    }
}
