//! Getting chunks back: finding them, joining neighbours into one request, and checking each.

mod export;
mod stream;

use std::collections::VecDeque;

use tender_codec::Codec;
use tender_storage::{Bytes, ErrorKind};

use crate::error::catch_damage;
use crate::ids::{Address, MIRROR};
use crate::manifest::FileBuilder;
use crate::table::Slot;
use crate::{DamagedFile, Error, FileContent, Pool, Result, Role, Version};

/// Unwanted bytes between two frames are fetched too, up to this many: they cost less than a request.
const GAP_BYTES_MAX: u64 = 512 << 10;

/// A chunk to read, with whatever its reader needs to know about it.
#[derive(Debug)]
pub(crate) struct Want<T> {
    pub(crate) address: Address,
    pub(crate) slot: Slot,
    pub(crate) tag: T,
}

/// A chunk that matched its hash, and the frame that it came from.
pub(crate) struct Fetched<'a> {
    pub(crate) chunk: &'a [u8],
    pub(crate) frame: Bytes,
}

/// Takes each chunk, or the cause of its damage.
pub(crate) type Visit<'a, T> =
    dyn FnMut(Want<T>, std::result::Result<Fetched<'_>, String>) -> Result<()> + 'a;

impl Pool {
    /// A file's chunks in order, each tagged with its offset and role. Before the first is
    /// returned, the tables are shown to give the size and digest that the manifest committed.
    pub(crate) fn chunks_of<'a>(
        &'a self,
        file: &FileContent,
    ) -> Result<impl Iterator<Item = Result<Want<(u64, Role)>>> + use<'a>> {
        let wants = |file: &FileContent| {
            let addresses = file.extents.clone().into_iter().flat_map(|extent| {
                extent.chunks.addresses().map(move |address| (address, extent.role))
            });
            let mut end = 0;
            addresses.map(move |(address, role)| {
                let (slot, offset) = (self.slot(address)?, end);
                end += u64::from(slot.size);
                Ok(Want { address, slot, tag: (offset, role) })
            })
        };
        let mut rebuilt = FileBuilder::default();
        for want in wants(file) {
            let Want { address, slot, tag: (_, role) }: Want<(u64, Role)> = want?;
            rebuilt.push(address, &slot.hash, slot.size, role);
        }
        let rebuilt = rebuilt.finish();
        if (rebuilt.size, rebuilt.digest) != (file.size, file.digest) {
            return Err(Error::Damaged("its chunks are not the ones that were committed".into()));
        }
        Ok(wants(file))
    }

    /// Visits the chunks in the order given. Only trouble with the store is an error; damage goes to `visit`.
    pub(crate) fn fetch<T>(&self, wants: Vec<Want<T>>, visit: &mut Visit<'_, T>) -> Result<()> {
        let mut wants = VecDeque::from(wants);
        self.with_codec(|codec| {
            'request: while let Some(first) = wants.front() {
                let (key, start) =
                    (first.slot.place.pack.pack_key(), first.slot.place.range().start);
                let (count, end) = self.one_request(wants.iter());
                let reply = self.store().get_range(&key, start..end);
                // One bad sector fails the whole range, and must not condemn its neighbours.
                let by_chunk = count > 1
                    && reply.as_ref().is_err_and(|error| error.kind == ErrorKind::Unreadable);
                let bytes = found(reply)?;
                let mut refreshed = false;
                for _ in 0..count {
                    let Some(want) = wants.pop_front() else { break };
                    let (Slot { place, .. }, slot) = (want.slot, &want.slot);
                    let alone = |key: &str| found(self.store().get_range(key, place.range()));
                    let within = |bytes: &Bytes| {
                        bytes.slice(bytes.len().min((place.range().start - start) as usize)..)
                    };
                    let frame = if by_chunk {
                        alone(&key)?
                    } else {
                        bytes.as_ref().map(within).map_err(|cause| *cause)
                    };
                    let cause = match open_frame(codec, &key, &frame, slot) {
                        Ok(fetched) => {
                            visit(want, Ok(fetched))?;
                            continue;
                        }
                        Err(cause) => cause,
                    };
                    if self.holds_pages(want.address.shelf)
                        && let Ok(fetched) =
                            open_frame(codec, &key, &alone(&format!("{key}{MIRROR}"))?, slot)
                    {
                        visit(want, Ok(fetched))?;
                        continue;
                    }
                    // A tidy may have moved the chunk, and its neighbours, since the table was read.
                    if !std::mem::replace(&mut refreshed, true) {
                        self.refresh()?;
                    }
                    if self.current_slot(&want)?.place == want.slot.place {
                        visit(want, Err(cause))?;
                        continue;
                    }
                    wants.push_front(want);
                    for want in &mut wants {
                        want.slot = self.current_slot(want)?;
                    }
                    continue 'request;
                }
            }
            Ok(())
        })
    }

    /// The newest slot for a chunk, or the old one if it is no longer held.
    fn current_slot<T>(&self, want: &Want<T>) -> Result<Slot> {
        Ok(catch_damage(self.slot(want.address))?
            .ok()
            .filter(|slot| slot.hash == want.slot.hash)
            .unwrap_or(want.slot))
    }

    /// How many of the first chunks one request should fetch, and where that request ends.
    fn one_request<'a, T: 'a>(&self, wants: impl Iterator<Item = &'a Want<T>>) -> (usize, u64) {
        let limit = 2 * self.options().limits.read_bytes as u64;
        let mut places = wants.map(|want| want.slot.place);
        let Some(first) = places.next() else { return (0, 0) };
        let (mut count, mut range) = (1, first.range());
        for place in places {
            let next = place.range();
            let near = (range.start..=range.end + GAP_BYTES_MAX).contains(&next.start);
            if place.pack != first.pack || !near || next.end - range.start > limit {
                break;
            }
            (count, range.end) = (count + 1, range.end.max(next.end));
        }
        (count, range.end)
    }

    /// Splits chunks into jobs of one request each, in whatever order needs the fewest.
    pub(crate) fn plan_requests<T>(&self, mut wants: Vec<Want<T>>) -> Vec<Vec<Want<T>>> {
        wants.sort_by_key(|want| want.slot.place);
        let mut wants = VecDeque::from(wants);
        let mut jobs = Vec::new();
        while let Some(first) = wants.front() {
            let limit = first.slot.place.range().start + self.options().limits.read_bytes as u64;
            let (count, _) = self
                .one_request(wants.iter().take_while(|want| want.slot.place.range().start < limit));
            jobs.push(wants.drain(..count).collect());
        }
        jobs
    }

    /// The error for damage met while reading a version, unless the version was simply removed meanwhile.
    pub(crate) fn blame(&self, version: &Version, files: Vec<DamagedFile>) -> Error {
        match self.state().find(&version.name, version.number) {
            Some(_) => Error::DamagedFiles { version: version.to_string(), files },
            None => Error::Missing(format!("{version} was removed while it was being read")),
        }
    }

    /// Gives damage the name of the file that it is in. An empty path means the manifest.
    pub(crate) fn naming<T>(&self, version: &Version, path: &[u8], result: Result<T>) -> Result<T> {
        catch_damage(result)?
            .map_err(|cause| self.blame(version, vec![DamagedFile::new(path, cause)]))
    }
}

/// Bytes that were read, or what is wrong with their object.
type Found = std::result::Result<Bytes, &'static str>;

fn found(reply: tender_storage::Result<Bytes>) -> Result<Found> {
    match reply {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(Err("is missing")),
        Err(error) if error.kind == ErrorKind::Unreadable => {
            Ok(Err("cannot be read from its disk"))
        }
        reply => Ok(Ok(reply?)),
    }
}

/// Checks the frame that `bytes` start with.
pub(crate) fn open_frame<'a>(
    codec: &'a mut Codec,
    key: &str,
    bytes: &'a Found,
    slot: &Slot,
) -> std::result::Result<Fetched<'a>, String> {
    let bytes = bytes.as_ref().map_err(|cause| format!("{key} {cause}"))?;
    let frame =
        bytes.get(..slot.place.length as usize).ok_or_else(|| format!("{key} is cut short"))?;
    let at =
        |cause: &dyn std::fmt::Display| format!("{key}, at byte {}: {cause}", slot.place.offset);
    match codec.decode(frame, &slot.hash).map_err(|error| at(&error))? {
        chunk if chunk.len() == slot.size as usize => {
            Ok(Fetched { chunk, frame: bytes.slice_ref(frame) })
        }
        _ => Err(at(&"its table gives it another size")),
    }
}

impl DamagedFile {
    pub(crate) fn new(path: &[u8], cause: String) -> Self {
        Self {
            path: if path.is_empty() { "(manifest)".into() } else { crate::show_path(path) },
            cause,
        }
    }
}
