//! Replacing a version by a part of it, under a new number.
//!
//! A chunk that is kept whole stays where it is and is not read. Only the edges of what is cut
//! out are fetched, and stored again with the new bytes beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tender_codec::{Element, Splice};

use super::builder::{Builder, Built};
use super::chunk::Chunk;
use super::resume::UploadLog;
use crate::transfer::batches;
use crate::want::Want;
use crate::{
    Checkpoint, ChunkSet, Entry, Error, FileContent, Held, Lease, Op, Pool, Precondition, Result,
    Role, State, Version,
};

/// What a version is to lose.
#[derive(Debug, Clone, Default)]
pub struct Reduction {
    /// Files, and folders with all that is in them.
    pub dropped: BTreeSet<Vec<u8>>,
    pub rewritten: BTreeMap<Vec<u8>, Vec<Splice>>,
    /// Whether what is lost is the version's optimizer state.
    pub is_strip: bool,
}

/// What a reduction would give, worked out without writing.
#[derive(Debug, Clone)]
pub struct Rehearsal {
    /// The chunks that the result would need. Its new ones are on shelves that do not exist.
    pub needs: ChunkSet,
    pub added_bytes: u64,
}

impl Reduction {
    fn drops(&self, path: &[u8]) -> bool {
        let folders = (0..path.len()).filter(|&end| path[end] == b'/');
        folders.chain([path.len()]).any(|end| self.dropped.contains(&path[..end]))
    }

    /// Where a range of an old file will start, if it is kept whole.
    fn new_offset(&self, path: &[u8], range: Range<u64>) -> Option<u64> {
        let Some(splices) = self.rewritten.get(path) else {
            return (!self.drops(path)).then_some(range.start);
        };
        let mut end = 0;
        splices.iter().find_map(|splice| {
            end += splice.size();
            match splice {
                Splice::Kept(kept) if kept.start <= range.start && range.end <= kept.end => {
                    Some(end - (kept.end - range.start))
                }
                _ => None,
            }
        })
    }
}

impl Pool {
    /// Works out what a reduction would give, and writes nothing.
    pub fn rehearse(&self, version: &Version, reduction: &Reduction) -> Result<Rehearsal> {
        let mut lease = self.lease_opened_by(self.state().head + 1);
        (lease.is_rehearsal, lease.writer) = (true, u32::MAX);
        let built = lease.build_reduced(version, reduction)?;
        Ok(Rehearsal {
            added_bytes: built.added_bytes() + built.needs.stored_bytes(),
            needs: built.needed,
        })
    }
}

impl Built {
    fn added_bytes(&self) -> u64 {
        self.shelves.iter().map(|shelf| shelf.stored_bytes()).sum()
    }
}

impl Lease {
    /// Commits what is left of a version and prunes it by `rule`, in one entry. `still_selected` is
    /// given the very state that the entry will follow. Also returns the bytes that were written.
    pub fn reduce(
        &self,
        version: &Version,
        reduction: &Reduction,
        rule: &str,
        still_selected: impl Fn(&State) -> bool,
    ) -> Result<(Arc<Version>, u64)> {
        let (pool, built) =
            (self.pool(), self.unless_swept(self.build_reduced(version, reduction))?);
        let strip = |checkpoint: Checkpoint| {
            if reduction.is_strip {
                Checkpoint {
                    resumable: false,
                    stripped: true,
                    companions: Vec::new(),
                    signposts: Vec::new(),
                    ..checkpoint
                }
            } else {
                checkpoint
            }
        };
        let mut reduced = Version {
            lease: self.id(),
            files: built.files,
            bytes: built.bytes,
            added_bytes: built.added_bytes(),
            root: built.root,
            needs: built.needs.clone(),
            shelves: built.needed_shelves.clone(),
            tensors: built.tensors,
            checkpoint: version.checkpoint.clone().map(strip),
            origin: Some(version.place()),
            ..version.clone()
        };
        self.unless_swept(pool.transact(|state| {
            let Some(Held { version: now, trashed_in: None, .. }) =
                state.find(&version.name, version.number)
            else {
                return Err(Error::Conflict(Precondition::StillSelected));
            };
            // What the version was made from may have been renamed since the plan.
            reduced.adapts.clone_from(&now.adapts);
            reduced.derived_from.clone_from(&now.derived_from);
            reduced.put_by.clone_from(&now.put_by);
            pool.require(Precondition::StillSelected, still_selected(state))?;
            reduced.number = state.next_number(&version.name);
            let shelves = built.unnamed().iter().cloned().map(Op::AddShelf);
            Ok(shelves
                .chain([Op::Commit(Arc::new(reduced.clone())), Op::prune(version, rule)])
                .collect())
        }))?;
        let written = reduced.added_bytes + reduced.list_bytes();
        Ok((Arc::new(reduced), written))
    }

    fn build_reduced(&self, version: &Version, reduction: &Reduction) -> Result<Built> {
        let (pool, mut log) = (self.pool(), UploadLog::default());
        let mut builder = Builder::new(self, Arc::default(), &mut log);
        builder.catalogue(
            &pool
                .catalogue(version.tensors)?
                .relocated(|path, range| reduction.new_offset(path, range)),
        )?;
        for entry in pool.entries(version) {
            let entry = entry?;
            match entry.file().zip(reduction.rewritten.get(&entry.path)) {
                _ if reduction.drops(&entry.path) => {}
                Some((file, splices)) => {
                    pool.splice(file, splices, &mut builder)?;
                    let content = builder.take_file();
                    builder.entry(&Entry { content, ..entry })?;
                }
                None => builder.entry(&entry)?,
            }
        }
        builder.finish()
    }
}

/// A piece of a rewritten file.
enum Segment {
    Whole(Want<()>),
    Part(Want<()>, Range<usize>),
    Bytes(Vec<u8>),
}

impl Pool {
    /// Rewrites a file from its splices. What is left of a file that held weights and optimizer
    /// state is weights.
    fn splice(
        &self,
        file: &FileContent,
        splices: &[Splice],
        builder: &mut Builder<'_>,
    ) -> Result<()> {
        let (limits, mut loose) = (self.options().limits, Vec::new());
        let store = |bytes: &[u8], builder: &mut Builder<'_>| {
            let frame = Some(self.plain_frame(bytes, Element::Bytes)?);
            builder.chunk(Chunk { frame, ..Chunk::of(bytes, Role::Weights) })
        };
        let weight = |segment: &Segment| {
            if let Segment::Part(want, _) = segment { want.slot.size as usize } else { 0 }
        };
        // Each part may be a request, so the jobs are small.
        let jobs = batches(
            self.segments(file, splices)?.into_iter().map(Ok),
            limits.read_bytes / 128,
            weight,
        );
        self.downloads().run(
            jobs,
            |segments| self.fetch_parts(segments),
            |segments| {
                for segment in segments {
                    if let Segment::Bytes(bytes) = &segment {
                        loose.extend(bytes);
                    }
                    let is_last = matches!(segment, Segment::Whole(_));
                    let due = if is_last {
                        loose.len()
                    } else {
                        loose.len() - loose.len() % limits.cut.chunk_bytes
                    };
                    loose[..due]
                        .chunks(limits.cut.chunk_bytes)
                        .try_for_each(|bytes| store(bytes, builder))?;
                    loose.drain(..due);
                    if let Segment::Whole(Want { address, slot, .. }) = segment {
                        builder.stored_chunk(address, &slot, Role::Weights);
                    }
                }
                Ok(())
            },
        )?;
        if loose.is_empty() { Ok(()) } else { store(&loose, builder) }
    }

    fn segments(&self, file: &FileContent, splices: &[Splice]) -> Result<Vec<Segment>> {
        let (chunks, mut segments) =
            (self.chunks_of(file)?.collect::<Result<Vec<_>>>()?, Vec::new());
        for splice in splices {
            let kept = match splice {
                Splice::Kept(kept) if kept.end <= file.size => kept,
                Splice::Kept(_) => {
                    return Err(Error::Refused("a file's index points past its end".into()));
                }
                Splice::New(bytes) => {
                    segments.push(Segment::Bytes(bytes.clone()));
                    continue;
                }
            };
            let first =
                chunks.partition_point(|want| want.tag.0 + u64::from(want.slot.size) <= kept.start);
            for Want { address, slot, tag: (start, _) } in
                chunks[first..].iter().take_while(|want| want.tag.0 < kept.end)
            {
                let within = kept.start.saturating_sub(*start) as usize
                    ..(kept.end - start).min(slot.size.into()) as usize;
                let want = Want::new(*address, slot.clone());
                segments.push(if within.len() == slot.size as usize {
                    Segment::Whole(want)
                } else {
                    Segment::Part(want, within)
                });
            }
        }
        Ok(segments)
    }

    /// Turns each part into its bytes.
    fn fetch_parts(&self, mut segments: Vec<Segment>) -> Result<Vec<Segment>> {
        let parts = segments.iter().enumerate().filter_map(|(at, segment)| match segment {
            Segment::Part(Want { address, slot, .. }, within) => {
                Some(Want { address: *address, slot: slot.clone(), tag: (at, within.clone()) })
            }
            _ => None,
        });
        self.fetch(parts.collect(), &mut |Want { tag: (at, within), .. }, fetched| {
            segments[at] = Segment::Bytes(fetched.map_err(Error::Damaged)?.chunk[within].into());
            Ok(())
        })?;
        Ok(segments)
    }
}
