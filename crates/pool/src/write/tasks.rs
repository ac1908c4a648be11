//! Turning a source into tasks for the threads that code: opening its files, reading ahead, and cutting.
//!
//! Where a chunk that is cut by content ends depends on where it starts, so one thread must decide the
//! cuts. Others read the file in spans, and cut each as if a chunk began at its start. The true cuts
//! fall in with theirs after one or two. Each reader works those out too, from where the span before left off.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread::Scope;

use parking_lot::Mutex;
use tender_codec::{Cut, CutSizes, Cutter, Floats, Outline, ReadAt};
use tender_storage::Bytes;

use super::stamps::Unchanged;
use super::{Source, SourceEntry, SourceEntryKind, SourceFile};
use crate::transfer::THREAD_BYTES;
use crate::{Content, Error, PathContext, Pool, Result, Role};

pub(super) enum Task {
    /// A file of about one chunk or less, to be opened by the thread that codes it.
    Small(SourceEntry),
    /// A chunk of a file, with its bytes, in pieces, if they have been read.
    Cut(Arc<OpenFile>, Cut, Vec<Bytes>),
    /// Ends the file that the cuts before it were of.
    End(SourceEntry, Arc<OpenFile>),
    /// An entry whose content is already known.
    Known(SourceEntry, Content),
}

pub(super) struct OpenFile {
    pub(super) file: Box<dyn SourceFile>,
    pub(super) path: Vec<u8>,
    name: String,
    pub(super) role: Role,
    /// The tensors that may be weights, once its header is read.
    pub(super) floats: Floats,
}

impl OpenFile {
    pub(super) fn check_unchanged(&self) -> Result<()> {
        if self.file.is_unchanged() { Ok(()) } else { Err(Error::Changed(self.name.clone())) }
    }

    /// A file that has shrunk fails to read, and the change is the cause to report.
    pub(super) fn explain<T>(&self, read: io::Result<T>) -> Result<T> {
        let read = read.map_err(io::Error::downcast::<tender_storage::Error>);
        read.or_else(|error| match error {
            Ok(remote) => Err(remote.into()),
            Err(local) => self.check_unchanged().and(Err(local).at(&self.name)),
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    pub(super) pool: &'a Pool,
    pub(super) source: &'a dyn Source,
    /// The size of the whole source.
    pub(super) bytes: u64,
    /// Whether NaNs are counted.
    pub(super) has_weights: bool,
}

/// What the stage that opens files is given, and then the stage that reads spans.
enum ReadStep {
    Ready(Task),
    Unopened(SourceEntry),
    /// Begins a file. Its spans follow, and cover it.
    Begin(SourceEntry, Arc<OpenFile>, Box<Cutter>),
    Span(FileSpan),
}

struct FileSpan {
    opened: Arc<OpenFile>,
    range: Range<u64>,
    /// Whether the span is read ahead. Otherwise each chunk in it is read by the thread that codes
    /// it.
    is_read: bool,
    /// The ranges of the file that are cut by content, and reach into this span.
    untyped: Vec<Range<u64>>,
    bytes: Bytes,
    /// The offset and length of each chunk that is likely.
    guesses: Vec<(u64, usize)>,
    /// Where cutting by content runs on from one span into the next, the first passes on the bytes that it left uncut.
    from_before: Option<Mutex<mpsc::Receiver<Bytes>>>,
    to_next: Option<mpsc::Sender<Bytes>>,
}

impl<'a> Planner<'a> {
    fn sizes(&self) -> CutSizes {
        self.pool.options().limits.cut
    }

    /// The tasks, in the order of the source's items.
    pub(super) fn tasks<'scope>(
        self,
        scope: &'scope Scope<'scope, '_>,
        mut unchanged: Option<Unchanged<'a>>,
    ) -> impl Iterator<Item = Result<Task>>
    where
        'a: 'scope,
    {
        let (pool, source) = (self.pool, self.source);
        let requests = move || source.pace().map(|pace| pace.requests);
        let steps = source.items().map(move |item| self.first_step(item?, unchanged.as_mut()));
        let opened = pool.pipeline(move || requests().unwrap_or(0)).stream(
            scope,
            steps,
            |step| matches!(step, ReadStep::Unopened(_)).then_some(0),
            move |step| self.begin(step),
        );
        let mut passed = 0;
        let steps = opened.flat_map(move |step| {
            let spans = match &step {
                Ok(ReadStep::Begin(_, opened, cutter)) => {
                    let left = self.bytes.saturating_sub(passed);
                    passed += opened.file.size();
                    Some(self.spans(
                        opened.clone(),
                        cutter.untyped_ranges(opened.file.size()),
                        left,
                    ))
                }
                _ => None,
            };
            std::iter::once(step)
                .chain(spans.into_iter().flatten().map(|span| Ok(ReadStep::Span(span))))
        });
        // Reading and cutting are a third of the work, at most.
        let readers = move || requests().unwrap_or(pool.options().limits.cores.div_ceil(2));
        let steps = pool.pipeline(readers).stream(
            scope,
            steps,
            |step| match step {
                ReadStep::Span(span) if span.is_read => {
                    Some((span.range.end - span.range.start) as usize)
                }
                _ => None,
            },
            move |step| self.read(step),
        );
        let mut cutting =
            Cutting { steps, sizes: self.sizes(), file: None, spans: VecDeque::new() };
        std::iter::from_fn(move || cutting.next().transpose())
    }

    fn first_step(
        &self,
        item: SourceEntry,
        unchanged: Option<&mut Unchanged<'_>>,
    ) -> Result<ReadStep> {
        let known = match &item.kind {
            SourceEntryKind::Folder => Some(Content::Folder),
            SourceEntryKind::Link(target) => Some(Content::Link(target.clone())),
            SourceEntryKind::Stored(content) => Some(Content::File(content.clone())),
            SourceEntryKind::File { .. } => {
                unchanged.map(|unchanged| unchanged.content_of(&item)).transpose()?.flatten()
            }
        };
        Ok(match known {
            Some(content) => ReadStep::Ready(Task::Known(item, content)),
            None if item.size() <= self.sizes().chunk_bytes as u64 => {
                ReadStep::Ready(Task::Small(item))
            }
            None => ReadStep::Unopened(item),
        })
    }

    fn begin(&self, step: ReadStep) -> Result<ReadStep> {
        let ReadStep::Unopened(mut item) = step else { return Ok(step) };
        let opened = self.open(&mut item)?;
        let (cutter, floats) = opened.explain(self.cutter(&*opened.file, opened.role))?;
        Ok(ReadStep::Begin(item, Arc::new(OpenFile { floats, ..opened }), Box::new(cutter)))
    }

    /// Opens an item, and takes away the item's stamp if that cannot be relied on.
    pub(super) fn open(&self, item: &mut SourceEntry) -> Result<OpenFile> {
        let file = self.source.open(item)?;
        if let SourceEntryKind::File { stamp, .. } = &mut item.kind {
            stamp.take_if(|_| !file.will_show_changes());
        }
        Ok(OpenFile {
            file,
            path: item.path.clone(),
            name: self.source.describe(&item.path),
            role: item.role(),
            floats: Floats::default(),
        })
    }

    pub(super) fn cutter(&self, file: &dyn ReadAt, role: Role) -> io::Result<(Cutter, Floats)> {
        let tensors = Outline::of(file)?.tensors;
        let is_weights = self.has_weights && role != Role::Optimizer;
        let floats = if is_weights { Floats::of(file, &tensors)? } else { Floats::default() };
        Ok((Cutter::new(tensors, self.sizes()), floats))
    }

    /// Splits a file into spans. All of a remote file is read ahead, and of a local one what is cut
    /// by content. `left` counts from the file's start.
    fn spans(
        self,
        opened: Arc<OpenFile>,
        mut untyped: VecDeque<Range<u64>>,
        left: u64,
    ) -> impl Iterator<Item = FileSpan> + 'a {
        let (limits, size, mut start) = (self.pool.options().limits, opened.file.size(), 0);
        untyped.retain(|range| range.end - range.start > limits.cut.chunk_bytes as u64 / 2);
        // A span whose guesses never fall in leaves cuts to the one thread, which must keep up with all the others.
        let local_bytes = (limits.read_bytes * (limits.cores / 4).clamp(1, 4))
            .min(self.pool.budget().bytes() / 8);
        let mut from_before = None;
        std::iter::from_fn(move || {
            if start == size {
                return None;
            }
            while untyped.pop_front_if(|range| range.end <= start).is_some() {}
            let (end, is_read) = match (self.source.pace(), untyped.front()) {
                (Some(pace), _) => {
                    let most = (self.pool.budget().bytes() / 2 / pace.requests).max(THREAD_BYTES);
                    let bytes = pace
                        .request_bytes(left.saturating_sub(start))
                        .min(most)
                        .min(limits.read_bytes);
                    (size.min(start + bytes as u64), true)
                }
                (None, Some(next)) if next.start <= start => {
                    (next.end.min(start + local_bytes as u64), true)
                }
                (None, next) => (next.map_or(size, |next| next.start), false),
            };
            let untyped =
                Vec::from_iter(untyped.iter().take_while(|range| range.start < end).cloned());
            let runs_on = untyped.last().is_some_and(|range| range.end > end);
            let (to_next, from_this) = runs_on.then(mpsc::channel).unzip();
            Some(FileSpan {
                opened: opened.clone(),
                range: std::mem::replace(&mut start, end)..end,
                is_read,
                untyped,
                bytes: Bytes::new(),
                guesses: Vec::new(),
                from_before: std::mem::replace(&mut from_before, from_this.map(Mutex::new)),
                to_next,
            })
        })
    }

    fn read(&self, mut step: ReadStep) -> Result<ReadStep> {
        if let ReadStep::Span(span @ FileSpan { is_read: true, .. }) = &mut step {
            span.bytes = span.opened.explain(span.opened.file.read_range(span.range.clone()))?;
            span.guess(self.sizes());
        }
        Ok(step)
    }
}

impl FileSpan {
    /// Guesses the span's cuts. It waits for the span before, which began first, and whose failure
    /// drops its end of the channel.
    fn guess(&mut self, sizes: CutSizes) {
        let Self { range, bytes, guesses, .. } = self;
        let part = |untyped: &Range<u64>| {
            let (start, end) = (untyped.start.max(range.start), untyped.end.min(range.end));
            let within = &bytes[(start - range.start) as usize..(end - range.start) as usize];
            (start, within, end == untyped.end)
        };
        for (start, within, is_end) in self.untyped.iter().map(part) {
            guesses.extend(sizes.guess_cuts(start, within, is_end));
        }
        if let (Some(next), Some((start, length)), Some(last)) =
            (self.to_next.take(), guesses.last(), self.untyped.last())
        {
            let uncut = last.start.max(start + *length as u64);
            let _ = next.send(bytes.slice((uncut - range.start) as usize..));
        }
        if let (Some(before), Some(first)) = (self.from_before.take(), self.untyped.first())
            && let Ok(lead) = before.into_inner().recv()
        {
            let (start, within, is_end) = part(first);
            sizes.join_cuts(&lead, start, within, is_end, guesses);
        }
    }
}

/// Decides the cuts, one file at a time.
struct Cutting<I> {
    steps: I,
    sizes: CutSizes,
    file: Option<(SourceEntry, Arc<OpenFile>, Box<Cutter>)>,
    /// The file's spans, from the one that the next cut begins in.
    spans: VecDeque<FileSpan>,
}

impl<I: Iterator<Item = Result<ReadStep>>> Cutting<I> {
    fn next(&mut self) -> Result<Option<Task>> {
        let Some((_, opened, cutter)) = &mut self.file else {
            return match self.steps.next().transpose()? {
                None => Ok(None),
                Some(ReadStep::Ready(task)) => Ok(Some(task)),
                Some(ReadStep::Begin(item, opened, cutter)) => {
                    self.file = Some((item, opened, cutter));
                    self.next()
                }
                Some(_) => Err(Error::Internal("a file was read out of its turn")),
            };
        };
        let reach =
            (cutter.position() + self.sizes.chunk_bytes_max() as u64).min(opened.file.size());
        while self.spans.back().is_none_or(|last| last.range.end < reach) {
            let Some(ReadStep::Span(mut span)) = self.steps.next().transpose()? else {
                return Err(Error::Internal("a file was not read to its end"));
            };
            cutter.foresee(std::mem::take(&mut span.guesses));
            self.spans.push_back(span);
        }
        let position = cutter.position();
        while self.spans.len() > 1
            && self.spans.pop_front_if(|span| span.range.end <= position).is_some()
        {}
        let view = ReadAhead { file: &*opened.file, spans: &self.spans };
        let Some(cut) = opened.explain(cutter.next(&view))? else {
            self.spans.clear();
            return Ok(self.file.take().map(|(item, opened, _)| Task::End(item, opened)));
        };
        let pieces = view.pieces(cut.offset..cut.offset + cut.length as u64);
        Ok(Some(Task::Cut(opened.clone(), cut, pieces.unwrap_or_default())))
    }
}

/// A file, some of which is in memory.
struct ReadAhead<'a> {
    file: &'a dyn SourceFile,
    spans: &'a VecDeque<FileSpan>,
}

impl ReadAhead<'_> {
    /// The bytes of a range, in pieces. `None` unless all of it has been read.
    fn pieces(&self, Range { mut start, end }: Range<u64>) -> Option<Vec<Bytes>> {
        let mut pieces = Vec::new();
        while start < end {
            let span =
                self.spans.iter().find(|span| span.is_read && span.range.contains(&start))?;
            let stop = end.min(span.range.end);
            pieces
                .push(span.bytes.slice(
                    (start - span.range.start) as usize..(stop - span.range.start) as usize,
                ));
            start = stop;
        }
        Some(pieces)
    }
}

impl ReadAt for ReadAhead<'_> {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        match self.pieces(offset..offset + buffer.len() as u64) {
            Some(pieces) => {
                pieces.iter().try_for_each(|piece| io::Write::write_all(&mut buffer, piece))
            }
            None => self.file.read_at(offset, buffer),
        }
    }
}
