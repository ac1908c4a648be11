//! Reed-Solomon parity for one pack, which repairs flipped bits and lost sectors.
//!
//! The pack's sectors are dealt out in turn to stripes, so that a run of bad ones is spread over all
//! of them. A CRC of each sector says which are bad. A stripe of 1,024 sectors has 4 of parity, and
//! with the CRCs that is 0.49% of the pack. The shape follows from the pack's size alone, so the parity
//! has no header that could be lost.

use std::borrow::Cow;

use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};
use tender_storage::Bytes;

pub(crate) const SECTOR_BYTES: usize = 4096;
const STRIPE_SECTORS: usize = 1024;
const SECTORS_PER_SPARE: usize = 256;
const CRC_BYTES: usize = 4;

#[derive(Clone, Copy)]
struct ParityLayout {
    /// A sector's size, which is less than a whole sector only in a pack smaller than one.
    sector_bytes: usize,
    sectors: usize,
    stripes: usize,
    /// The sectors of parity in each stripe.
    spares: usize,
}

impl ParityLayout {
    fn of(pack_bytes: usize) -> Self {
        let sector_bytes = pack_bytes.next_multiple_of(2).clamp(2, SECTOR_BYTES);
        let sectors = pack_bytes.div_ceil(sector_bytes).max(1);
        let stripes = (sectors / STRIPE_SECTORS).max(1);
        let spares = (sectors.min(STRIPE_SECTORS) / SECTORS_PER_SPARE).max(1);
        Self { sector_bytes, sectors, stripes, spares }
    }

    fn spare_bytes(self) -> usize {
        self.stripes * self.spares * self.sector_bytes
    }

    fn size(self) -> usize {
        self.spare_bytes() + CRC_BYTES * (self.sectors + self.stripes * self.spares)
    }

    fn sectors_of(self, stripe: usize) -> impl ExactSizeIterator<Item = usize> + Clone {
        (stripe..self.sectors).step_by(self.stripes)
    }
}

/// The size of the parity for a pack of this size.
pub(crate) fn size(pack_bytes: u64) -> u64 {
    ParityLayout::of(pack_bytes as usize).size() as u64
}

/// The size of the parity, given the size of a pack and its parity together.
pub(crate) fn share_of(total_bytes: u64) -> u64 {
    let (mut fits, mut too_large) = (0, total_bytes);
    while too_large - fits > 1 {
        let pack_bytes = fits.midpoint(too_large);
        if size(pack_bytes) <= total_bytes - pack_bytes {
            fits = pack_bytes;
        } else {
            too_large = pack_bytes;
        }
    }
    total_bytes - fits
}

/// Cuts the parts into sectors. The last is filled with zeros. Only one that spans two parts is
/// copied.
fn sectors_in(parts: &[Bytes], sector_bytes: usize) -> Vec<Cow<'_, [u8]>> {
    let (mut sectors, mut begun) = (Vec::new(), Vec::new());
    for part in parts {
        let lacking = (sector_bytes - begun.len()) % sector_bytes;
        let (start, rest) = part.split_at(lacking.min(part.len()));
        begun.extend_from_slice(start);
        if begun.len() == sector_bytes {
            sectors.push(std::mem::take(&mut begun).into());
        }
        let whole = rest.chunks_exact(sector_bytes);
        begun.extend_from_slice(whole.remainder());
        sectors.extend(whole.map(Cow::from));
    }
    if !begun.is_empty() {
        begun.resize(sector_bytes, 0);
        sectors.push(begun.into());
    }
    sectors
}

/// The parity of a pack that is these parts, end to end.
pub(crate) fn encode(parts: &[Bytes]) -> Result<Bytes, reed_solomon_simd::Error> {
    let shape = ParityLayout::of(parts.iter().map(Bytes::len).sum());
    let sectors = sectors_in(parts, shape.sector_bytes);
    let (mut parity, mut crcs) = (Vec::with_capacity(shape.size()), vec![0; shape.sectors]);
    let most = shape.sectors_of(0).len();
    let mut encoder = ReedSolomonEncoder::new(most, shape.spares, shape.sector_bytes)?;
    for stripe in 0..shape.stripes {
        encoder.reset(shape.sectors_of(stripe).len(), shape.spares, shape.sector_bytes)?;
        for (at, sector) in sectors.iter().enumerate().skip(stripe).step_by(shape.stripes) {
            crcs[at] = crc32fast::hash(sector);
            encoder.add_original_shard(sector)?;
        }
        encoder.encode()?.recovery_iter().for_each(|spare| parity.extend_from_slice(spare));
    }
    crcs.extend(parity.chunks(shape.sector_bytes).map(crc32fast::hash));
    parity.extend(crcs.into_iter().flat_map(u32::to_le_bytes));
    Ok(parity.into())
}

/// Puts right what it can of a pack, which must have its true length. Returns whether it changed anything.
pub(crate) fn repair(pack: &mut Vec<u8>, parity: &[u8]) -> bool {
    let (length, shape) = (pack.len(), ParityLayout::of(pack.len()));
    if parity.len() != shape.size() {
        return false;
    }
    pack.resize(shape.sectors * shape.sector_bytes, 0);
    let repaired =
        (0..shape.stripes).filter(|&stripe| repair_stripe(pack, parity, shape, stripe).is_some());
    let has_changed = repaired.count() > 0;
    pack.truncate(length);
    has_changed
}

/// Repairs one stripe. `None` if the stripe is sound, or is past repair.
fn repair_stripe(pack: &mut [u8], parity: &[u8], shape: ParityLayout, stripe: usize) -> Option<()> {
    let (spares, crcs) = parity.split_at(shape.spare_bytes());
    let range = |at: usize| at * shape.sector_bytes..(at + 1) * shape.sector_bytes;
    let is_sound = |at: usize, bytes: &[u8]| {
        crcs[at * CRC_BYTES..][..CRC_BYTES] == crc32fast::hash(bytes).to_le_bytes()
    };
    let (sound, bad): (Vec<_>, Vec<_>) =
        shape.sectors_of(stripe).enumerate().partition(|&(_, at)| is_sound(at, &pack[range(at)]));
    if bad.is_empty() || bad.len() > shape.spares {
        return None;
    }
    let mut decoder =
        ReedSolomonDecoder::new(sound.len() + bad.len(), shape.spares, shape.sector_bytes).ok()?;
    for (index, at) in sound {
        decoder.add_original_shard(index, &pack[range(at)]).ok()?;
    }
    for (index, at) in (stripe * shape.spares..).take(shape.spares).enumerate() {
        if is_sound(shape.sectors + at, &spares[range(at)]) {
            decoder.add_recovery_shard(index, &spares[range(at)]).ok()?;
        }
    }
    let (decoded, mut has_changed) = (decoder.decode().ok()?, false);
    for (index, at) in bad {
        // If it was the CRC that was wrong, the sector comes out as it is.
        let sector = decoded.restored_original(index)?;
        has_changed |= *sector != pack[range(at)];
        pack[range(at)].copy_from_slice(sector);
    }
    has_changed.then_some(())
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, RngExt, SeedableRng};

    use super::*;

    const MIB: usize = 1 << 20;

    /// Random bytes, and their parity as it is made from parts of any length.
    fn pack_of(length: usize, dice: &mut SmallRng) -> (Vec<u8>, Vec<u8>) {
        let mut pack = vec![0; length];
        dice.fill_bytes(&mut pack);
        let (mut rest, mut parts) = (Bytes::from(pack.clone()), Vec::new());
        while !rest.is_empty() {
            let most = [100, 5000, MIB][dice.random_range(0..3)];
            parts.push(rest.split_to(dice.random_range(0..=most.min(rest.len()))));
        }
        (pack, encode(&parts).unwrap().into())
    }

    #[test]
    fn its_share_is_found_from_the_total() {
        for pack_bytes in [10, 4096, 4097, 70_001, 3_000_000, 20 << 20] {
            assert_eq!(share_of(pack_bytes + size(pack_bytes)), size(pack_bytes));
        }
    }

    #[test]
    fn any_one_sector_of_the_pack_or_of_its_parity_may_be_lost() {
        let dice = &mut SmallRng::seed_from_u64(1);
        for length in [9, 10, 4095, 4096, 4097, 70_001, MIB, 3 * MIB + 5, 9 * MIB - 1] {
            let (pack, parity) = pack_of(length, dice);
            assert_eq!(parity.len() as u64, size(length as u64));
            for round in 0..8 {
                let [mut hurt, mut spare] = [pack.clone(), parity.clone()];
                let victim = if round < 6 { &mut hurt } else { &mut spare };
                let at =
                    if round == 0 { victim.len() - 1 } else { dice.random_range(0..victim.len()) };
                let sector = victim.chunks_mut(SECTOR_BYTES).nth(at / SECTOR_BYTES).unwrap();
                if round % 2 == 0 {
                    sector[at % SECTOR_BYTES] ^= 4
                } else {
                    sector.fill(0)
                }
                assert_eq!(repair(&mut hurt, &spare), round < 6);
                assert!(hurt == pack, "{length} bytes, round {round}");
            }
        }
    }

    #[test]
    fn a_full_pack_outlives_twenty_bad_sectors_in_a_row_and_no_more() {
        let (pack, parity) = pack_of(20 * MIB + 12_345, &mut SmallRng::seed_from_u64(2));
        for (sectors, is_repaired) in [(20, true), (21, false)] {
            let mut hurt = pack.clone();
            hurt[77 * SECTOR_BYTES..][..sectors * SECTOR_BYTES].fill(0);
            repair(&mut hurt, &parity);
            assert_eq!(hurt == pack, is_repaired);
        }
    }

    #[test]
    fn it_takes_at_most_a_two_hundredth_of_a_pack_of_a_mebibyte_or_more() {
        assert!((MIB as u64..30 << 20).step_by(1021).all(|bytes| 200 * size(bytes) <= bytes));
    }
}
