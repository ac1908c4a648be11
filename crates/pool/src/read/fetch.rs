//! Reading chunks: joining neighbours into one request, and checking each as it arrives.

use std::collections::VecDeque;
use std::io::{self, Read};

use tender_codec::{Base, Codec};
use tender_storage::{Bytes, ErrorKind};

use super::Want;
use super::bases::Bases;
use crate::error::catch_damage;
use crate::ids::MIRROR;
use crate::table::{Place, Slot};
use crate::{ObjectId, Pool, Result};

/// Unwanted bytes between two frames are fetched too, up to this many: they cost less than a request.
const GAP_BYTES_MAX: u64 = 512 << 10;
/// Bounds the memory of the jobs in flight when files are tiny.
const JOB_CHUNKS_MAX: usize = 4096;

/// A chunk that matched its hash, and the frame that it came from.
pub(crate) struct Fetched<'a> {
    pub(crate) chunk: &'a [u8],
    pub(crate) frame: &'a [u8],
}

/// A chunk, or the cause of its damage.
type Opened<'a> = std::result::Result<Fetched<'a>, String>;
/// Bytes, or what is wrong with their object.
type Found<T> = std::result::Result<T, &'static str>;

/// One request's frames, in order.
struct Reply<'a> {
    body: Found<Box<dyn Read + 'a>>,
    /// Where in the pack the body has reached.
    position: u64,
    /// The last frame, which may be wanted more than once.
    frame: Vec<u8>,
}

impl Reply<'_> {
    /// `None` if the body broke off, so that the frame must be asked for again.
    fn read(&mut self, place: Place) -> Option<Found<&[u8]>> {
        let body = match &mut self.body {
            Ok(body) => body,
            Err(cause) => return Some(Err(cause)),
        };
        if let Some(gap) = place.range().start.checked_sub(self.position) {
            self.position = place.range().end;
            self.frame.resize(place.length as usize, 0);
            match io::copy(&mut body.take(gap), &mut io::sink())
                .and_then(|_| body.read_exact(&mut self.frame))
            {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    self.body = Err(CUT_SHORT);
                    return Some(Err(CUT_SHORT));
                }
                Err(_) => return None,
            }
        }
        Some(Ok(&self.frame))
    }
}

const CUT_SHORT: &str = "is cut short";

impl Pool {
    /// Visits the chunks in the order given. Only trouble with the store is an error; damage goes to `visit`.
    pub(crate) fn fetch<T>(
        &self,
        wants: Vec<Want<T>>,
        visit: &mut dyn FnMut(Want<T>, Opened<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut wants, mut repaired) = (VecDeque::from(wants), None);
        while !wants.is_empty() {
            let (count, bases) = self.bases_of_first(&wants)?;
            let mut group: VecDeque<_> = wants.drain(..count).collect();
            while !group.is_empty() {
                self.with_codec(|codec| {
                    self.fetch_first(&mut group, &bases, &mut repaired, codec, visit)
                })?;
            }
        }
        Ok(())
    }

    /// Makes one request, and takes the chunks that it has settled off the front of `wants`.
    /// `repaired` is the last pack that was damaged, as its parity has it.
    fn fetch_first<T>(
        &self,
        wants: &mut VecDeque<Want<T>>,
        bases: &Bases,
        repaired: &mut Option<(ObjectId, Option<Bytes>)>,
        codec: &mut Codec,
        visit: &mut dyn FnMut(Want<T>, Opened<'_>) -> Result<()>,
    ) -> Result<()> {
        let (first, (count, end)) = (wants[0].slot.place, one_request(wants.iter()));
        let (key, position) = (first.pack.pack_key(), first.range().start);
        let store = self.store_of(wants[0].address.shelf, first.pack)?;
        let mut reply = Reply {
            body: found(store.open_range(&key, position..end))?,
            position,
            frame: Vec::new(),
        };
        let mut refreshed = false;
        for _ in 0..count {
            let Some(want) = wants.pop_front() else { break };
            let slot = want.slot.clone();
            let alone = |key: &str| found(store.get_range(key, slot.place.range()));
            // One bad sector ends a reply, and must not condemn the chunks after it.
            let streamed = reply.read(slot.place);
            let again =
                streamed.is_none().then(|| alone(&key)).transpose()?.unwrap_or(Err(CUT_SHORT));
            let frame = streamed.unwrap_or(again.as_deref().map_err(|cause| *cause));
            let opened =
                bases.of(&slot).and_then(|bases| open_frame(codec, &key, frame, &slot, &bases));
            let cause = match opened {
                Ok(fetched) if streamed.is_none() => return visit(want, Ok(fetched)),
                Ok(fetched) => {
                    visit(want, Ok(fetched))?;
                    continue;
                }
                Err(cause) => cause,
            };
            let (own_bases, is_page) = (bases.of(&slot).ok(), self.holds_pages(want.address.shelf));
            let spare = if is_page {
                alone(&format!("{key}{MIRROR}"))?.ok()
            } else if own_bases.is_some() {
                if repaired.as_ref().is_none_or(|(pack, _)| *pack != first.pack) {
                    let bytes = self.repaired_pack(&*store, want.address.shelf, first.pack)?;
                    *repaired = Some((first.pack, bytes));
                }
                let pack = repaired.as_ref().and_then(|(_, pack)| pack.as_ref());
                pack.map(|pack| pack.slice(pack.len().min(slot.place.offset as usize)..))
            } else {
                None
            };
            let (spare, spare_bases) = (spare.as_deref().ok_or(CUT_SHORT), own_bases.as_deref());
            let opened = open_frame(codec, &key, spare, &slot, spare_bases.unwrap_or_default())
                .map_err(|_| cause);
            // A tidy may have moved the chunk, and its neighbours, since the table was read.
            if opened.is_err() && !std::mem::replace(&mut refreshed, true) {
                self.refresh()?;
            }
            if opened.is_err() && self.current_slot(&want)?.place != slot.place {
                wants.push_front(want);
                return wants
                    .iter_mut()
                    .try_for_each(|want| self.current_slot(want).map(|slot| want.slot = slot));
            }
            // Damage in a base has been noted for the base's own pack.
            let is_held = || self.slot(want.address).is_ok_and(|now| !now.damaged);
            if own_bases.is_some()
                && (opened.is_err() || !is_page)
                && is_held()
                && self.suspect(first.pack)
                && opened.is_ok()
            {
                self.warn(&format!(
                    "{key} is damaged, and was read with its parity; `tender verify` repairs it"
                ));
            }
            visit(want, opened)?;
            if streamed.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// The newest slot for a chunk, or the old one if it is no longer held.
    fn current_slot<T>(&self, want: &Want<T>) -> Result<Slot> {
        Ok(catch_damage(self.slot(want.address))?
            .ok()
            .filter(|slot| slot.hash == want.slot.hash)
            .unwrap_or_else(|| want.slot.clone()))
    }

    /// Splits chunks into jobs of one request and about `bytes` each, in whatever order needs the fewest.
    pub(crate) fn plan_requests<T>(
        &self,
        mut wants: Vec<Want<T>>,
        bytes: usize,
    ) -> Vec<Vec<Want<T>>> {
        wants.sort_by_key(|want| want.slot.place);
        let mut wants = VecDeque::from(wants);
        let mut jobs = Vec::new();
        while let Some(first) = wants.front() {
            let limit = first.slot.place.range().start + bytes as u64;
            // A delta is little to fetch, and as much to decode as any chunk.
            let mut decoded = 0;
            let fits = |want: &&Want<T>| {
                let fits = want.slot.place.range().start < limit && decoded < bytes;
                decoded += if want.slot.is_delta() { want.slot.size as usize } else { 0 };
                fits
            };
            let (count, _) = one_request(wants.iter().take(JOB_CHUNKS_MAX).take_while(fits));
            jobs.push(wants.drain(..count).collect());
        }
        jobs
    }
}

/// How many of the first chunks one request should fetch, and where that request ends.
fn one_request<'a, T: 'a>(wants: impl Iterator<Item = &'a Want<T>>) -> (usize, u64) {
    let mut places = wants.map(|want| want.slot.place);
    let Some(mut last) = places.next() else { return (0, 0) };
    let follows = |place: &Place| {
        let end = last.range().end;
        let is_near = *place == last
            || place.pack == last.pack
                && (end..=end + GAP_BYTES_MAX).contains(&place.range().start);
        last = if is_near { *place } else { last };
        is_near
    };
    (1 + places.take_while(follows).count(), last.range().end)
}

fn found<T>(reply: tender_storage::Result<T>) -> Result<Found<T>> {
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
    bytes: Found<&'a [u8]>,
    slot: &Slot,
    bases: &[Base<'_>],
) -> Opened<'a> {
    let frame = bytes
        .and_then(|bytes| bytes.get(..slot.place.length as usize).ok_or(CUT_SHORT))
        .map_err(|cause| format!("{key} {cause}"))?;
    let at =
        |cause: &dyn std::fmt::Display| format!("{key}, at byte {}: {cause}", slot.place.offset);
    match codec.decode(frame, bases, &slot.hash).map_err(|error| at(&error))? {
        chunk if chunk.len() == slot.size as usize => Ok(Fetched { chunk, frame }),
        _ => Err(at(&"its table gives it another size")),
    }
}
