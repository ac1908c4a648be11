//! Bytes and dollars a month, by kind, tier, run, owner and age.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use tender_cost::Money;

use crate::{FileId, FileKind, FolderId, Survey};

/// The age groups, by time since a file was written: a label, and the upper limit in days.
pub const AGES: [(&str, i64); 5] = [
    ("under 7 days", 7),
    ("7 to 30 days", 30),
    ("30 to 90 days", 90),
    ("90 days to a year", 365),
    ("over a year", i64::MAX),
];

#[derive(Debug, Clone, Copy, Default)]
pub struct Sum {
    pub files: u64,
    pub bytes: u64,
    /// The monthly cost of the bytes that have a price.
    pub per_month: Money,
    pub unpriced_bytes: u64,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub all: Sum,
    /// The total without older versions, deleted objects and unfinished uploads.
    pub live: Sum,
    pub kinds: BTreeMap<FileKind, Sum>,
    /// The total of each tier, in the order of [`Survey::tiers`].
    pub tiers: Vec<Sum>,
    pub runs: BTreeMap<FolderId, Sum>,
    /// The total of each owner. An unknown owner has an empty name.
    pub owners: Vec<(String, Sum)>,
    /// The total of each of [`AGES`], and then of the files with no time.
    pub ages: [Sum; AGES.len() + 1],
}

impl Sum {
    /// The monthly cost. `None` if none of the bytes has a price.
    pub fn known_per_month(&self) -> Option<Money> {
        (self.unpriced_bytes == 0 || self.unpriced_bytes < self.bytes).then_some(self.per_month)
    }

    /// Moves some of this sum's bytes, with their cost, to the result.
    pub(crate) fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        let per_month = self.per_month.times(bytes as f64 / self.bytes.max(1) as f64);
        let part =
            Self { files: 0, bytes, per_month, unpriced_bytes: self.unpriced_bytes.min(bytes) };
        self.bytes -= bytes;
        self.unpriced_bytes -= part.unpriced_bytes;
        self.per_month = self.per_month - per_month;
        part
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.files += other.files;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.per_month += other.per_month;
        self.unpriced_bytes = self.unpriced_bytes.saturating_add(other.unpriced_bytes);
    }
}

impl std::iter::Sum for Sum {
    fn sum<I: Iterator<Item = Self>>(sums: I) -> Self {
        sums.fold(Self::default(), |mut total, sum| {
            total += sum;
            total
        })
    }
}

impl Survey {
    fn cost_of(&self, id: FileId) -> Sum {
        let (file, tier, bytes) = (self.tree.file(id), self.tier_of(id), self.tree.held(id));
        let per_month =
            if file.is_link() || file.is_repeat() { Money::ZERO } else { tier.mean.of(bytes) };
        tier.sum(1, bytes, per_month)
    }

    pub fn sum_of(&self, files: &[FileId]) -> Sum {
        files.iter().map(|&id| self.cost_of(id)).sum()
    }

    /// Adds up the survey. `unlisted` is what a tier is inferred to hold in soft delete.
    pub fn totals(&self, unlisted: &[(usize, Sum)]) -> Totals {
        let owners = self.tree.owners.iter().map(|name| (name.clone(), Sum::default())).collect();
        let mut totals =
            Totals { tiers: vec![Sum::default(); self.tiers.len()], owners, ..Totals::default() };
        let mut kinds = [Sum::default(); FileKind::ALL.len()];
        for (file, id) in self.tree.files.iter().zip(0..) {
            let sum = self.cost_of(id);
            let days = (self.now.as_second() - i64::from(file.modified)) / 86_400;
            let age =
                AGES.iter().position(|(_, under)| days < *under).filter(|_| file.modified != 0);
            kinds[self.kinds[id as usize] as usize] += sum;
            totals.tiers[usize::from(file.tier)] += sum;
            totals.owners[usize::from(file.owner)].1 += sum;
            totals.ages[age.unwrap_or(AGES.len())] += sum;
        }
        for item in &self.items {
            let sum = self.sum_of(&item.files);
            totals.live += sum;
            if let Some(run) = item.run {
                *totals.runs.entry(run).or_default() += sum;
            }
            for &(id, bytes) in
                item.checkpoint().iter().flat_map(|checkpoint| &checkpoint.optimizer_inside)
            {
                let bytes = self.cost_of(id).split_off(bytes);
                let from = &mut kinds[self.kinds[id as usize] as usize];
                (from.bytes, from.unpriced_bytes) =
                    (from.bytes - bytes.bytes, from.unpriced_bytes - bytes.unpriced_bytes);
                from.per_month = from.per_month - bytes.per_month;
                kinds[FileKind::Optimizer as usize] += bytes;
            }
        }
        for &(tier, sum) in unlisted {
            kinds[FileKind::SoftDeleted as usize] += sum;
            totals.tiers[tier] += sum;
            totals.ages[AGES.len()] += sum;
            match totals.owners.iter_mut().find(|(name, _)| name.is_empty()) {
                Some((_, unknown)) => *unknown += sum,
                None => totals.owners.push((String::new(), sum)),
            }
        }
        totals.all = kinds.into_iter().sum();
        totals.kinds = FileKind::ALL
            .into_iter()
            .zip(kinds)
            .filter(|(_, sum)| sum.files + sum.bytes > 0)
            .collect();
        totals
    }
}

impl Survey {
    /// The totals of the folders `depth` levels below the deepest folder that holds a whole source,
    /// and of the files above them. Each comes with whether it covers only the files directly in
    /// the folder.
    pub fn folders(&self, depth: usize) -> Vec<(FolderId, bool, Sum)> {
        let tree = &self.tree;
        let is_passage =
            |at: FolderId| tree.own_range(at).is_empty() && tree.children(at).take(2).count() == 1;
        let descend =
            |root| std::iter::successors(Some(root), |&at| is_passage(at).then_some(at + 1)).last();
        let roots = tree.all_folders().filter(|&at| tree.folder(at).parent.is_none());
        let mut level = Vec::from_iter(roots.filter_map(descend));
        let (mut rows, sum) = (Vec::new(), |ids: std::ops::Range<FileId>| {
            ids.map(|id| self.cost_of(id)).sum::<Sum>()
        });
        for _ in 0..depth.min(64) {
            rows.extend(
                level
                    .iter()
                    .map(|&at| (at, tree.children(at).next().is_some(), sum(tree.own_range(at)))),
            );
            level = level.iter().flat_map(|&at| tree.children(at)).collect();
        }
        rows.extend(level.into_iter().map(|at| (at, false, sum(tree.range_below(at)))));
        rows.retain(|(.., sum)| sum.files > 0);
        rows
    }

    /// Totals by source, and by what `key` makes of a folder's path in its source and of a file's
    /// owner.
    pub fn sums_by<K: Ord>(&self, key: impl Fn(&str, &str) -> K) -> BTreeMap<(usize, K), Sum> {
        let (tree, mut sums) = (&self.tree, BTreeMap::<_, Sum>::new());
        for folder in tree.all_folders() {
            let mut owners = BTreeMap::<u8, Sum>::new();
            tree.own_range(folder)
                .for_each(|id| *owners.entry(tree.file(id).owner).or_default() += self.cost_of(id));
            let path = String::from_utf8_lossy(tree.folder_path(folder));
            let path = path
                .split_once("://")
                .and_then(|(_, rest)| Some(rest.split_once('/')?.1))
                .unwrap_or(&path);
            for (owner, sum) in owners {
                let key = key(path.trim_matches('/'), &tree.owners[usize::from(owner)]);
                *sums.entry((tree.source_of(folder), key)).or_default() += sum;
            }
        }
        sums
    }
}
