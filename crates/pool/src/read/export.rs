//! Writing a version to a bucket as plain files.

use std::collections::BTreeSet;
use std::sync::Arc;

use tender_storage::{Bytes, Store};

use super::export_parts::ObjectWriter;
use super::held_bytes;
use crate::error::catch_damage;
use crate::journal::{JOURNAL, number_of};
use crate::tiers::TIERS;
use crate::transfer::{Sender, batches_of};
use crate::want::Want;
use crate::{
    Content, DamagedFile, Entry, Error, Occupied, Progress, Reader, Restore, Restored, Result,
    Version, show_path,
};

/// One step of an export. A file's entry comes before its chunks.
enum ExportStep<C> {
    File(Entry),
    Chunk(C),
    /// The rest of a file cannot be read, for this cause.
    Damage(String),
}

type Unread = ExportStep<Want<()>>;

impl Reader {
    /// Writes a version to a bucket. A bucket has no links, modes or empty folders, so those are
    /// left out.
    pub fn export(
        &self,
        version: &Version,
        target: &Arc<dyn Store>,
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
        let (mut restored, mut replaced) = (Restored::default(), BTreeSet::new());
        let files = self.entries(version).filter_map(|entry| {
            let entry = match entry {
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
            Some(Ok(entry))
        });
        let damaged = self.upload(version, files, target, restore.skip_damaged, progress)?;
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

    /// Reads across the ends of files, and uploads several at once. Returns the files that were
    /// skipped.
    fn upload(
        &self,
        version: &Version,
        files: impl Iterator<Item = Result<Entry>>,
        target: &Arc<dyn Store>,
        skips_damaged: bool,
        progress: &Progress,
    ) -> Result<Vec<DamagedFile>> {
        let (mut lost_pages, mut damaged) = (Vec::new(), Vec::new());
        let skip = |file: DamagedFile, skipped: &mut Vec<DamagedFile>| {
            match self.blame(version, vec![file]) {
                Error::DamagedFiles { files, .. } if skips_damaged => skipped.extend(files),
                error => return Err(error),
            }
            Ok(())
        };
        let files = files.filter_map(|entry| match entry {
            Err(Error::Damaged(cause)) => {
                skip(DamagedFile::new(b"", cause), &mut lost_pages).err().map(Err)
            }
            entry => Some(entry),
        });
        let pieces = files.flat_map(|entry| self.pieces_of(entry));
        let limit = |passed| self.held_job_bytes(version.bytes.saturating_sub(passed));
        let jobs = batches_of(pieces, limit, |piece| {
            piece.chunk().map_or(0, |want| want.slot.size as usize)
        });
        let mut sender = Sender::new(self, target.clone());
        // The file whose chunks are arriving, unless it has proved to be damaged.
        let mut current = None;
        let mut take = |piece| {
            match piece {
                ExportStep::File(entry) => {
                    let size = entry.file().map_or(0, |file| file.size);
                    let part_bytes = sender.pace().request_bytes(u64::MAX);
                    let writer =
                        ObjectWriter::new(target.clone(), key_of(&entry)?, size, part_bytes);
                    if let Some((_, last)) = current.replace((entry.path, writer)) {
                        last.finish(&mut sender)?;
                    }
                }
                ExportStep::Chunk(bytes) => {
                    progress.advance(Bytes::len(&bytes) as u64)?;
                    if let Some((_, writer)) = &mut current {
                        writer.write(bytes, &mut sender)?;
                    }
                }
                ExportStep::Damage(cause) => {
                    if let Some((path, ..)) = current.take() {
                        skip(DamagedFile::new(&path, cause), &mut damaged)?;
                    }
                }
            }
            Ok(())
        };
        self.transfers().run_weighed(
            jobs,
            |pieces| held_bytes(pieces.iter().filter_map(ExportStep::chunk)),
            |pieces| self.read_pieces(pieces),
            |pieces| pieces.into_iter().try_for_each(&mut take),
        )?;
        if let Some((_, last)) = current {
            last.finish(&mut sender)?;
        }
        sender.finish()?;
        damaged.append(&mut lost_pages);
        Ok(damaged)
    }

    fn pieces_of(&self, entry: Result<Entry>) -> Box<dyn Iterator<Item = Result<Unread>> + '_> {
        let piece = |want: Result<Want<_>>| {
            Ok(catch_damage(want)?.map_or_else(ExportStep::Damage, |want| {
                ExportStep::Chunk(Want::new(want.address, want.slot))
            }))
        };
        let chunks = entry.as_ref().ok().and_then(Entry::file).map(|file| self.chunks_of(file));
        let first = std::iter::once(entry.map(ExportStep::File));
        match chunks {
            Some(Ok(chunks)) => Box::new(first.chain(chunks.map(piece))),
            Some(Err(error)) => Box::new(first.chain([piece(Err(error))])),
            None => Box::new(first),
        }
    }

    fn read_pieces(&self, pieces: Vec<Unread>) -> Result<Vec<ExportStep<Bytes>>> {
        let (mut read, mut wants) = (Vec::new(), Vec::new());
        for piece in pieces {
            match piece {
                ExportStep::File(entry) => read.push(ExportStep::File(entry)),
                ExportStep::Damage(cause) => read.push(ExportStep::Damage(cause)),
                ExportStep::Chunk(Want { address, slot, .. }) => {
                    wants.push(Want { address, slot, tag: read.len() });
                    read.push(ExportStep::Chunk(Bytes::new()));
                }
            }
        }
        self.read_chunks(wants, &mut |want, chunk| {
            read[want.tag] = chunk
                .map(Bytes::copy_from_slice)
                .map_or_else(ExportStep::Damage, ExportStep::Chunk);
            Ok(())
        })?;
        Ok(read)
    }
}

impl<C> ExportStep<C> {
    fn chunk(&self) -> Option<&C> {
        if let Self::Chunk(chunk) = self { Some(chunk) } else { None }
    }
}

fn key_of(entry: &Entry) -> Result<String> {
    String::from_utf8(entry.path.clone()).map_err(|_| {
        let path = show_path(&entry.path);
        Error::Refused(format!("{path}: a bucket needs names in UTF-8; get it to a folder"))
    })
}
