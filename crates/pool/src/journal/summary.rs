//! Summaries, which let a client open a long journal in four requests.
//!
//! `head` is overwritten after each commit, as often as the store allows. It holds a small state whole; for a large one it names
//! a base, written every few hundred entries, and carries the entries since. A summary is only a
//! cache: one that is stale, damaged or missing costs time, and the journal has the last word.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tender_codec::Hash;
use tender_storage::{Bytes, ErrorKind};

use super::folded::{Cadence, Folded, Trail};
use super::{Sealed, State};
use crate::error::if_present;
use crate::{Pool, Result};

/// The folder of summaries. The number changes with any type inside [`State`], so that clients of
/// two ages keep theirs apart. Fields are known by their places, so none of them may be skipped
/// when it is empty.
pub(crate) const SUMMARIES: &str = "summary/8/";
const HEAD: &str = "summary/8/head";

const DECODED_BYTES_MAX: usize = 2 << 30;

#[derive(Serialize, Deserialize)]
enum Head {
    Whole(Arc<State>),
    Since { base: u64, entries: Vec<Vec<u8>> },
}

impl Pool {
    /// Starts this handle from the newest summary that can be read, if there is one.
    pub(crate) fn load_summary(&self) -> Result<()> {
        let pause = self.store().rewrite_pause();
        self.folded().cadence.pause = pause;
        let from_head = match self.read_summary(HEAD)? {
            Some(Head::Whole(state)) => Some(Folded { state, ..Folded::default() }),
            Some(Head::Since { base, entries }) => {
                self.read_base(base)?.map(|folded| extend(folded, entries))
            }
            None => None,
        };
        let folded = match from_head {
            Some(folded) => Some(folded),
            None => self.bases()?.last().map(|&base| self.read_base(base)).transpose()?.flatten(),
        };
        let Some(folded) = folded else { return Ok(()) };
        // A summary that came from a copy of the pool, or from a pool that was here before, is of
        // another history.
        let last = self.read_entry(folded.state.head)?;
        if last.as_ref().is_none_or(|(sealed, _)| sealed.hash == folded.state.head_hash) {
            folded.state.features.check_readable()?;
            let cadence = Cadence { pause, last: last.map(|(sealed, _)| sealed.entry.time) };
            *self.folded() = Folded { cadence, ..folded };
        }
        Ok(())
    }

    pub(crate) fn write_summary(&self) -> Result<()> {
        let every = self.options().limits.summary_entries;
        let folded = self.folded();
        let state = folded.state.clone();
        state.features.check_writable()?;
        let head = match folded.trail.base {
            _ if folded.broken.is_some() => return Ok(()),
            _ if state.shelves.len() + state.names.len() + state.runs.len() < 2 * every => {
                Some(Head::Whole(state.clone()))
            }
            Some(base) if folded.trail.entries.len() < every => Some(Head::Since {
                base,
                entries: folded.trail.entries.iter().map(|bytes| bytes.to_vec()).collect(),
            }),
            _ => None,
        };
        drop(folded);
        match head {
            Some(head) => self.write_object(HEAD, &head),
            None => self.write_base(&state, every as u64),
        }
    }

    /// Another crate's fold of the journal, up to some entry, if one was kept and is of this history.
    pub fn kept_fold<T: DeserializeOwned>(&self, name: &str) -> Result<Option<(u64, T)>> {
        let kept = self.read_summary::<(u64, Hash, T)>(&format!("{SUMMARIES}{name}"))?;
        let Some((number, hash, fold)) = kept else { return Ok(None) };
        let is_ours = self.read_entry(number)?.is_some_and(|(sealed, _)| sealed.hash == hash);
        Ok(is_ours.then_some((number, fold)))
    }

    /// Keeps a fold of the entries up to `state`'s, for everyone. It is only a cache, so this cannot fail.
    pub fn keep_fold(&self, name: &str, state: &State, fold: &impl Serialize) {
        if self.folded().broken.is_none() && state.features.check_writable().is_ok() {
            let _ = self
                .write_object(&format!("{SUMMARIES}{name}"), &(state.head, state.head_hash, fold));
        }
    }

    fn write_base(&self, state: &State, every: u64) -> Result<()> {
        self.write_object(&base_key(state.head), state)?;
        self.write_object(HEAD, &Head::Since { base: state.head, entries: Vec::new() })?;
        let mut folded = self.folded();
        folded.trail = if folded.state.head == state.head {
            Trail::from_base(state.head)
        } else {
            Trail::default()
        };
        drop(folded);
        // Other writers name a base for at most `every` entries more.
        let outdated =
            self.bases()?.into_iter().filter(|base| base.saturating_add(2 * every) < state.head);
        outdated.into_iter().try_for_each(|base| Ok(self.store().delete(&base_key(base))?))
    }

    fn read_base(&self, number: u64) -> Result<Option<Folded>> {
        let state = self.read_summary(&base_key(number))?;
        Ok(state.map(|state| Folded {
            state,
            trail: Trail::from_base(number),
            ..Folded::default()
        }))
    }

    /// The entry numbers of the stored bases, in ascending order.
    fn bases(&self) -> Result<Vec<u64>> {
        let mut bases = Vec::new();
        let number =
            |key: &str| key.strip_prefix(SUMMARIES)?.strip_suffix(".base")?.parse::<u64>().ok();
        self.store().list(SUMMARIES, "", &mut |object| bases.extend(number(&object.key)))?;
        bases.sort_unstable();
        Ok(bases)
    }

    fn read_summary<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        match self.store().get(key) {
            // If all of the pool is closed to this user, the journal will say so.
            Err(error) if matches!(error.kind, ErrorKind::Denied | ErrorKind::Archived) => Ok(None),
            read => Ok(if_present(read)?.and_then(|bytes| unpack_summary(&bytes))),
        }
    }

    fn write_object(&self, key: &str, value: &impl Serialize) -> Result<()> {
        // An older summary that lands late only leaves more entries to fold.
        pack_summary(value)
            .map_or(Ok(()), |parts| Ok(self.store().put_fixed(key, parts, &false.into())?))
    }
}

pub(crate) fn pack_summary(value: &impl Serialize) -> Option<Vec<Bytes>> {
    let packed = zstd::bulk::compress(&postcard::to_stdvec(value).ok()?, 1).ok()?;
    Some(vec![Hash::of(&packed).0.to_vec().into(), packed.into()])
}

fn base_key(number: u64) -> String {
    format!("{SUMMARIES}{number:012}.base")
}

pub(crate) fn unpack_summary<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (_, packed) =
        bytes.split_first_chunk().filter(|(hash, packed)| Hash::of(packed).0 == **hash)?;
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
    decode_summary(&zstd::bulk::decompress(packed, DECODED_BYTES_MAX.min(size as usize)).ok()?)
}

pub(crate) fn decode_summary<T: DeserializeOwned>(plain: &[u8]) -> Option<T> {
    postcard::from_bytes(plain).ok()
}

/// Folds the entries for as long as they follow. Any others are read from the journal.
fn extend(mut folded: Folded, entries: Vec<Vec<u8>>) -> Folded {
    for sealed in entries.into_iter().map_while(|bytes| Sealed::parse(bytes.into()).ok()?) {
        if sealed.entry.previous == folded.state.head_hash {
            folded.fold(sealed.entry.number, Some(&sealed));
        }
    }
    folded
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_summary_is_due_once_the_pause_has_passed_by_either_of_two_clocks()
    -> std::result::Result<(), jiff::Error> {
        let cadence =
            Cadence { pause: Duration::from_secs(2), last: Some(Timestamp::from_second(10)?) };
        for (second, is_due) in [(8, true), (9, false), (11, false), (12, true)] {
            assert_eq!(cadence.is_due(&[], Timestamp::from_second(second)?), is_due);
        }
        Ok(())
    }
}
