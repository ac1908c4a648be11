//! Fetching the chunks that deltas are coded against, a few megabytes ahead of the deltas.

use std::collections::{BTreeMap, VecDeque};

use tender_codec::{Base, CHUNK_BYTES_MAX, Hash};

use crate::error::catch_damage;
use crate::ids::Address;
use crate::table::Slot;
use crate::want::Want;
use crate::{Error, Reader, Result};

const TOO_LARGE: &str = "its bases are too large";

/// Each base's hash and bytes, or the cause of its damage.
#[derive(Default)]
pub(crate) struct Bases(BTreeMap<Address, std::result::Result<(Hash, Vec<u8>), String>>);

pub(super) struct BasePlan {
    wanted: Vec<Want<()>>,
    /// The bases that are known to be damaged.
    bases: Bases,
}

impl Bases {
    pub(crate) fn of(&self, slot: &Slot) -> std::result::Result<Vec<Base<'_>>, String> {
        let base = |address| match self.0.get(address) {
            Some(Ok((hash, bytes))) => Ok(Base { hash: *hash, bytes }),
            Some(Err(cause)) => Err(format!("it is coded against damaged data: {cause}")),
            None => Err(format!("its base, {address}, was not read")),
        };
        let bases =
            slot.kin.bases().iter().map(base).collect::<std::result::Result<Vec<_>, _>>()?;
        // Another delta's list may have had them read.
        match bases.iter().map(|base| base.bytes.len()).sum() {
            ..=CHUNK_BYTES_MAX => Ok(bases),
            _ => Err(TOO_LARGE.into()),
        }
    }
}

impl Reader {
    /// How many of the first chunks have bases that fit in memory together, and those bases.
    pub(crate) fn bases_of_first<T>(&self, wants: &VecDeque<Want<T>>) -> Result<(usize, Bases)> {
        let (count, plan) = self.plan_bases(wants)?;
        Ok((count, self.fetch_bases(plan)?))
    }

    /// Like `bases_of_first`, but only plans the bases, and fetches none.
    pub(super) fn plan_bases<T>(&self, wants: &VecDeque<Want<T>>) -> Result<(usize, BasePlan)> {
        let (mut bases, mut wanted) = (Bases::default(), BTreeMap::new());
        let (mut count, mut bytes) = (0, 0);
        for want in wants {
            let addresses = want.slot.kin.bases();
            let is_new = addresses.iter().any(|address| !wanted.contains_key(address));
            if is_new && bytes >= self.group_bytes() {
                break;
            }
            count += 1;
            match catch_damage(self.base_slots(addresses))? {
                Ok(slots) => {
                    for (&address, slot) in addresses.iter().zip(slots) {
                        let size = slot.size as usize;
                        bytes += wanted.insert(address, slot).map_or(size, |_| 0);
                    }
                }
                Err(cause) => {
                    bases.0.extend(addresses.iter().map(|&address| (address, Err(cause.clone()))))
                }
            }
        }
        let mut wanted =
            Vec::from_iter(wanted.into_iter().map(|(address, slot)| Want::new(address, slot)));
        wanted.sort_by_key(|want| want.slot.place);
        Ok((count, BasePlan { wanted, bases }))
    }

    pub(super) fn fetch_bases(
        &self,
        BasePlan { mut wanted, mut bases }: BasePlan,
    ) -> Result<Bases> {
        if let Some(earlier) = self.earlier() {
            wanted.retain(|Want { address, slot, .. }| {
                let mut bytes = Vec::new();
                let is_here = earlier.read(None, slot, &mut bytes);
                if is_here {
                    bases.0.insert(*address, Ok((slot.hash, bytes)));
                }
                !is_here
            });
        }
        self.fetch(wanted, &mut |Want { address, slot, .. }, fetched| {
            bases.0.insert(address, fetched.map(|fetched| (slot.hash, fetched.chunk.into())));
            Ok(())
        })?;
        Ok(bases)
    }

    /// About how many bytes of bases are held at once for one job.
    pub(super) fn group_bytes(&self) -> usize {
        self.options().limits.read_bytes / 2
    }

    fn base_slots(&self, addresses: &[Address]) -> Result<Vec<Slot>> {
        let slots =
            addresses.iter().map(|&address| self.slot(address)).collect::<Result<Vec<_>>>()?;
        if slots.iter().any(Slot::is_delta) {
            return Err(Error::Damaged("a base is itself a delta".into()));
        }
        if slots.iter().map(|slot| slot.size as usize).sum::<usize>() > CHUNK_BYTES_MAX {
            return Err(Error::Damaged(TOO_LARGE.into()));
        }
        Ok(slots)
    }
}
