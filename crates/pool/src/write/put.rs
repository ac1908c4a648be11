//! `put`: reading, cutting, hashing and coding a source on all cores, while packs upload.

use std::sync::Arc;

use parking_lot::Mutex;
use tender_codec::{Cut, Hash, NonFinite};
use tender_storage::{Bytes, Pace, Way};

use super::builder::Builder;
use super::deltas::{BaseChooser, Coded, ReadAllowance};
use super::sketch::{self, Prescan};
use super::source::ListingDigest;
use super::stamps::{Stamps, Unchanged};
use super::tasks::{OpenFile, Planner, Task};
use super::{Draft, Source, SourceEntry, SourceEntryKind, WriteInput};
use crate::transfer::batches_of;
use crate::{
    Content, Entry, Error, FileContent, Kind, Lease, Pool, Progress, Result, Role, Version,
};

impl Pool {
    /// Stores a source as the next version of a name.
    pub fn put(
        &self,
        source: &dyn Source,
        draft: &Draft,
        progress: &Progress,
    ) -> Result<Arc<Version>> {
        let mut put = PutJob::new(self, source, draft, progress)?;
        self.store_alone("put", draft, &mut put).inspect(|version| put.remember(version))
    }

    /// Whether every chunk of a stored file is still there for a new version to use.
    pub fn can_share(&self, file: &FileContent) -> Result<bool> {
        for address in file.extents.iter().flat_map(|extent| extent.chunks.addresses()) {
            if self.usable(address)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Lease {
    /// Like [`Pool::put`], under this lease, which stays open.
    pub fn put(
        &self,
        source: &dyn Source,
        draft: &Draft,
        progress: &Progress,
    ) -> Result<Arc<Version>> {
        let mut put = PutJob::new(self.pool(), source, draft, progress)?;
        self.store(draft, &mut put, false, None).inspect(|version| put.remember(version))
    }
}

pub(super) struct PutJob<'a> {
    pool: &'a Pool,
    source: &'a dyn Source,
    draft: &'a Draft,
    progress: &'a Progress,
    prescan: Prescan,
    stamps: Stamps,
}

/// What the builder is told, in order.
enum BuildStep {
    Chunk(Coded),
    /// Ends the file that the chunks before it made. A file that is still open is checked for change.
    File(SourceEntry, Option<Arc<OpenFile>>),
    /// An entry whose content is already known.
    Known(SourceEntry, Content),
}

impl<'a> PutJob<'a> {
    pub(super) fn new(
        pool: &'a Pool,
        source: &'a dyn Source,
        draft: &'a Draft,
        progress: &'a Progress,
    ) -> Result<Self> {
        let has_earlier = draft.base.is_some()
            || draft.outlook.as_ref().is_some_and(|outlook| outlook.anchor.is_some())
            || super::previous(&pool.state(), &draft.name).is_some();
        Ok(Self {
            pool,
            source,
            draft,
            progress,
            prescan: sketch::prescan(pool, source, has_earlier)?,
            stamps: Stamps::new(pool, &draft.name),
        })
    }
}

impl WriteInput for PutJob<'_> {
    fn fingerprints(&self) -> &[u32] {
        &self.prescan.fingerprints
    }

    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        self.progress.start(self.prescan.bytes);
        builder.abandon_uploads_when(self.progress.cancellation());
        builder.catalogue(&self.prescan.catalogue)?;
        let unchanged = || Unchanged::new(self.pool, self.draft, &self.stamps);
        let mut chooser = BaseChooser::new(
            self.pool,
            builder.index(),
            self.source,
            &self.prescan,
            self.draft,
            self.progress,
        );
        chooser.store_roundings(builder, unchanged)?;
        let has_weights = matches!(self.draft.kind, Kind::Checkpoint | Kind::Model)
            || self.draft.output_of.is_some();
        let (pool, source, limits) = (self.pool, self.source, self.pool.options().limits);
        let unchanged = unchanged();
        let planner = Planner { pool, source, bytes: self.prescan.bytes, has_weights };
        let (buffers, nonfinite) = Default::default();
        let coder = Coder { planner, prescan: &self.prescan, chooser, buffers, nonfinite };
        // A job's requests go one after another, so it gets few.
        let request_weight = if source.pace().is_some() { limits.cut.chunk_bytes } else { 0 };
        let weight = |task: &Task| match task {
            Task::Small(item) => (item.size() as usize).max(request_weight),
            Task::Cut(_, cut, _) => cut.length,
            Task::End(..) | Task::Known(..) => 0,
        };
        let (mut listing, mut allowance) = (ListingDigest::default(), ReadAllowance::default());
        let mut has_unread = false;
        let mut take = |step| {
            let (item, content) = match step {
                BuildStep::Chunk(coded) => {
                    let chunk = allowance.settle(coded);
                    return builder
                        .advance(self.progress, chunk.size.into())
                        .and_then(|()| builder.chunk(chunk));
                }
                BuildStep::File(item, opened) => {
                    opened.map_or(Ok(()), |opened| opened.check_unchanged())?;
                    (item, builder.take_file())
                }
                BuildStep::Known(item, content) => {
                    has_unread |= has_weights && item.size() > 0 && item.role() != Role::Optimizer;
                    self.progress.advance(item.size()).map(|()| (item, content))?
                }
            };
            listing.count(&item);
            let stamp = stamp_of(&item);
            let entry =
                Entry { path: item.path, mode: item.mode, modified: item.modified, content };
            self.stamps.record(stamp, &entry);
            builder.entry(&entry)
        };
        // Small files that are not in memory cost a seek or a round trip each, which only more threads hide.
        let small = limits.cut.chunk_bytes as u64 / if source.pace().is_some() { 1 } else { 4 };
        let is_small = self.prescan.bytes / self.prescan.items.max(1) < small;
        let nearby = Pace::nearby(Way::Down);
        let readers = || if is_small { source.pace().unwrap_or(nearby).requests } else { 0 };
        std::thread::scope(|scope| {
            let job_bytes = |_| coder.chooser.job_chunks() * limits.cut.chunk_bytes;
            let jobs = batches_of(planner.tasks(scope, unchanged), job_bytes, weight);
            pool.pipeline(|| coder.chooser.threads().max(readers())).with_queue().run_weighed(
                jobs,
                // Bytes that were read ahead are held beside their frames.
                |tasks| {
                    tasks.iter().map(weight).sum::<usize>()
                        * if source.pace().is_some() { 2 } else { 1 }
                },
                |tasks| coder.work(tasks),
                |steps| steps.into_iter().try_for_each(&mut take),
            )
        })?;
        builder.catalogue(&self.prescan.late_catalogue(limits.cut))?;
        // Files go unread only if the previous version had no NaNs or infinities.
        let has_unread = has_unread && self.draft.output_of.is_none();
        let previous =
            has_unread.then(|| super::previous(&self.pool.state(), &self.draft.name)).flatten();
        builder.nonfinite =
            coder.nonfinite.lock().or(previous.and_then(|previous| previous.nonfinite));
        self.check_one_moment(listing)
    }
}

impl PutJob<'_> {
    /// Leaves in the cache what makes the next `put` cheaper.
    fn remember(self, version: &Version) {
        self.source.home().inspect(|home| self.pool.note_copy(version, home));
        self.stamps.save();
    }

    /// Checks that the files of a checkpoint or a model are of one save. That each file was whole
    /// when it was read is not enough.
    fn check_one_moment(&self, stored: ListingDigest) -> Result<()> {
        let root = self.source.describe(b"");
        if !matches!(self.draft.kind, Kind::Checkpoint | Kind::Model) {
            if stored != self.prescan.listing && self.draft.capture.is_none() {
                self.pool.warn(&format!("{root} changed while it was being stored; each file is as it was when its turn came"));
            }
            return Ok(());
        }
        let mut now = ListingDigest::default();
        self.source.items().try_for_each(|item| item.map(|item| now.count(&item)))?;
        if [stored, now] == [self.prescan.listing; 2] { Ok(()) } else { Err(Error::Changed(root)) }
    }
}

fn stamp_of(item: &SourceEntry) -> Option<Hash> {
    match item.kind {
        SourceEntryKind::File { stamp, .. } => stamp,
        _ => None,
    }
}

/// What the threads that code share.
struct Coder<'a> {
    planner: Planner<'a>,
    prescan: &'a Prescan,
    chooser: BaseChooser<'a>,
    buffers: Mutex<Vec<Vec<u8>>>,
    /// See [`Version::nonfinite`].
    nonfinite: Mutex<Option<NonFinite>>,
}

impl Coder<'_> {
    fn work(&self, tasks: Vec<Task>) -> Result<Vec<BuildStep>> {
        let mut buffer = self.buffers.lock().pop().unwrap_or_default();
        let mut steps = Vec::with_capacity(tasks.len());
        for task in tasks {
            match task {
                Task::End(item, opened) => steps.push(BuildStep::File(item, Some(opened))),
                Task::Known(item, content) => steps.push(BuildStep::Known(item, content)),
                Task::Cut(opened, cut, pieces) => {
                    let bytes = match &pieces[..] {
                        [] => read(&opened, cut.offset, cut.length, &mut buffer)?,
                        [whole] => whole,
                        pieces => join(pieces, &mut buffer),
                    };
                    steps.push(self.code(&opened, cut, bytes)?);
                }
                Task::Small(mut item) => {
                    let mut opened = self.planner.open(&mut item)?;
                    let file = read(&opened, 0, item.size() as usize, &mut buffer)?;
                    opened.check_unchanged()?;
                    let (mut cutter, floats) =
                        opened.explain(self.planner.cutter(&file, opened.role))?;
                    opened.floats = floats;
                    while let Some(cut) = opened.explain(cutter.next(&file))? {
                        steps.push(self.code(
                            &opened,
                            cut,
                            &file[cut.offset as usize..][..cut.length],
                        )?);
                    }
                    steps.push(BuildStep::File(item, None));
                }
            }
        }
        self.buffers.lock().push(buffer);
        Ok(steps)
    }

    fn code(&self, opened: &OpenFile, cut: Cut, bytes: &[u8]) -> Result<BuildStep> {
        if !opened.floats.is_empty() {
            let count = opened.floats.count_nonfinite(cut.offset, bytes);
            let sum = &mut *self.nonfinite.lock();
            *sum = Some(sum.unwrap_or_default().plus(count));
        }
        if let Some((_, samples)) = self.prescan.unsampled.get(&opened.path) {
            samples.absorb(cut.offset, bytes);
        }
        self.chooser.code(&opened.path, cut, bytes, opened.role).map(BuildStep::Chunk)
    }
}

fn join<'a>(pieces: &[Bytes], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    pieces.iter().for_each(|piece| buffer.extend_from_slice(piece));
    buffer
}

fn read<'a>(
    opened: &OpenFile,
    offset: u64,
    length: usize,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8]> {
    buffer.resize(buffer.len().max(length), 0);
    opened.explain(opened.file.read_at(offset, &mut buffer[..length])).map(|()| &buffer[..length])
}
