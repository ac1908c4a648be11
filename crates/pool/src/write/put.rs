//! `put`: reading, cutting, hashing and coding a source on all cores, while packs upload.

use std::sync::Arc;

use parking_lot::Mutex;
use tender_codec::{Cut, Cutter, Floats, Hash, NonFinite, Outline};

use super::builder::Builder;
use super::deltas::{Allowance, Coded, Kindred};
use super::sketch::{self, Glance};
use super::source::Census;
use super::stamps::{Stamps, Unchanged};
use super::{Draft, Filling, Item, ItemKind, Source, SourceFile};
use crate::pipeline::{Pipeline, batches};
use crate::{
    Content, Entry, Error, FileContent, Kind, Lease, PathContext, Pool, Progress, Result, Role,
    Version,
};

impl Pool {
    /// Stores a source as the next version of a name.
    pub fn put(
        &self,
        source: &dyn Source,
        draft: &Draft,
        progress: &Progress,
    ) -> Result<Arc<Version>> {
        let mut put = Put::new(self, source, draft, progress)?;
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
        let mut put = Put::new(self.pool(), source, draft, progress)?;
        self.store(draft, &mut put, false, None).inspect(|version| put.remember(version))
    }
}

pub(super) struct Put<'a> {
    pool: &'a Pool,
    source: &'a dyn Source,
    draft: &'a Draft,
    progress: &'a Progress,
    glance: Glance,
    stamps: Stamps,
}

/// Work for a thread.
enum Task {
    /// A file of about one chunk or less, to be opened there.
    Small(Item),
    Cut(Arc<Opened>, Cut),
    Pass(Step),
}

/// What the builder is told, in order.
enum Step {
    Chunk(Coded),
    /// Ends the file that the chunks before it made. A file that is still open is checked for change.
    File(Item, Option<Arc<Opened>>),
    /// An entry whose content is already known.
    Known(Item, Content),
}

struct Opened {
    file: Box<dyn SourceFile>,
    path: Vec<u8>,
    name: String,
    role: Role,
    /// The tensors that may be weights, once its header is read.
    floats: Floats,
}

impl Opened {
    fn check_unchanged(&self) -> Result<()> {
        if self.file.is_unchanged() { Ok(()) } else { Err(Error::Changed(self.name.clone())) }
    }

    /// A file that has shrunk fails to read, and the change is the cause to report.
    fn explain<T>(&self, read: std::io::Result<T>) -> Result<T> {
        let read = read.map_err(std::io::Error::downcast::<tender_storage::Error>);
        read.or_else(|error| match error {
            Ok(remote) => Err(remote.into()),
            Err(local) => self.check_unchanged().and(Err(local).at(&self.name)),
        })
    }
}

impl<'a> Put<'a> {
    pub(super) fn new(
        pool: &'a Pool,
        source: &'a dyn Source,
        draft: &'a Draft,
        progress: &'a Progress,
    ) -> Result<Self> {
        Ok(Self {
            pool,
            source,
            draft,
            progress,
            glance: sketch::glance(pool, source)?,
            stamps: Stamps::new(pool, &draft.name),
        })
    }
}

impl Filling for Put<'_> {
    fn fingerprints(&self) -> &[u32] {
        &self.glance.fingerprints
    }

    fn fill(&mut self, builder: &mut Builder<'_>) -> Result<()> {
        self.progress.start(self.glance.bytes);
        builder.abandon_uploads_when(self.progress.cancellation());
        builder.catalogue(&self.glance.catalogue)?;
        let unchanged = || Unchanged::new(self.pool, self.draft, &self.stamps);
        let mut kindred = Kindred::new(
            self.pool,
            builder.index(),
            self.source,
            &self.glance,
            self.draft,
            self.progress,
        );
        kindred.store_roundings(builder, unchanged)?;
        let has_weights = matches!(self.draft.kind, Kind::Checkpoint | Kind::Model)
            || self.draft.output_of.is_some();
        let (buffers, nonfinite) = Default::default();
        let coder = Coder {
            pool: self.pool,
            source: self.source,
            kindred,
            buffers,
            has_weights,
            nonfinite,
        };
        let unchanged = unchanged();
        let mut planner =
            Planner { coder: &coder, items: self.source.items(), unchanged, cutting: None };
        // A job's requests go one after another, so it gets few.
        let request_weight = if self.source.is_remote() { 256 << 10 } else { 0 };
        let weight = |task: &Task| match task {
            Task::Small(item) => (item.size() as usize).max(request_weight),
            Task::Cut(_, cut) => cut.length,
            Task::Pass(_) => 0,
        };
        let tasks = std::iter::from_fn(|| planner.next().transpose());
        let jobs = batches(tasks, 2 * self.pool.options().limits.cut.chunk_bytes, weight);
        let (mut census, mut allowance) = (Census::default(), Allowance::default());
        let mut has_unread = false;
        let mut take = |step| {
            let (item, content) = match step {
                Step::Chunk(coded) => {
                    let chunk = allowance.settle(coded);
                    return self
                        .progress
                        .advance(chunk.size.into())
                        .and_then(|()| builder.chunk(chunk));
                }
                Step::File(item, opened) => {
                    opened.map_or(Ok(()), |opened| opened.check_unchanged())?;
                    (item, builder.take_file())
                }
                Step::Known(item, content) => {
                    has_unread |= has_weights && item.size() > 0 && item.role() != Role::Optimizer;
                    self.progress.advance(item.size()).map(|()| (item, content))?
                }
            };
            census.count(&item);
            let stamp = stamp_of(&item);
            let entry =
                Entry { path: item.path, mode: item.mode, modified: item.modified, content };
            self.stamps.record(stamp, &entry);
            builder.entry(&entry)
        };
        // Small files that are not in memory cost a seek or a round trip each, which only more threads hide.
        let limits = self.pool.options().limits;
        let small = limits.cut.chunk_bytes as u64 / if self.source.is_remote() { 1 } else { 4 };
        let is_small = self.glance.bytes / self.glance.items.max(1) < small;
        let threads = if is_small && limits.compute_threads > 0 {
            limits.transfer_threads.max(limits.compute_threads)
        } else {
            coder.kindred.threads()
        };
        Pipeline { threads, window: threads + 4 }.run(
            jobs,
            |tasks| coder.work(tasks),
            |steps| steps.into_iter().try_for_each(&mut take),
        )?;
        // Files go unread only if the previous version had none.
        let has_unread = has_unread && self.draft.output_of.is_none();
        let previous =
            has_unread.then(|| super::previous(&self.pool.state(), &self.draft.name)).flatten();
        builder.nonfinite =
            coder.nonfinite.lock().or(previous.and_then(|previous| previous.nonfinite));
        self.check_one_moment(census)
    }
}

impl Put<'_> {
    /// Leaves in the cache what makes the next `put` cheaper.
    fn remember(self, version: &Version) {
        self.source.home().inspect(|home| self.pool.note_copy(version, home));
        self.stamps.save();
    }

    /// Each file was whole when it was read. The files of a checkpoint or a model must also be of one save.
    fn check_one_moment(&self, stored: Census) -> Result<()> {
        let root = self.source.describe(b"");
        if !matches!(self.draft.kind, Kind::Checkpoint | Kind::Model) {
            if stored != self.glance.census && self.draft.capture.is_none() {
                self.pool.warn(&format!("{root} changed while it was being stored; each file is as it was when its turn came"));
            }
            return Ok(());
        }
        let mut now = Census::default();
        self.source.items().try_for_each(|item| item.map(|item| now.count(&item)))?;
        if [stored, now] == [self.glance.census; 2] { Ok(()) } else { Err(Error::Changed(root)) }
    }
}

fn stamp_of(item: &Item) -> Option<Hash> {
    match item.kind {
        ItemKind::File { stamp, .. } => stamp,
        _ => None,
    }
}

/// Walks the source and says what is to be done, reading only headers and chunk boundaries.
struct Planner<'a> {
    coder: &'a Coder<'a>,
    items: Box<dyn Iterator<Item = Result<Item>> + 'a>,
    unchanged: Option<Unchanged<'a>>,
    cutting: Option<(Item, Arc<Opened>, Cutter)>,
}

impl Planner<'_> {
    fn next(&mut self) -> Result<Option<Task>> {
        if let Some((_, opened, cutter)) = &mut self.cutting {
            return Ok(match opened.explain(cutter.next(&*opened.file))? {
                Some(cut) => Some(Task::Cut(opened.clone(), cut)),
                None => self
                    .cutting
                    .take()
                    .map(|(item, opened, _)| Task::Pass(Step::File(item, Some(opened)))),
            });
        }
        let Some(mut item) = self.items.next().transpose()? else { return Ok(None) };
        let known = match &item.kind {
            ItemKind::Folder => Some(Content::Folder),
            ItemKind::Link(target) => Some(Content::Link(target.clone())),
            ItemKind::Stored(content) => Some(Content::File(content.clone())),
            ItemKind::File { .. } => self
                .unchanged
                .as_mut()
                .map(|unchanged| unchanged.content_of(&item))
                .transpose()?
                .flatten(),
        };
        match known {
            Some(content) => Ok(Some(Task::Pass(Step::Known(item, content)))),
            None if item.size() <= self.coder.pool.options().limits.cut.chunk_bytes as u64 => {
                Ok(Some(Task::Small(item)))
            }
            None => {
                let opened = self.coder.open(&mut item)?;
                let (cutter, floats) =
                    opened.explain(self.coder.cutter(&*opened.file, opened.role))?;
                self.cutting = Some((item, Arc::new(Opened { floats, ..opened }), cutter));
                self.next()
            }
        }
    }
}

/// What the threads share.
struct Coder<'a> {
    pool: &'a Pool,
    source: &'a dyn Source,
    kindred: Kindred<'a>,
    buffers: Mutex<Vec<Vec<u8>>>,
    has_weights: bool,
    /// See [`Version::nonfinite`].
    nonfinite: Mutex<Option<NonFinite>>,
}

impl Coder<'_> {
    /// Takes away the item's stamp if that cannot be relied on.
    fn open(&self, item: &mut Item) -> Result<Opened> {
        let file = self.source.open(item)?;
        if let ItemKind::File { stamp, .. } = &mut item.kind {
            stamp.take_if(|_| !file.will_show_changes());
        }
        Ok(Opened {
            file,
            path: item.path.clone(),
            name: self.source.describe(&item.path),
            role: item.role(),
            floats: Floats::default(),
        })
    }

    fn cutter(
        &self,
        file: &dyn tender_codec::ReadAt,
        role: Role,
    ) -> std::io::Result<(Cutter, Floats)> {
        let tensors = Outline::of(file)?.tensors;
        let is_weights = self.has_weights && role != Role::Optimizer;
        let floats = if is_weights { Floats::of(file, &tensors)? } else { Floats::default() };
        Ok((Cutter::new(tensors, self.pool.options().limits.cut), floats))
    }

    fn work(&self, tasks: Vec<Task>) -> Result<Vec<Step>> {
        let mut buffer = self.buffers.lock().pop().unwrap_or_default();
        let mut steps = Vec::with_capacity(tasks.len());
        let code = |bytes: &[u8], cut: Cut, opened: &Opened| {
            if !opened.floats.is_empty() {
                let count = opened.floats.count_nonfinite(cut.offset, bytes);
                let sum = &mut *self.nonfinite.lock();
                *sum = Some(sum.unwrap_or_default().plus(count));
            }
            self.kindred.code(&opened.path, cut, bytes, opened.role).map(Step::Chunk)
        };
        for task in tasks {
            match task {
                Task::Pass(step) => steps.push(step),
                Task::Cut(opened, cut) => steps.push(code(
                    read(&opened, cut.offset, cut.length, &mut buffer)?,
                    cut,
                    &opened,
                )?),
                Task::Small(mut item) => {
                    let opened = self.open(&mut item)?;
                    let file = read(&opened, 0, item.size() as usize, &mut buffer)?;
                    opened.check_unchanged()?;
                    let (mut cutter, floats) = opened.explain(self.cutter(&file, opened.role))?;
                    let opened = Opened { floats, ..opened };
                    while let Some(cut) = opened.explain(cutter.next(&file))? {
                        steps.push(code(&file[cut.offset as usize..][..cut.length], cut, &opened)?);
                    }
                    steps.push(Step::File(item, None));
                }
            }
        }
        self.buffers.lock().push(buffer);
        Ok(steps)
    }
}

fn read<'a>(
    opened: &Opened,
    offset: u64,
    length: usize,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8]> {
    buffer.resize(buffer.len().max(length), 0);
    opened.explain(opened.file.read_at(offset, &mut buffer[..length])).map(|()| &buffer[..length])
}
