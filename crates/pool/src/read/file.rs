//! Reading a stored file at any offset.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tender_codec::ReadAt;

use super::Want;
use crate::{Error, FileContent, Reader, Result, Role};

/// Enough for a parser that goes back and forth between a file's header and its end.
const CHUNKS_KEPT: usize = 4;

/// A failed read carries the pool's [`Error`], which [`StoredFile::cause`] takes out again.
pub struct StoredFile {
    pool: Reader,
    size: u64,
    chunks: Vec<Want<(u64, Role)>>,
    /// By place in `chunks`, the last used last.
    recent: Mutex<Vec<(usize, Arc<[u8]>)>>,
}

impl Reader {
    pub fn open_file(&self, file: &FileContent) -> Result<StoredFile> {
        let chunks = self.chunks_of(file)?.collect::<Result<_>>()?;
        Ok(StoredFile { pool: self.clone(), size: file.size, chunks, recent: Mutex::default() })
    }
}

impl StoredFile {
    pub fn cause(error: io::Error) -> Error {
        Error::of_read("a stored file", error)
    }

    fn chunk(&self, index: usize) -> Result<Arc<[u8]>> {
        let recent = &mut *self.recent.lock();
        let mut bytes =
            recent.iter().position(|(at, _)| *at == index).map(|found| recent.remove(found).1);
        if bytes.is_none() {
            self.pool.fetch(vec![self.chunks[index].clone()], &mut |_, fetched| {
                bytes = Some(fetched.map_err(Error::Damaged)?.chunk.into());
                Ok(())
            })?;
        }
        let bytes = bytes.ok_or(Error::Internal("a chunk was not read"))?;
        recent.drain(..(recent.len() + 1).saturating_sub(CHUNKS_KEPT));
        recent.push((index, bytes.clone()));
        Ok(bytes)
    }
}

impl ReadAt for StoredFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > self.size) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while !buffer.is_empty() {
            let index = self.chunks.partition_point(|want| want.tag.0 <= offset) - 1;
            let chunk = self.chunk(index).map_err(io::Error::other)?;
            let rest = &chunk[(offset - self.chunks[index].tag.0) as usize..];
            let (filled, unfilled) = buffer.split_at_mut(rest.len().min(buffer.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            (offset, buffer) = (offset + filled.len() as u64, unfilled);
        }
        Ok(())
    }
}
