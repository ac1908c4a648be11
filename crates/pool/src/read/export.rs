//! Writing a version to a bucket as plain files.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver};

use tender_storage::{Bytes, Store};

use crate::journal::{JOURNAL, number_of};
use crate::tiers::TIERS;
use crate::{
    Content, DamagedFile, Entry, Error, Occupied, Pool, Progress, Restore, Restored, Result,
    Version, show_path,
};

impl Pool {
    /// A bucket has no links, modes or empty folders, so those are left out.
    pub fn export(
        &self,
        version: &Version,
        target: &dyn Store,
        restore: &Restore<'_>,
        progress: &Progress,
    ) -> Result<Restored> {
        let mut others = BTreeSet::new();
        target.list("", "", &mut |object| _ = others.insert(object.key))?;
        let is_entry = |key: &&String| {
            key.rfind(JOURNAL).is_some_and(|at| number_of(&key[at..]).is_some())
                || target.location().describe(key).contains(&format!("/{TIERS}/"))
        };
        if let Some(key) = others.iter().find(is_entry) {
            return Err(Error::Refused(format!(
                "{} holds a pool ({key}); choose another destination",
                target.location()
            )));
        }
        if let (Some(key), Occupied::Refuse) = (others.first(), restore.occupied) {
            let place = target.location();
            return Err(Error::Refused(format!(
                "{place} already holds {key}; choose an empty prefix, or add --replace"
            )));
        }
        progress.start(version.bytes);
        let (mut restored, mut large, mut replaced) =
            (Restored::default(), Vec::new(), BTreeSet::new());
        let small = self.entries(version).filter_map(|entry| {
            let entry = match self.naming(version, b"", entry) {
                Ok(entry) if !restore.selects(&entry.path) => return None,
                Ok(entry) => entry,
                Err(error) => return Some(Err(error)),
            };
            if let Content::Link(_) = entry.content {
                self.warn(&format!(
                    "{} is a symbolic link, which a bucket cannot hold",
                    show_path(&entry.path)
                ));
            }
            let size = entry.file()?.size;
            if others.remove(&*String::from_utf8_lossy(&entry.path)) && restore.skip_damaged {
                replaced.insert(show_path(&entry.path));
            }
            restored.count(size);
            if size <= self.options().limits.read_bytes as u64 {
                return Some(Ok(entry));
            }
            large.push(entry);
            None
        });
        let mut damaged = Vec::new();
        let mut note = |uploaded| match uploaded {
            Err(Error::DamagedFiles { files, .. }) if restore.skip_damaged => {
                damaged.extend(files);
                Ok(())
            }
            other => other,
        };
        let upload = |entry: Result<Entry>| {
            Ok(entry.and_then(|entry| self.upload(version, &entry, target, progress)))
        };
        self.downloads().run(small.map(Ok), upload, &mut note)?;
        large.iter().try_for_each(|entry| note(self.upload(version, entry, target, progress)))?;
        // With part of the manifest lost, any object there may be one that could not be delivered.
        let is_listed = !damaged.iter().any(DamagedFile::is_manifest);
        restored.kept = damaged.iter().filter_map(|file| replaced.take(&file.path)).collect();
        restored.damaged = damaged;
        restore.check_matched(version, restored.files > 0)?;
        if restore.occupied == Occupied::Replace && is_listed {
            self.transfers().map(others, |key| Ok(target.delete(&key)?))?;
        }
        Ok(restored)
    }

    fn upload(
        &self,
        version: &Version,
        entry: &Entry,
        target: &dyn Store,
        progress: &Progress,
    ) -> Result<()> {
        let not_text = |_| {
            Error::Refused(format!(
                "{}: a bucket needs names in UTF-8; get it to a folder",
                show_path(&entry.path)
            ))
        };
        let key = str::from_utf8(&entry.path).map_err(not_text)?;
        let size = entry.file().map_or(0, |file| file.size);
        let (send, pieces) = mpsc::sync_channel(1);
        std::thread::scope(|scope| {
            let reading = scope.spawn(move || {
                self.read_file(version, entry, |bytes| {
                    progress.advance(bytes.len() as u64)?;
                    send.send(Bytes::copy_from_slice(bytes)).map_err(|_| Error::Cancelled)
                })
            });
            let uploaded =
                target.upload(key, size, &mut Pieces { pieces, current: Bytes::new(), left: size });
            match reading.join().unwrap_or(Err(Error::Cancelled)) {
                Ok(()) | Err(Error::Cancelled) => Ok(uploaded?),
                failed => failed,
            }
        })
    }
}

/// A reader that fails if its bytes end early, so that a short object is never completed.
struct Pieces {
    pieces: Receiver<Bytes>,
    current: Bytes,
    left: u64,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() && self.left > 0 {
            self.current = self.pieces.recv().map_err(|_| io::ErrorKind::UnexpectedEof)?;
            self.left = self.left.saturating_sub(self.current.len() as u64);
        }
        (&self.current.split_to(buffer.len().min(self.current.len()))[..]).read(buffer)
    }
}
