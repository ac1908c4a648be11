//! One version from several writers. Each stores its own files under a shared lease and writes no
//! entry. Whoever has all the parts joins their manifests, and commits the whole in one entry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tender_codec::NonFinite;
use tender_layouts::{Candidate, Form, name_of, parent_of};

use super::builder::{Builder, Built};
use super::put::PutJob;
use super::resume::UploadLog;
use super::{Catalogue, Draft, REBUILDS_MAX, Source, WriteInput, sketch};
use crate::chunk_set::Stretch;
use crate::manifest::path_order;
use crate::{
    ChunkSet, Content, Entry, Error, Lease, Name, PageRef, Pool, Precondition, Progress, Result,
    Shelf, Version,
};

const TABLES_READ_WHOLE_MAX: usize = 8;

/// Files that are durable, and that no entry names yet. They last as long as their lease is open.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    root: PageRef,
    tensors: Option<PageRef>,
    shelves: Vec<Arc<Shelf>>,
    sketch: Vec<u32>,
    nonfinite: Option<NonFinite>,
}

/// Parts whose manifests have been read and joined.
pub struct Parts {
    view: Pool,
    /// The joined entries, in path order.
    entries: Vec<Entry>,
    shelves: Vec<Arc<Shelf>>,
    fingerprints: Vec<u32>,
    catalogue: Catalogue,
    nonfinite: Option<NonFinite>,
    /// Whether two parts have different files at one path. The earlier part's is kept.
    pub has_clashes: bool,
}

impl Lease {
    /// Stores one writer's part of a version. `draft` says what the whole will be, so that the part
    /// can share chunks with its predecessors. `folder` is where in it the part will be, and is
    /// empty for the root.
    pub fn put_part(
        &self,
        source: &dyn Source,
        folder: &str,
        draft: &Draft,
        progress: &Progress,
    ) -> Result<Part> {
        // The part cannot be made again when the whole is committed, so it must not share what has gone.
        self.pool().refresh()?;
        let paths = source.items().map(|item| Ok(placed_path(folder, &item?.path)));
        let paths = paths.collect::<Result<_>>()?;
        let mut put = PartPut { put: PutJob::new(self.pool(), source, draft, progress)?, paths };
        let built = self.build_checked(draft, &mut put)?;
        Ok(Part {
            root: built.root,
            tensors: built.tensors,
            shelves: built.shelves,
            sketch: sketch::of(put.fingerprints()),
            nonfinite: built.nonfinite,
        })
    }

    pub fn commit_parts(&self, parts: &Parts, draft: &Draft) -> Result<Arc<Version>> {
        self.commit_parts_with(parts, draft, None)
    }

    /// Commits joined parts. `derived` is committed in the same entry, under another name, as a
    /// version that is derived from this one.
    pub fn commit_parts_with(
        &self,
        mut parts: &Parts,
        draft: &Draft,
        derived: Option<&(Parts, Draft)>,
    ) -> Result<Arc<Version>> {
        let build = |(parts, draft): &(Parts, Draft)| {
            let built = self.build_checked(draft, &mut { parts })?;
            Ok::<_, Error>((self.version_of(draft, &built, Vec::new()), built))
        };
        let derived = self.unless_swept(derived.map(build).transpose())?;
        self.unless_swept(self.store(draft, &mut parts, false, derived.as_ref()))
    }

    /// Uploads a version's data and checks what it shares, but writes no entry.
    fn build_checked(&self, draft: &Draft, filling: &mut dyn WriteInput) -> Result<Built> {
        let (mut log, mut rebuilds) = (UploadLog::default(), 0..REBUILDS_MAX);
        loop {
            let built = self.build(draft, filling, &BTreeSet::new(), draft.deltas, &mut log)?;
            match self.check_shared(&built) {
                Err(Error::Conflict(Precondition::NeedsHeld)) if rebuilds.next().is_some() => {}
                checked => return checked.map(|()| built),
            }
        }
    }

    /// Joins the parts' manifests. Each part goes in the folder that is given with it, whose path
    /// is empty for the root.
    pub fn join_parts(&self, parts: &[(&str, &Part)]) -> Result<Parts> {
        self.pool().refresh()?;
        let shelves = || parts.iter().flat_map(|(_, part)| &part.shelves);
        let view = self.pool().foreseeing(shelves());
        let read = |(folder, part): &(&str, &Part)| {
            view.entries_under(part.root)
                .map(|entry| Ok(placed(folder, entry?)))
                .collect::<Result<Vec<_>>>()
        };
        let listed = self.unless_swept(view.transfers().map(parts, read))?;
        let mut entries: Vec<_> = listed.into_iter().flatten().flatten().collect();
        entries.sort_by(|a, b| path_order(&a.path, &b.path));
        let mut has_clashes = false;
        entries.dedup_by(|later, kept| {
            let digest = |entry: &Entry| entry.file().map(|file| file.digest);
            has_clashes |= later.path == kept.path && digest(later) != digest(kept);
            // What lies below a folder needs it to be one.
            if later.path == kept.path && later.content == Content::Folder {
                (kept.content, kept.modified) =
                    (Content::Folder, kept.modified.max(later.modified));
            }
            later.path == kept.path
        });

        let fingerprints: BTreeSet<_> =
            parts.iter().flat_map(|(_, part)| &part.sketch).copied().collect();
        let mut catalogue = Catalogue::default();
        view.downloads().run(
            parts.iter().map(Ok),
            |(folder, part)| Ok((folder, view.catalogue(part.tensors)?)),
            |(folder, more)| {
                catalogue.absorb(folder, more);
                Ok(())
            },
        )?;
        let shelves = shelves().filter(|shelf| !shelf.pages).cloned().collect();
        Ok(Parts {
            view,
            entries,
            shelves,
            fingerprints: fingerprints.into_iter().collect(),
            catalogue,
            nonfinite: parts.iter().filter_map(|(_, part)| part.nonfinite).reduce(NonFinite::plus),
            has_clashes,
        })
    }
}

/// The entry, moved into `folder`. A part's root also stands for the folders above that.
fn placed(folder: &str, entry: Entry) -> Vec<Entry> {
    match (folder, &entry.path[..]) {
        ("", _) => vec![entry],
        (_, []) => {
            let ends = [0]
                .into_iter()
                .chain(folder.match_indices('/').map(|(end, _)| end))
                .chain([folder.len()]);
            ends.map(|end| Entry { path: folder[..end].into(), ..entry.clone() }).collect()
        }
        (_, path) => vec![Entry { path: placed_path(folder, path), ..entry }],
    }
}

fn placed_path(folder: &str, path: &[u8]) -> Vec<u8> {
    if folder.is_empty() { path.into() } else { [folder.as_bytes(), b"/", path].concat() }
}

struct PartPut<'a> {
    put: PutJob<'a>,
    paths: BTreeSet<Vec<u8>>,
}

impl WriteInput for PartPut<'_> {
    fn fingerprints(&self) -> &[u32] {
        self.put.fingerprints()
    }

    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        self.put.fill(builder)
    }

    fn paths_of_part(&self) -> Option<&BTreeSet<Vec<u8>>> {
        Some(&self.paths)
    }
}

/// The chunks of a related version that a part of `name` may share: those of its own files'
/// counterparts. Each node of a job leaves a table, so if each read them all, a save would take
/// requests by the square of the job's size.
pub(super) fn offered_by(
    pool: &Pool,
    version: &Version,
    name: &Name,
    paths: &BTreeSet<Vec<u8>>,
) -> Result<ChunkSet> {
    let all = || pool.needed_by([version]);
    // A list of needs that is too long to be in the journal is not worth a request.
    if version.needs.pointer().is_none() && all()?.shelves().count() <= TABLES_READ_WHOLE_MAX {
        return all();
    }
    // A file's name may have its step in it, beside its rank.
    let series_of = |path: &[u8]| {
        let path = String::from_utf8_lossy(path);
        let name = Candidate { path: name_of(&path).into(), form: Form::File }.series();
        (parent_of(&path).to_owned(), name)
    };
    let mut files = pool.entries(version).collect::<Result<Vec<_>>>()?;
    files.retain(|entry| entry.file().is_some());
    let stored = BTreeSet::from_iter(files.iter().map(|entry| &entry.path));
    let renamed = paths.iter().filter(|path| !stored.contains(path));
    let renamed = BTreeSet::from_iter(renamed.map(|path| series_of(path)));
    let is_counterpart =
        |entry: &&Entry| paths.contains(&entry.path) || renamed.contains(&series_of(&entry.path));
    let extents =
        files.iter().filter(is_counterpart).filter_map(Entry::file).flat_map(|file| &file.extents);
    let mut offered = ChunkSet::default();
    for extent in extents {
        offered.insert(extent.chunks);
        for address in extent.chunks.addresses() {
            offered.extend(pool.slot(address)?.kin.bases().iter().copied().map(Stretch::of));
        }
    }
    // A model that the run began from has its tensors in other files.
    if offered.is_empty() && version.name != *name { all() } else { Ok(offered) }
}

impl Parts {
    /// Leaves only the files that `version` has with other content, at their paths less the first
    /// folder. Returns whether there are any.
    pub fn keep_those_unlike(&mut self, version: &Version) -> Result<bool> {
        let mut stored = BTreeMap::new();
        for entry in self.view.entries(version) {
            let entry = entry?;
            stored.extend(entry.file().map(|file| file.digest).map(|digest| (entry.path, digest)));
        }
        let differs = |entry: &Entry| {
            let inside = entry.path.splitn(2, |byte| *byte == b'/').nth(1)?;
            Some(*stored.get(inside)? != entry.file()?.digest)
        };
        self.entries
            .retain(|entry| entry.content == Content::Folder || differs(entry) == Some(true));
        (self.catalogue, self.nonfinite) = (Catalogue::default(), None);
        Ok(self.entries.iter().any(|entry| entry.file().is_some()))
    }

    /// Adds the chosen files of an earlier version, where no part has their paths.
    pub fn carry(&mut self, earlier: &Version, is_chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        let place = |entries: &[Entry], path: &[u8]| {
            entries.binary_search_by(|own| path_order(&own.path, path))
        };
        let mut carried = Vec::new();
        for entry in self.view.entries(earlier) {
            let entry = entry?;
            let Some(file) = entry.file().filter(|_| is_chosen(&entry)) else { continue };
            let folder = entry
                .path
                .iter()
                .rposition(|byte| *byte == b'/')
                .map_or(&[][..], |end| &entry.path[..end]);
            let has_folder = place(&self.entries, folder)
                .is_ok_and(|at| self.entries[at].content == Content::Folder);
            if has_folder
                && place(&self.entries, &entry.path).is_err()
                && self.view.can_share(file)?
            {
                carried.push(entry);
            }
        }
        self.entries.extend(carried);
        self.entries.sort_by(|a, b| path_order(&a.path, &b.path));
        Ok(())
    }

    /// Reads the whole of a small file.
    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        let found =
            self.entries.iter().find(|entry| entry.path == path.as_bytes()).and_then(Entry::file);
        let file = found.ok_or_else(|| Error::Missing(format!("no part has {path}")))?;
        let mut bytes = Vec::new();
        self.view.fetch(
            self.view.chunks_of(file)?.collect::<Result<_>>()?,
            &mut |_, fetched| {
                bytes.extend_from_slice(fetched.map_err(Error::Damaged)?.chunk);
                Ok(())
            },
        )?;
        Ok(bytes)
    }

    /// Whether a version's files have the same content as these, in order, whatever their names.
    pub fn are_copied_in(&self, version: &Version) -> Result<bool> {
        let stored = self.view.entries(version).collect::<Result<Vec<_>>>()?;
        let digests = |entries: &[Entry]| {
            Vec::from_iter(entries.iter().filter_map(|entry| Some(entry.file()?.digest)))
        };
        Ok(digests(&stored) == digests(&self.entries))
    }
}

impl WriteInput for &Parts {
    fn fingerprints(&self) -> &[u32] {
        &self.fingerprints
    }

    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        builder.adopt(&self.shelves);
        builder.nonfinite = self.nonfinite;
        builder.catalogue(&self.catalogue)?;
        self.entries.iter().try_for_each(|entry| builder.entry(entry))
    }
}
