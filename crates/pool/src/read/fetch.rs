//! Reading chunks: joining neighbours into one request, and checking each as it arrives.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use tender_codec::{Base, Codec};
use tender_storage::{Asked, Bytes, ErrorKind, Store};

use super::bases::Bases;
use crate::error::catch_damage;
use crate::ids::MIRROR;
use crate::table::{FramePlace, Slot};
use crate::want::Want;
use crate::{ObjectId, Reader, Result};

/// Unwanted bytes between two frames are fetched too, up to this many: they cost less than a request.
const GAP_BYTES_MAX: u64 = 512 << 10;
/// Bounds the memory of the jobs in flight when files are tiny.
const JOB_CHUNKS_MAX: usize = 4096;

/// How many requests one thread has in flight for scattered chunks.
const REQUESTS_AHEAD_MAX: usize = 8;

/// A chunk that matched its hash, and the frame that it came from.
pub(crate) struct Fetched<'a> {
    pub(crate) chunk: &'a [u8],
    pub(crate) frame: &'a [u8],
}

/// A chunk, or the cause of its damage.
type ChunkOrDamage<'a> = std::result::Result<Fetched<'a>, String>;
/// Bytes, or what is wrong with their object.
type BytesOrDamage<T> = std::result::Result<T, &'static str>;

/// A range of a pack, which holds the next `count` chunks.
struct Request {
    store: Arc<dyn Store>,
    pack: ObjectId,
    range: Range<u64>,
    count: usize,
}

/// One request's frames, in order.
struct FrameReply<'a> {
    body: BytesOrDamage<Box<dyn Read + 'a>>,
    /// Where in the pack the body has reached.
    position: u64,
    /// The last frame, which may be wanted more than once.
    frame: Vec<u8>,
}

impl FrameReply<'_> {
    /// Reads a frame. `None` if the body broke off, so that the frame must be asked for again.
    fn read(&mut self, place: FramePlace) -> Option<BytesOrDamage<&[u8]>> {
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

impl Reader {
    /// Visits the chunks in the order given. Only trouble with the store is an error; damage goes to `visit`.
    pub(crate) fn fetch<T>(
        &self,
        wants: Vec<Want<T>>,
        visit: &mut dyn FnMut(Want<T>, ChunkOrDamage<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut wants, mut repaired) = (VecDeque::from(wants), None);
        while !wants.is_empty() {
            let (count, plan) = self.plan_bases(&wants)?;
            let mut group: VecDeque<_> = wants.drain(..count).collect();
            let (mut plan, mut bases) = (Some(plan), Bases::default());
            while !group.is_empty() {
                // These requests are on their way while the bases are fetched, and while the first
                // is read.
                let requests = self.first_requests(&group)?;
                let asked = Vec::from_iter(requests.iter().map(|request| {
                    request.store.ask_for_range(&request.pack.pack_key(), request.range.clone())
                }));
                if let Some(plan) = plan.take() {
                    bases = self.fetch_bases(plan)?;
                }
                for (request, asked) in requests.iter().zip(asked) {
                    if !self.receive(request, asked, &mut group, &bases, &mut repaired, visit)? {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// The requests for the first of `wants`. There is at least one.
    fn first_requests<T>(&self, wants: &VecDeque<Want<T>>) -> Result<Vec<Request>> {
        let (mut requests, mut taken, mut bytes) = (Vec::new(), 0, 0);
        while let Some(Want { address, slot, .. }) = wants.get(taken)
            && requests.len() < REQUESTS_AHEAD_MAX
            && bytes < self.options().limits.read_bytes as u64
        {
            let ((count, end), pack) = (one_request(wants.range(taken..)), slot.place.pack);
            let (store, start) =
                (self.pool().store_of(address.shelf, pack)?, slot.place.range().start);
            if !self.holds_pages(address.shelf) {
                self.note_read_from(&store);
            }
            requests.push(Request { store, pack, range: start..end, count });
            (taken, bytes) = (taken + count, bytes + end - start);
        }
        Ok(requests)
    }

    /// Takes the chunks that a reply settles off the front of `wants`. Returns false if the rest must be planned again.
    /// `repaired` is the last pack that was damaged, as its parity has it.
    fn receive<T>(
        &self,
        Request { store, pack, range, count }: &Request,
        asked: Asked<'_>,
        wants: &mut VecDeque<Want<T>>,
        bases: &Bases,
        repaired: &mut Option<(ObjectId, Option<Bytes>)>,
        visit: &mut dyn FnMut(Want<T>, ChunkOrDamage<'_>) -> Result<()>,
    ) -> Result<bool> {
        let (pack, key) = (*pack, pack.pack_key());
        let mut reply =
            FrameReply { body: found(asked())?, position: range.start, frame: Vec::new() };
        let mut refreshed = false;
        for _ in 0..*count {
            let Some(want) = wants.pop_front() else { break };
            let (address, slot) = (want.address, want.slot.clone());
            let alone = |key: &str| found(store.get_range(key, slot.place.range()));
            // One bad sector ends a reply, and must not condemn the chunks after it.
            let streamed = reply.read(slot.place);
            let again =
                streamed.is_none().then(|| alone(&key)).transpose()?.unwrap_or(Err(CUT_SHORT));
            let frame = streamed.unwrap_or(again.as_deref().map_err(|cause| *cause));
            let mut pass_on = |want, frame, bases: &[Base<'_>]| {
                self.with_codec(|codec| match open_frame(codec, &key, frame, &slot, bases) {
                    Ok(fetched) => Ok(visit(want, Ok(fetched))),
                    Err(cause) => Err((want, cause)),
                })
            };
            let passed = match bases.of(&slot) {
                Ok(bases) => pass_on(want, frame, &bases),
                Err(cause) => Err((want, cause)),
            };
            let (want, cause) = match passed {
                Ok(visited) if streamed.is_none() => return visited.map(|()| false),
                Ok(visited) => {
                    visited?;
                    continue;
                }
                Err(failed) => failed,
            };
            let (own_bases, is_page) = (bases.of(&slot).ok(), self.holds_pages(want.address.shelf));
            let spare = if is_page {
                alone(&format!("{key}{MIRROR}"))?.ok()
            } else if own_bases.is_some() {
                if repaired.as_ref().is_none_or(|(own, _)| *own != pack) {
                    let bytes = self.pool().repaired_pack(&**store, want.address.shelf, pack)?;
                    *repaired = Some((pack, bytes));
                }
                let pack = repaired.as_ref().and_then(|(_, pack)| pack.as_ref());
                pack.map(|pack| pack.slice(pack.len().min(slot.place.offset as usize)..))
            } else {
                None
            };
            let opened = pass_on(
                want,
                spare.as_deref().ok_or(CUT_SHORT),
                own_bases.as_deref().unwrap_or_default(),
            );
            let unread = match opened {
                Ok(visited) => visited.map(|()| None)?,
                Err((want, _)) => Some(want),
            };
            // A tidy may have moved the chunk, and its neighbours, since the table was read.
            if unread.is_some() && !std::mem::replace(&mut refreshed, true) {
                self.pool().refresh()?;
            }
            let unread = match unread {
                Some(want) if self.current_slot(&want)?.place != slot.place => {
                    wants.push_front(want);
                    for want in wants {
                        want.slot = self.current_slot(want)?;
                    }
                    return Ok(false);
                }
                unread => unread,
            };
            // Damage in a base has been noted for the base's own pack.
            let is_held = || self.slot(address).is_ok_and(|now| !now.damaged);
            if own_bases.is_some()
                && (unread.is_some() || !is_page)
                && is_held()
                && self.pool().suspect(pack)
                && unread.is_none()
            {
                self.warn(&format!(
                    "{key} is damaged, and was read with its parity; `tender verify` repairs it"
                ));
            }
            if let Some(want) = unread {
                visit(want, Err(cause))?;
            }
            if streamed.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The newest slot for a chunk, or the old one if it is no longer held.
    fn current_slot<T>(&self, want: &Want<T>) -> Result<Slot> {
        Ok(catch_damage(self.slot(want.address))?
            .ok()
            .filter(|slot| slot.hash == want.slot.hash)
            .unwrap_or_else(|| want.slot.clone()))
    }

    /// Splits chunks into jobs of one request each, in whatever order needs the fewest. `bytes` gives each one's size.
    pub(crate) fn plan_requests<T>(
        &self,
        mut wants: Vec<Want<T>>,
        bytes: impl Fn() -> usize,
    ) -> impl Iterator<Item = Vec<Want<T>>> {
        wants.sort_by_key(|want| want.slot.place);
        let (mut wants, group_bytes) = (VecDeque::from(wants), self.group_bytes());
        std::iter::from_fn(move || {
            let (start, bytes) = (wants.front()?.slot.place.range().start, bytes());
            // A delta is little to fetch, but its base is not.
            let mut decoded = 0;
            let fits = |want: &&Want<T>| {
                let fits = want.slot.place.range().start.saturating_sub(start) < bytes as u64
                    && decoded < bytes.min(group_bytes);
                decoded += if want.slot.is_delta() { want.slot.size as usize } else { 0 };
                fits
            };
            let (count, _) = one_request(wants.iter().take(JOB_CHUNKS_MAX).take_while(fits));
            Some(wants.drain(..count).collect())
        })
    }
}

/// How many of the first chunks one request should fetch, and where that request ends.
fn one_request<'a, T: 'a>(wants: impl Iterator<Item = &'a Want<T>>) -> (usize, u64) {
    let mut places = wants.map(|want| want.slot.place);
    let Some(mut last) = places.next() else { return (0, 0) };
    let follows = |place: &FramePlace| {
        let end = last.range().end;
        let is_near = *place == last
            || place.pack == last.pack
                && (end..=end + GAP_BYTES_MAX).contains(&place.range().start);
        last = if is_near { *place } else { last };
        is_near
    };
    (1 + places.take_while(follows).count(), last.range().end)
}

fn found<T>(reply: tender_storage::Result<T>) -> Result<BytesOrDamage<T>> {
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
    bytes: BytesOrDamage<&'a [u8]>,
    slot: &Slot,
    bases: &[Base<'_>],
) -> ChunkOrDamage<'a> {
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
