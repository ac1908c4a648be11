//! Files on a fast tier that nobody has written or read for a long time.
//!
//! Each file is judged by its own times. A folder is named only if all that is below it is cold.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use tender_cost::{Book, Change, Money, Objects, Price, Side};

use super::small::SMALL_BYTES;
use super::{Claims, FindingEntry, Waste};
use crate::{FileGroup, FileId, FolderId, PricedClass, Sum, What};

/// How many of an item's cold files, in folders that are in use, are named one by one.
const LOOSE_NAMED_MAX: usize = 100;

/// A move that would cost more than it saves.
#[derive(Debug)]
pub struct Declined {
    pub path: Vec<u8>,
    pub files: u64,
    pub bytes: u64,
    /// The title of the colder tier's price.
    pub to: String,
    /// The monthly saving. Negative if the colder tier costs more.
    pub saving_per_month: Money,
    pub fees: Money,
    /// When the saving repays the fees. `None` means never.
    pub break_even: Option<Timestamp>,
}

/// Cold files that are named together.
struct Group {
    path: Vec<u8>,
    files: Vec<FileId>,
    /// Whether `path` names only the largest of the files.
    is_remainder: bool,
}

impl Claims<'_> {
    pub(super) fn claim_cold(&mut self) -> Result<()> {
        let (survey, tree) = (self.survey, self.tree);
        let colder = |tier: &PricedClass| match (&self.rules.cold_price, &tier.price) {
            (_, None) => Ok(None),
            _ if !tier.is_fast => Ok(None),
            (Some(typed), _) => Ok(Some(typed.clone())),
            (None, Some(price)) => next_class(&survey.book, price),
        };
        let colder = survey.tiers.iter().map(colder).collect::<Result<Vec<_>>>()?;
        let mut is_in_use = vec![false; tree.folders.len()];
        for folder in tree.all_folders().rev() {
            let own = tree.folder(folder);
            let is_warm = |id| !tree.file(id).is_link() && !self.is_cold(id);
            if is_in_use[folder as usize] || own.is_unread || tree.own(folder).any(is_warm) {
                own.parent.into_iter().chain([folder]).for_each(|at| is_in_use[at as usize] = true);
            }
        }
        // A pool moves its own data.
        for item in survey.items.iter().filter(|item| !matches!(item.what, What::Pool)) {
            for group in self.cold_groups(item, &is_in_use) {
                self.weigh_move(&group, &colder);
            }
        }
        Ok(())
    }

    fn is_cold(&self, id: FileId) -> bool {
        let file = self.tree.file(id);
        file.modified != 0 && self.age_of(file.modified.max(file.used)) >= self.rules.cold_after
    }

    fn cold_groups(&self, item: &FileGroup, is_in_use: &[bool]) -> Vec<Group> {
        let tree = self.tree;
        let is_due = |id: &FileId| self.is_cold(*id) && self.is_movable(*id);
        if item.name.is_some() && item.files.iter().all(|&id| self.is_cold(id)) {
            return vec![Group {
                path: item.path(tree),
                files: item.files.iter().copied().filter(is_due).collect(),
                is_remainder: false,
            }];
        }
        let (mut folders, mut loose) = (BTreeMap::<FolderId, Vec<FileId>>::new(), Vec::new());
        let above = |folder| std::iter::successors(Some(folder), |&at| tree.folder(at).parent);
        for files in item.files.chunk_by(|a, b| tree.file(*a).folder == tree.file(*b).folder) {
            let mut cold = files.iter().copied().filter(is_due).peekable();
            let within = above(tree.file(files[0]).folder).take_while(|&at| at >= item.folder);
            match cold.peek().and_then(|_| within.take_while(|&at| !is_in_use[at as usize]).last())
            {
                Some(top) => folders.entry(top).or_default().extend(cold),
                None => loose.extend(cold),
            }
        }
        let alone = |id| Group { path: tree.full_path(id), files: vec![id], is_remainder: false };
        let named = |(top, files): (FolderId, Vec<FileId>)| {
            let (first, last) = (files[0], files[files.len() - 1]);
            let folder = match item.what {
                What::Other if first == last => return alone(first),
                // What is left over has no folder of its own, so the deepest that holds it all is named.
                What::Other => {
                    above(tree.file(first).folder).find(|&at| tree.range_below(at).contains(&last))
                }
                _ => None,
            };
            Group { path: tree.shown_folder(folder.unwrap_or(top)), files, is_remainder: false }
        };
        let mut groups = Vec::from_iter(folders.into_iter().map(named));
        if loose.len() > LOOSE_NAMED_MAX {
            loose.select_nth_unstable_by_key(LOOSE_NAMED_MAX, |&id| Reverse(tree.held(id)));
        }
        let rest = loose.split_off(LOOSE_NAMED_MAX.min(loose.len()));
        groups.extend(loose.into_iter().map(alone));
        if let Some(&largest) = rest.first() {
            groups.push(Group { path: tree.full_path(largest), files: rest, is_remainder: true });
        }
        groups
    }

    /// Decides whether moving a group pays. Each tier's small files are weighed apart from its
    /// large ones.
    fn weigh_move(
        &mut self,
        Group { path, files, is_remainder }: &Group,
        colder: &[Option<Price>],
    ) {
        let (survey, tree) = (self.survey, self.tree);
        let touched =
            files.iter().map(|&id| tree.file(id)).map(|file| file.modified.max(file.used));
        let idle = self.age_of(touched.max().unwrap_or(0));
        let is_estimated = files.iter().all(|&id| tree.file(id).used == 0);
        let part_of = |id: FileId| (tree.file(id).tier, tree.held(id) < SMALL_BYTES);
        let mut parts = BTreeMap::<_, Objects>::new();
        for &id in files {
            *parts.entry(part_of(id)).or_default() += Objects { count: 1, bytes: tree.held(id) };
        }
        let all: u64 = parts.values().map(|objects| objects.bytes).sum();
        for (part @ (at, _), objects @ Objects { count, bytes }) in parts {
            let tier = &survey.tiers[usize::from(at)];
            let Some((price, to)) = tier.price.as_ref().zip(colder[usize::from(at)].as_ref())
            else {
                continue;
            };
            let old = Side { price: &price.at_volume(tier.volume), objects };
            let new = vec![Side { price: to, objects }];
            let worth = Change { home: None, old, age: idle, new, stay: None }.worth(survey.now);
            let below_floor = bytes.saturating_sub(self.above_floor[tier.account]);
            let per_month =
                Money::from(worth.saving_per_month) - tier.marginal.without_padding(below_floor);
            let break_even = worth.break_even.filter(|_| per_month > Money::ZERO);
            let (path, fees) = (path.clone(), worth.fees.into());
            if break_even
                .is_some_and(|date| date.duration_since(survey.now) <= self.rules.pay_back_within)
            {
                for &id in files.iter().filter(|&&id| part_of(id) == part) {
                    self.claim(id);
                    match self.findings.to_move.last_mut() {
                        Some(last) if last.end == id => last.end += 1,
                        _ => self.findings.to_move.push(id..id + 1),
                    }
                }
                let more = if *is_remainder && count > 1 {
                    format!("with {} smaller files, ", count - 1)
                } else {
                    String::new()
                };
                let since = if is_estimated {
                    "written, and its reads are unknown"
                } else {
                    "written or read"
                };
                let reason = format!(
                    "{more}{} days since it was {since}; move it to {}",
                    idle.as_hours() / 24,
                    to.title
                );
                let sum = Sum { files: count, bytes, per_month, unpriced_bytes: 0 };
                self.add(
                    Waste::Cold,
                    FindingEntry {
                        path,
                        sum,
                        fees,
                        reason,
                        is_estimated,
                        ..FindingEntry::default()
                    },
                );
            } else if bytes >= SMALL_BYTES && bytes >= all / 10 {
                let (to, saving_per_month) = (to.title.clone(), per_month);
                self.findings.declined.push(Declined {
                    path,
                    files: count,
                    bytes,
                    to,
                    saving_per_month,
                    fees,
                    break_even,
                });
            }
        }
    }
}

/// The provider's first class for data that is seldom read, which still answers at once. Data that
/// is at no provider would go to S3's.
fn next_class(book: &Book, price: &Price) -> Result<Option<Price>> {
    const NEXT: [&str; 6] = [
        "s3-standard-ia",
        "gcs-nearline",
        "azure-cool",
        "r2-infrequent",
        "coreweave-warm",
        "cos-standard-ia",
    ];
    let classes = NEXT.iter().map(|name| book.get(name).map_err(|cause| anyhow!(cause)));
    let mut classes = classes.collect::<Result<Vec<_>>>()?.into_iter();
    Ok(classes.find(|class| price.provider.is_none() || class.provider == price.provider).cloned())
}
