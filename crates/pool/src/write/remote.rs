//! A bucket's objects or a Hub repository as a source, read as they are stored, with no local copy.

use std::collections::HashMap;
use std::io;
use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;
use tender_codec::{Hash, ReadAt};
use tender_storage::{Bytes, Origin, OriginFile};

use super::{Item, ItemKind, Source, SourceFile};
use crate::manifest::{is_below, is_safe, path_order};
use crate::{Error, Mtime, Result, Role};

const BLOCK_BYTES: u64 = 8 << 20;
const BLOCKS_AHEAD: u64 = 8;
/// Those ahead, and those that the coding threads have yet to finish with.
const BLOCKS_HELD: NonZeroUsize = NonZeroUsize::new(20).expect("not zero");
/// A header or a sample is read with this much around it, and not a whole block.
const GLIMPSE_BYTES: u64 = 64 << 10;

type Block = Arc<OnceLock<tender_storage::Result<Bytes>>>;

pub struct RemoteSource {
    shared: Arc<Shared>,
    items: Vec<Item>,
    by_path: HashMap<Vec<u8>, usize>,
}

struct Shared {
    origin: Box<dyn Origin>,
    files: Vec<OriginFile>,
    /// By file and offset.
    blocks: Mutex<LruCache<(usize, u64), Block>>,
}

impl RemoteSource {
    pub fn new(origin: Box<dyn Origin>, role_of: impl Fn(&[u8]) -> Role) -> Result<Self> {
        let mut files = origin.files()?;
        files.sort_by(|a, b| path_order(a.path.as_bytes(), b.path.as_bytes()));
        let time_of = |file: &OriginFile| Mtime { seconds: file.modified.as_second(), nanos: 0 };
        let modified = files.iter().map(time_of).max().unwrap_or_default();
        let folder =
            |path: &[u8]| Item { path: path.into(), mode: 0o755, modified, kind: ItemKind::Folder };
        let (mut items, mut last) = (vec![folder(b"")], &b""[..]);
        for file in &files {
            let path = file.path.as_bytes();
            let fault = match () {
                _ if path.is_empty() || !is_safe(path) => "its name cannot be a file's",
                _ if path == last || !last.is_empty() && is_below(path, last) => {
                    "it lies below something that is also a file"
                }
                _ => "",
            };
            if !fault.is_empty() {
                let name = origin.describe(&file.path);
                return Err(Error::Refused(format!("{name} cannot be stored: {fault}")));
            }
            let above = (0..path.len()).filter(|&end| path[end] == b'/').map(|end| &path[..end]);
            items.extend(above.filter(|above| !is_below(last, above)).map(folder));
            let stamp = file
                .tag
                .as_ref()
                .map(|tag| Hash::of_parts(&[tag.as_bytes(), &file.size.to_le_bytes()]));
            let kind = ItemKind::File { size: file.size, role: role_of(path), stamp };
            items.push(Item { path: path.into(), mode: 0o644, modified: time_of(file), kind });
            last = path;
        }
        let by_path = files.iter().map(|file| file.path.clone().into()).zip(0..).collect();
        let blocks = Mutex::new(LruCache::new(BLOCKS_HELD));
        Ok(Self { shared: Arc::new(Shared { origin, files, blocks }), items, by_path })
    }
}

impl Source for RemoteSource {
    fn items(&self) -> Box<dyn Iterator<Item = Result<Item>> + '_> {
        Box::new(self.items.iter().cloned().map(Ok))
    }

    fn open(&self, item: &Item) -> Result<Box<dyn SourceFile>> {
        let missing = || Error::Missing(format!("{} is not a file", self.describe(&item.path)));
        let index = *self.by_path.get(&item.path).ok_or_else(missing)?;
        Ok(Box::new(RemoteFile { shared: self.shared.clone(), index, glimpse: Mutex::default() }))
    }

    fn describe(&self, path: &[u8]) -> String {
        self.shared.origin.describe(&String::from_utf8_lossy(path))
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl Shared {
    /// Also returns whether it is new.
    fn block(&self, index: usize, start: u64) -> (Block, bool) {
        let mut blocks = self.blocks.lock();
        let is_new = !blocks.contains(&(index, start));
        (blocks.get_or_insert((index, start), Block::default).clone(), is_new)
    }

    fn fetch(&self, block: &Block, index: usize, start: u64) -> tender_storage::Result<Bytes> {
        let file = &self.files[index];
        block
            .get_or_init(|| self.origin.read(file, start..file.size.min(start + BLOCK_BYTES)))
            .clone()
    }
}

struct RemoteFile {
    shared: Arc<Shared>,
    index: usize,
    /// The last small read, and its offset.
    glimpse: Mutex<(u64, Bytes)>,
}

impl RemoteFile {
    /// Some of the bytes from `offset` on.
    fn piece(&self, offset: u64, wanted: u64) -> tender_storage::Result<Bytes> {
        let (shared, index, size) = (&self.shared, self.index, self.size());
        let start = offset - offset % BLOCK_BYTES;
        if wanted <= GLIMPSE_BYTES && !shared.blocks.lock().contains(&(index, start)) {
            let (at, bytes) = &mut *self.glimpse.lock();
            if !(*at..*at + bytes.len() as u64).contains(&offset) {
                let range = offset..size.min(offset + GLIMPSE_BYTES);
                (*at, *bytes) = (offset, shared.origin.read(&shared.files[index], range)?);
            }
            return Ok(bytes.slice((offset - *at) as usize..));
        }
        let (block, _) = shared.block(index, start);
        // A long header is no sign that the whole file is about to be read.
        let lead = BLOCKS_AHEAD.min(2 * start / BLOCK_BYTES);
        for start in
            (1..=lead).map(|ahead| start + ahead * BLOCK_BYTES).filter(|&start| start < size)
        {
            if let ((block, true), shared) = (shared.block(index, start), shared.clone()) {
                let _ =
                    std::thread::Builder::new().spawn(move || shared.fetch(&block, index, start));
            }
        }
        Ok(shared.fetch(&block, index, start)?.slice((offset - start) as usize..))
    }
}

impl ReadAt for RemoteFile {
    fn size(&self) -> u64 {
        self.shared.files[self.index].size
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > self.size()) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let wanted = buffer.len() as u64;
        while !buffer.is_empty() {
            let piece = self.piece(offset, wanted).map_err(io::Error::other)?;
            let (filled, unfilled) = buffer.split_at_mut(piece.len().min(buffer.len()));
            filled.copy_from_slice(&piece[..filled.len()]);
            (offset, buffer) = (offset + filled.len() as u64, unfilled);
        }
        Ok(())
    }
}

impl SourceFile for RemoteFile {
    /// An origin fails any read of a file that has changed since it was listed.
    fn is_unchanged(&self) -> bool {
        true
    }
}
