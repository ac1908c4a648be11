//! The names of leases, objects and shelves, and the keys that objects are stored under.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use tender_codec::wire::{WireReader, WireWriter};

pub(crate) const OBJECTS: &str = "objects/";
pub(crate) const MIRROR: &str = ".mirror";

/// A lease's id: the number of the journal entry that opened the lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LeaseId(pub u64);

impl LeaseId {
    pub(crate) fn folder(self) -> String {
        format!("{OBJECTS}{}/", self.0)
    }

    /// The lease that a key lies under, and the rest of the key.
    pub(crate) fn of_key(key: &str) -> Option<(Self, &str)> {
        let (lease, rest) = key.strip_prefix(OBJECTS)?.split_once('/')?;
        Some((Self(lease.parse().ok()?), rest))
    }
}

/// An object's name, written `LEASE-WRITER-COUNTER`. The nodes that share a lease differ in `writer`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId {
    pub lease: LeaseId,
    pub writer: u32,
    pub counter: u32,
}

impl ObjectId {
    pub(crate) fn pack_key(self) -> String {
        self.key("pack")
    }

    pub(crate) fn parity_key(self) -> String {
        self.key("parity")
    }

    /// Whether a key is one of those that a pack's span counts the bytes of.
    pub(crate) fn is_stored_at(self, key: &str, has_parity: bool) -> bool {
        key == self.pack_key() || has_parity && key == self.parity_key()
    }

    pub(crate) fn meta_key(self) -> String {
        self.key("meta")
    }

    fn key(self, kind: &str) -> String {
        format!("{}{}-{}.{kind}", self.lease.folder(), self.writer, self.counter)
    }

    /// The object that a key holds, mirrors or is the parity of. `None` for a key that Tender would not have written.
    pub(crate) fn of_key(key: &str) -> Option<Self> {
        let (lease, rest) = LeaseId::of_key(key)?;
        let id = Self::parse(&format!("{}-{}", lease.0, rest.split_once('.')?.0))?;
        let original = key.strip_suffix(MIRROR).unwrap_or(key);
        (original == id.pack_key() || original == id.meta_key() || key == id.parity_key())
            .then_some(id)
    }

    /// A number on which one writer's objects are consecutive.
    pub(crate) fn position(self) -> u128 {
        u128::from(self.lease.0 & (u64::MAX >> 1)) << 64
            | u128::from(self.writer) << 32
            | u128::from(self.counter)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (lease, rest) = text.split_once('-')?;
        let (writer, counter) = rest.split_once('-')?;
        Some(Self {
            lease: LeaseId(lease.parse().ok()?),
            writer: writer.parse().ok()?,
            counter: counter.parse().ok()?,
        })
    }

    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.put_uint(self.lease.0);
        out.put_uint(self.writer);
        out.put_uint(self.counter);
    }

    pub(crate) fn read(reader: &mut WireReader<'_>) -> Option<Self> {
        Some(Self {
            lease: LeaseId(reader.uint()?),
            writer: reader.uint()?,
            counter: reader.uint()?,
        })
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.lease.0, self.writer, self.counter)
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for ObjectId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            (self.lease, self.writer, self.counter).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for ObjectId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            Self::parse(&String::deserialize(deserializer)?)
                .ok_or_else(|| de::Error::custom("an id is three numbers"))
        } else {
            Deserialize::deserialize(deserializer).map(|(lease, writer, counter)| Self {
                lease,
                writer,
                counter,
            })
        }
    }
}

/// A shelf's name. It comes from the same counter as objects' names, and is no object itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShelfId(pub ObjectId);

/// Where a manifest finds a chunk. It stays the same when the chunk moves to another pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) shelf: ShelfId,
    pub(crate) ordinal: u32,
}

impl Address {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        self.shelf.0.write(out);
        out.put_uint(self.ordinal);
    }

    pub(crate) fn read(reader: &mut WireReader<'_>) -> Option<Self> {
        Some(Self { shelf: ShelfId(ObjectId::read(reader)?), ordinal: reader.uint()? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "chunk {} of shelf {}", self.ordinal, self.shelf.0)
    }
}

pub(crate) const MARKER_FOLDER: &str = "marker/";
pub(crate) const MARKER: &str = "marker/README";
