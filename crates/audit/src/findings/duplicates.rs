//! Copies of models and datasets: whole folders first, and then single files.
//!
//! Of each set of copies the one on the cheapest tier stays, or else the oldest, and no later
//! finding of a copy may claim it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use rayon::prelude::*;

use super::{Claims, FindingEntry, Waste};
use crate::reach::Allowance;
use crate::{FileId, FileKind, FolderId, SourceKind};

const BYTES_MIN: u64 = 64 << 10;
const DATA_FILE_BYTES_MIN: u64 = 1 << 20;
/// With more files of one size than this, they are shards, and only those of one name are compared.
const ALIKE_MAX: usize = 64;
/// Sets of copies that are sampled at once.
const WAVE: usize = 64;
/// Folders whose files cannot be read are suspected if they agree in this many different sizes.
const SIZES_MIN: usize = 3;

#[derive(Clone, Copy)]
enum Copy {
    Folder(FolderId),
    File(FileId),
}

struct Suspect {
    copy: Copy,
    files: Vec<FileId>,
    listed: Option<u64>,
    sampled: Option<u64>,
}

struct DuplicateSearch<'a, 'b> {
    claims: &'a mut Claims<'b>,
    allowance: Allowance,
    /// Whether each file is a copy that stays.
    is_kept: Vec<bool>,
    /// How many files each item has, by its first file.
    item_sizes: HashMap<FileId, usize>,
}

impl Claims<'_> {
    pub(super) fn claim_duplicates(&mut self) {
        let (allowance, is_kept) =
            (self.survey.allowance.share(0.4), vec![false; self.tree.files.len()]);
        let items = self.survey.items.iter();
        let item_sizes =
            items.filter_map(|item| Some((*item.files.first()?, item.files.len()))).collect();
        let mut search = DuplicateSearch { claims: self, allowance, is_kept, item_sizes };
        search.settle(search.alike_folders().into_iter());
        let (tree, files) = (search.claims.tree, search.files_by_size());
        let sets = files
            .chunk_by(|&a, &b| tree.file(a).size == tree.file(b).size)
            .filter(|set| set.len() > 1);
        let sets = sets.flat_map(|set| {
            set.chunk_by(move |&a, &b| set.len() <= ALIKE_MAX || tree.name(a) == tree.name(b))
        });
        search.settle(
            sets.filter(|set| set.len() > 1)
                .map(|set| set.iter().copied().map(Copy::File).collect()),
        );
        if search.allowance.ran_out() {
            self.findings.notes.push(
                "the cap on reading was reached, so some copies may be missed; raise --read".into(),
            );
        }
    }
}

impl DuplicateSearch<'_, '_> {
    fn kind(&self, id: FileId) -> FileKind {
        self.claims.survey.kinds[id as usize]
    }

    fn is_comparable(&self, id: FileId) -> bool {
        matches!(self.kind(id), FileKind::Dataset | FileKind::Derived | FileKind::Model)
            && !self.claims.tree.file(id).is_link()
    }

    /// Sets of folders with the same file names and sizes, largest first. Caches in them do not
    /// count.
    fn alike_folders(&self) -> Vec<Vec<Copy>> {
        let tree = self.claims.tree;
        let own = |folder| {
            let (mut hasher, mut bytes) = (DefaultHasher::new(), 0);
            for id in tree.own(folder).filter(|&id| self.kind(id) != FileKind::Cache) {
                if !self.is_comparable(id) {
                    return None;
                }
                (tree.name(id), tree.file(id).size).hash(&mut hasher);
                bytes += tree.allocated(id);
            }
            (!tree.folder(folder).is_unread).then(|| (bytes, hasher.finish()))
        };
        let mut shapes: Vec<Option<(u64, u64)>> =
            tree.all_folders().into_par_iter().map(own).collect();
        for folder in tree.all_folders().rev() {
            let add = |(bytes, hash): (u64, u64), child: FolderId| {
                let (mut hasher, (more, shape)) = (DefaultHasher::new(), shapes[child as usize]?);
                (hash, tree.folder_name(child), shape).hash(&mut hasher);
                Some((bytes + more, if more == 0 { hash } else { hasher.finish() }))
            };
            shapes[folder as usize] =
                shapes[folder as usize].and_then(|own| tree.children(folder).try_fold(own, add));
        }
        let mut folders = Vec::from_iter(
            shapes.into_iter().zip(0..).filter_map(|(shape, folder)| Some((shape?, folder))),
        );
        folders.retain(|((bytes, _), _)| *bytes >= BYTES_MIN);
        folders.sort_unstable();
        let mut sets =
            Vec::from_iter(folders.chunk_by(|a, b| a.0 == b.0).filter(|set| set.len() > 1));
        sets.sort_by_key(|set| (Reverse(set[0].0.0), set[0].1));
        sets.into_iter()
            .map(|set| set.iter().map(|(_, folder)| Copy::Folder(*folder)).collect())
            .collect()
    }

    /// The unclaimed files worth comparing, largest first and then by name.
    fn files_by_size(&self) -> Vec<FileId> {
        let tree = self.claims.tree;
        let is_large = |id: FileId| {
            tree.allocated(id)
                >= if self.kind(id) == FileKind::Model { BYTES_MIN } else { DATA_FILE_BYTES_MIN }
        };
        let all = 0..tree.files.len() as FileId;
        let mut files = Vec::from_iter(
            all.filter(|&id| self.is_comparable(id) && is_large(id) && self.claims.is_free(id)),
        );
        files.par_sort_unstable_by(|&a, &b| {
            tree.file(b)
                .size
                .cmp(&tree.file(a).size)
                .then_with(|| (tree.name(a), a).cmp(&(tree.name(b), b)))
        });
        files
    }

    fn settle(&mut self, mut sets: impl Iterator<Item = Vec<Copy>>) {
        loop {
            let wave = Vec::from_iter(sets.by_ref().take(WAVE));
            if wave.is_empty() {
                return;
            }
            let wave: Vec<_> =
                wave.into_iter().map(|set| self.members(set)).filter(|set| set.len() > 1).collect();
            let (survey, allowance) = (self.claims.survey, &self.allowance);
            let sample = |mut set: Vec<Suspect>| {
                let is_settled = set
                    .iter()
                    .all(|member| member.listed.is_some() && member.listed == set[0].listed);
                if !is_settled
                    && set
                        .iter()
                        .filter(|member| survey.out_of_reach(member.files[0]).is_none())
                        .count()
                        > 1
                {
                    set.par_iter_mut().for_each(|member| {
                        member.sampled = survey.sampled_print(&member.files, allowance).ok()
                    });
                }
                set
            };
            let is_readable =
                wave.iter().flatten().any(|member| survey.out_of_reach(member.files[0]).is_none());
            let wave = if is_readable { wave.into_par_iter().map(sample).collect() } else { wave };
            wave.into_iter().for_each(|set| self.settle_set(set));
        }
    }

    fn members(&self, set: Vec<Copy>) -> Vec<Suspect> {
        let tree = self.claims.tree;
        let member = |copy| {
            let files = match copy {
                Copy::Folder(folder) => tree
                    .below(folder)
                    .filter(|&id| self.kind(id) != FileKind::Cache && tree.file(id).size > 0)
                    .collect(),
                Copy::File(id) => vec![id],
            };
            let listed = self.claims.survey.listed_print(&files);
            files.iter().all(|&id| self.claims.is_free(id)).then_some(Suspect {
                copy,
                files,
                listed,
                sampled: None,
            })
        };
        set.into_iter().filter_map(member).collect()
    }

    fn settle_set(&mut self, mut set: Vec<Suspect>) {
        let (survey, tree) = (self.claims.survey, self.claims.tree);
        set.retain(|member| member.files.iter().all(|&id| self.claims.is_free(id)));
        let must_stay = |search: &Self, member: &Suspect| {
            member.files.iter().any(|&id| search.is_kept[id as usize])
                || tree.links_to(&member.files).next().is_some()
        };
        set.sort_by_cached_key(|member| {
            let price = survey.tier_of(member.files[0]).marginal.of(1 << 30);
            (
                !must_stay(self, member),
                survey.tier_of(member.files[0]).class.is_some_and(|class| class.is_archive),
                price,
                tree.newest(&member.files),
                member.files[0],
            )
        });
        let (mut by_listed, mut by_sampled, mut hashes) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        let is_telling = set.first().is_some_and(|first| self.has_telling_sizes(first));
        for (at, member) in set.iter().enumerate() {
            let listed = member
                .listed
                .map(|print| *by_listed.entry(print).or_insert(at))
                .filter(|&first| first < at);
            let sampled = member
                .sampled
                .map(|print| *by_sampled.entry(print).or_insert(at))
                .filter(|&first| first < at);
            let is_untold = |first: &Suspect| {
                first.listed.zip(member.listed).is_none()
                    && first.sampled.zip(member.sampled).is_none()
            };
            let (kept, mut evidence, mut is_sure) = match (listed, sampled) {
                (Some(kept), _) => (kept, "their listed hashes are equal", true),
                (_, Some(kept)) => (kept, "sizes and samples are equal", false),
                _ if at > 0 && is_telling && is_untold(&set[0]) => {
                    (0, "names and sizes are equal", false)
                }
                _ => continue,
            };
            let is_same_file = |(&a, &b): (&FileId, &FileId)| {
                tree.inode(a).is_some() && tree.inode(a) == tree.inode(b)
            };
            if must_stay(self, member)
                || !set[kept].files.iter().all(|&id| self.claims.is_free(id))
                || member.files.iter().zip(&set[kept].files).all(is_same_file)
                || survey.is_seen_twice(member.files[0], set[kept].files[0])
            {
                continue;
            }
            if self.claims.rules.confirm && !is_sure {
                let mut hash = |at: usize| {
                    *hashes.entry(at).or_insert_with(|| survey.full_print(&set[at].files).ok())
                };
                match hash(kept).zip(hash(at)) {
                    Some((a, b)) if a != b => continue,
                    Some(_) => (evidence, is_sure) = ("their hashes are equal", true),
                    None => {}
                }
            }
            set[kept].files.iter().for_each(|&id| self.is_kept[id as usize] = true);
            self.claim(member, &set[kept], evidence, is_sure);
        }
    }

    /// Whether equal sizes alone suggest a copy. They do not for fine-tunes of one model, or for
    /// shards of tokens.
    fn has_telling_sizes(&self, member: &Suspect) -> bool {
        let sizes = member.files.iter().map(|&id| self.claims.tree.file(id).size);
        member.files.len() >= SIZES_MIN
            && member.files.iter().all(|&id| self.kind(id) == FileKind::Dataset)
            && BTreeSet::from_iter(sizes.take(1000)).len() >= SIZES_MIN
    }

    fn claim(&mut self, member: &Suspect, kept: &Suspect, evidence: &str, is_sure: bool) {
        let tree = self.claims.tree;
        let path = |member: &Suspect| match member.copy {
            Copy::Folder(folder) => tree.shown_folder(folder),
            Copy::File(id) => tree.full_path(id),
        };
        let reason = format!("{}: {evidence}", if is_sure { "confirmed" } else { "suspected" });
        let mut entry = self.claims.delete(path(member), &member.files, reason);
        // Deleting a part would break the model or dataset that it is in.
        let is_whole =
            |first| self.item_sizes.get(first).is_some_and(|size| *size <= member.files.len());
        // A listing may describe the same place as another source.
        let sources = [member, kept].map(|one| tree.source_of(tree.file(one.files[0]).folder));
        let is_apart = sources[0] == sources[1]
            || sources
                .iter()
                .all(|&at| self.claims.survey.sources[at].format != SourceKind::Listing);
        if !is_sure || !is_apart || !member.files.iter().any(is_whole) {
            entry.to_delete.clear();
        }
        self.claims.add(
            Waste::Duplicates,
            FindingEntry { is_estimated: !is_sure, copy_of: Some(path(kept)), ..entry },
        );
    }
}
