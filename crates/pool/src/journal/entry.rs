//! One journal entry: a line of JSON, then a line with that line's hash.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tender_codec::Hash;
use tender_storage::{AfterDelete, Bytes};

use crate::{
    Attempt, Error, LeaseId, Name, Note, ObjectId, Renaming, Report, Result, Shelf, ShelfId,
    Thawed, TierPlace, Twin, Used, Version,
};

pub(crate) const FORMAT: u32 = 1;
pub(crate) const JOURNAL: &str = "journal/";

/// The limit on an entry's size. Entries are about a kilobyte, and the largest that Tender writes,
/// with a settings file, is near 1 MiB.
const ENTRY_BYTES_MAX: usize = 16 << 20;

/// Features beyond format 1 that this version of Tender has.
const KNOWN_FEATURES: [&str; 2] = [NOTES, RENAMES];
/// The feature that notes need: a tidy that cannot see the scores would prune the best checkpoint.
const NOTES: &str = "notes";
const RENAMES: &str = "renames";

/// One change to the pool. An entry's changes take effect together, in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// Opens a lease, which is named by this entry's number.
    OpenLease {
        purpose: String,
        run: Option<Name>,
    },
    CloseLease {
        lease: LeaseId,
    },
    AddShelf(Arc<Shelf>),
    /// Replaces the table `was`, to compact, move or heal the shelf or to mark damage on it.
    ReviseShelf {
        was: ObjectId,
        shelf: Arc<Shelf>,
    },
    ReleaseShelf {
        shelf: ShelfId,
    },
    Commit(Arc<Version>),
    /// Records that a version was saved again under another path.
    Twin {
        name: Name,
        number: u64,
        twin: Twin,
    },
    /// Points a tag at a version, or with no number removes the tag.
    Tag {
        name: Name,
        tag: String,
        number: Option<u64>,
    },
    /// Adds a note to a version, and to what a rule leaves of it.
    Note {
        name: Name,
        number: u64,
        note: Note,
    },
    Rename(Renaming),
    Trash {
        name: Name,
        number: u64,
    },
    /// Moves a version to the trash because of a rule.
    Prune {
        name: Name,
        number: u64,
        rule: String,
    },
    /// Records a read. With a lease, the version is kept for as long as that is open.
    Read {
        name: Name,
        number: u64,
        lease: Option<LeaseId>,
    },
    Undelete {
        name: Name,
        number: u64,
    },
    /// Ends a version that the entry `trashed_in` put in the trash.
    Expire {
        name: Name,
        number: u64,
        trashed_in: u64,
    },
    /// Ends a version at once.
    Remove {
        name: Name,
        number: u64,
    },
    Settings {
        text: String,
        #[serde(default)]
        tiers: BTreeMap<String, TierPlace>,
        #[serde(default)]
        records_reads: bool,
        /// The tiers in buckets whose packs get parity.
        #[serde(default)]
        parity: BTreeSet<String>,
    },
    StartAttempt(Attempt),
    Report(Report),
    /// Records a thaw. This and `Meter`, which is written for its entry's `used`, are only for the
    /// bill.
    Thaw(Thawed),
    Meter {
        /// By tier, what its bucket keeps of what is deleted from here on.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        after_delete: Option<BTreeMap<String, AfterDelete>>,
    },
}

impl Op {
    pub(crate) fn prune(version: &Version, rule: &str) -> Self {
        Self::Prune { name: version.name.clone(), number: version.number, rule: rule.into() }
    }
}

/// What a client must know to read the pool from this entry on, and to write to it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features {
    pub read: Vec<String>,
    pub write: Vec<String>,
}

impl Features {
    pub(crate) fn needed_for(ops: &[Op]) -> Self {
        let named = |name: &str, is_needed: fn(&Op) -> bool| {
            Vec::from_iter(ops.iter().any(is_needed).then(|| name.to_owned()))
        };
        Self {
            read: named(RENAMES, |op| matches!(op, Op::Rename(_))),
            write: named(NOTES, |op| matches!(op, Op::Note { .. })),
        }
    }

    pub(crate) fn check_readable(&self) -> Result<()> {
        check_known(&self.read, "reading")
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        check_known(&self.write, "writing to")
    }
}

fn check_known(features: &[String], doing: &str) -> Result<()> {
    match features.iter().find(|feature| !KNOWN_FEATURES.contains(&feature.as_str())) {
        Some(feature) => {
            Err(Error::Newer(format!("{doing} this pool needs the feature {feature:?}")))
        }
        None => Ok(()),
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry<O = Op> {
    pub format: u32,
    pub pool: String,
    pub number: u64,
    /// The hash of the entry before. All zeros in the first.
    pub previous: Hash,
    /// A random value that tells a writer its own entry from a rival's with the same content.
    pub nonce: String,
    /// When the entry was written, by the writer's clock. Ages come from the store's clock instead.
    pub time: Timestamp,
    pub by: String,
    /// The run that the entry's writer works for. `used` has the writer's requests since its last
    /// entry.
    pub run: Option<Name>,
    #[serde(default)]
    pub used: Used,
    pub features: Features,
    pub ops: Vec<O>,
}

/// An entry with the bytes that it is stored as.
#[derive(Debug, Clone)]
pub(crate) struct Sealed {
    pub(crate) entry: Entry,
    pub(crate) hash: Hash,
    pub(crate) bytes: Bytes,
}

impl Sealed {
    pub(crate) fn new(entry: Entry) -> Result<Self> {
        let line = serde_json::to_string(&entry)
            .map_err(|error| Error::Refused(format!("an entry cannot be written: {error}")))?;
        let bytes = Bytes::from(format!("{line}\n{}\n", Hash::of(line.as_bytes())));
        // Fold what readers will see, and never write what they could not read.
        Self::parse(bytes)?.ok_or_else(|| {
            Error::Refused(format!("a journal entry is limited to {ENTRY_BYTES_MAX} bytes"))
        })
    }

    /// Parses an entry, or gives `None` for damaged bytes. A whole entry from a newer Tender is an
    /// error.
    pub(crate) fn parse(bytes: Bytes) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }

        let Some((line, hash)) = checked_line(&bytes) else { return Ok(None) };
        if let Ok(Format { format: format @ 2.. }) = serde_json::from_slice(line) {
            return Err(Error::Newer(format!(
                "this pool is in format {format}, and this Tender reads format {FORMAT}"
            )));
        }
        let Ok(raw) = serde_json::from_slice::<Entry<&RawValue>>(line) else { return Ok(None) };
        let Entry { format, pool, number, previous, nonce, time, by, run, used, features, ops } =
            raw;
        features.check_readable()?;
        let mut known = Vec::with_capacity(ops.len());
        for op in ops {
            match serde_json::from_str(op.get()) {
                Ok(op) => known.push(op),
                // The entry's author says that this change matters only to writers, and this client
                // will not write.
                Err(_) if features.check_writable().is_err() => {}
                Err(error) => {
                    return Err(Error::Newer(format!(
                        "journal entry {number} is not understood ({error})"
                    )));
                }
            }
        }
        let entry = Entry {
            format,
            pool,
            number,
            previous,
            nonce,
            time,
            by,
            run,
            used,
            features,
            ops: known,
        };
        Ok(Some(Self { entry, hash, bytes }))
    }
}

fn checked_line(bytes: &[u8]) -> Option<(&[u8], Hash)> {
    let (line, trailer) =
        bytes.split_last_chunk::<66>().filter(|_| bytes.len() <= ENTRY_BYTES_MAX)?;
    let hash = Hash::from_hex(trailer.strip_prefix(b"\n")?.strip_suffix(b"\n")?)?;
    (Hash::of(line) == hash).then_some((line, hash))
}

/// The key of an entry. A thousand entries share a folder, so that finding the newest lists little.
pub(crate) fn key_of(number: u64) -> String {
    format!("{JOURNAL}{:09}/{number:012}.entry", number / 1000)
}

/// The number of the entry or mirror under this key.
pub(crate) fn number_of(key: &str) -> Option<u64> {
    let key = key.strip_suffix(crate::ids::MIRROR).unwrap_or(key);
    let number = key.rsplit_once('/')?.1.strip_suffix(".entry")?.parse().ok()?;
    (key == key_of(number)).then_some(number)
}
