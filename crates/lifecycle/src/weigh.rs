//! What to do with one shelf's packs, given who needs its chunks, and whether that is worth its fees.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use tender_cost::{Change, Decimal, Objects, Price, Side};
use tender_policy::Stay;
use tender_pool::{ObjectId, Ordinals, PackSpan, PackUse, Pool, Result, Route, Shelf, State};
use tender_storage::{AfterDelete, Warmth};

use crate::ages::Ages;
use crate::{Figures, Terms};

const NEVER: &str = "it would never repay its fees";
const TOO_SLOW: &str = "it would not repay its fees within tidy.pay_back_within";
const TOO_BRIEF: &str = "a rule will prune it, or move it on, before it repays its fees";
const KEPT: &str = "the bucket keeps what is deleted, so a copy would only add to the bill";
const FROZEN: &str = "it is in an archive; `tender thaw` it first";

/// Chunks that some versions need, unless an earlier layer has them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub(crate) ordinals: &'a Ordinals,
    /// The rank of the tier that the chunks are meant for. `None` leaves them where they are.
    pub(crate) rank: Option<usize>,
    /// The last entry that used a version which needs these chunks.
    pub(crate) used_in: u64,
    /// The longest stay of the versions that need these chunks.
    pub(crate) stay: Stay,
    /// What the versions of each stay need, if they are meant for a colder tier.
    pub(crate) by_stay: Option<&'a BTreeMap<Stay, Ordinals>>,
}

/// Packs that are treated alike.
#[derive(Debug)]
pub(crate) struct Decision {
    /// Where the packs go, or why that is declined.
    pub(crate) route: std::result::Result<Route, &'static str>,
    /// The layers that change tiers, each with where it goes. Empty for a compaction.
    pub(crate) moved: Vec<(usize, usize)>,
    pub(crate) figures: Figures,
}

/// Packs on one tier.
#[derive(Debug, Clone)]
struct Lot {
    /// The packs. `None` means all of the shelf's.
    packs: Option<BTreeSet<ObjectId>>,
    /// The pack that was written last.
    newest: ObjectId,
    rank: usize,
    objects: Objects,
    /// How many of the packs' bytes are parity.
    parity_bytes: u64,
    /// The bytes that each layer needs, without parity.
    needed_bytes: Vec<u64>,
    dead_table_bytes: u64,
}

pub(crate) struct Scales<'a> {
    pool: &'a Pool,
    terms: &'a Terms,
    ages: &'a Ages,
    /// Each tier's price, by rank, at the volume that the tier holds.
    prices: Vec<Price>,
    /// Whether each tier, by rank, can be read and written from here.
    reachable: Vec<bool>,
    /// Whether any rule moves data to each tier, by rank. A tier that no rule moves to is being
    /// emptied.
    wanted: Vec<bool>,
}

impl<'a> Scales<'a> {
    pub(crate) fn new(
        pool: &'a Pool,
        state: &State,
        terms: &'a Terms,
        ages: &'a Ages,
        is_reachable: impl Fn(&str) -> bool,
    ) -> Self {
        let (tariff, tiers) = (&terms.tariff, terms.tariff.tiers());
        let (mut held, mut wanted) = (vec![0u64; tiers.len()], vec![false; tiers.len()]);
        for span in state.shelves.values().flat_map(|shelf| &shelf.packs) {
            let held = &mut held[tariff.rank(&span.tier)];
            *held = held.saturating_add(span.bytes);
        }
        terms
            .settings
            .rules()
            .flat_map(|rule| &rule.moves)
            .for_each(|each| wanted[tariff.rank(each.to.as_ref())] = true);
        let prices =
            tiers.iter().zip(held).map(|(priced, held)| match priced.price.at_volume(held) {
                price if priced.is_assumed => price.without_fees(),
                _ if priced.tier == tender_policy::HOME => priced.price.saved_at(held),
                price => price,
            });
        let reachable = tiers.iter().map(|priced| is_reachable(&priced.tier)).collect();
        Self { pool, terms, ages, prices: prices.collect(), reachable, wanted }
    }

    /// The figures for deleting objects from a tier, `age` after they were written.
    pub(crate) fn deleting(&self, rank: usize, objects: Objects, age: SignedDuration) -> Figures {
        let price = &self.prices[rank];
        let mut figures = Figures {
            freed_bytes: signed(objects.bytes),
            fees: price.of_removal(objects, age, self.ages.now),
            saving_per_month: price.per_month(objects),
            tiers: [(rank, -signed(objects.bytes))].into(),
            ..Figures::default()
        };
        figures.add(&self.kept_by_bucket(rank, objects));
        figures
    }

    /// The figures for freeing tables and the like, which are on the home tier. Negative `bytes`
    /// are added.
    pub(crate) fn freeing_at_home(&self, bytes: i64) -> Figures {
        let objects = Objects { count: 0, bytes: bytes.unsigned_abs() };
        let mut figures = Figures {
            freed_bytes: bytes,
            saving_per_month: self.prices[0].per_month(objects) * Decimal::from(bytes.signum()),
            tiers: [(0, bytes.saturating_neg())].into(),
            ..Figures::default()
        };
        if bytes > 0 {
            figures.add(&self.kept_by_bucket(0, objects));
        }
        figures
    }

    fn after_delete(&self, rank: usize) -> AfterDelete {
        let tier = &self.terms.tariff.tiers()[rank].tier;
        self.terms.after_delete.get(tier).copied().unwrap_or_default()
    }

    /// What versioning or soft delete takes back of the figures for deleting some objects.
    fn kept_by_bucket(&self, rank: usize, objects: Objects) -> Figures {
        let (bytes, monthly) = (signed(objects.bytes), self.prices[rank].per_month(objects));
        let kept = Figures { freed_bytes: -bytes, kept_bytes: bytes, ..Figures::default() };
        match self.after_delete(rank) {
            AfterDelete::Gone => Figures::default(),
            AfterDelete::KeptDays(days) => {
                Figures { fees: monthly.saturating_mul(days.into()) / Decimal::from(30), ..kept }
            }
            AfterDelete::KeptForGood => {
                Figures { saving_per_month: -monthly, tiers: [(rank, bytes)].into(), ..kept }
            }
        }
    }

    pub(crate) fn releasing(&self, shelf: &Shelf) -> Figures {
        let mut figures = self.freeing_at_home(signed(shelf.table.bytes.saturating_mul(2)));
        for span in &shelf.packs {
            let (copies, age) = (shelf.pack_copies(), self.ages.of(span.first.lease.0));
            let objects = Objects {
                count: u64::from(span.count) * copies,
                bytes: span.bytes.saturating_mul(copies),
            };
            figures.add(&Figures {
                packs: span.count.into(),
                ..self.deleting(self.terms.tariff.rank(&span.tier), objects, age)
            });
        }
        figures
    }

    /// Whether all of a shelf is needed, where it is.
    pub(crate) fn is_settled(&self, shelf: &Shelf, layers: &[Layer<'_>]) -> bool {
        let stays = |layer: &Layer<'_>| {
            shelf.pages
                || layer.rank.is_none_or(|rank| {
                    shelf.packs.iter().all(|span| self.terms.tariff.rank(&span.tier) == rank)
                })
        };
        let count =
            |ordinals: &Ordinals| ordinals.iter().map(ExactSizeIterator::len).sum::<usize>();
        let needed = match layers {
            [first, ..] if count(first.ordinals) >= shelf.held as usize => return stays(first),
            [_] => return false,
            _ => count(&layers.iter().flat_map(|layer| layer.ordinals.iter().cloned()).collect()),
        };
        needed >= shelf.held as usize && layers.iter().all(stays)
    }

    /// Whether [`Self::decide`] will need a table. It does not for a shelf that moves as one.
    pub(crate) fn reads_table(&self, shelf: &Shelf, layers: &[Layer<'_>]) -> bool {
        let whole = |layer: &Layer<'_>| {
            layer.ordinals.iter().map(ExactSizeIterator::len).sum::<usize>() >= shelf.held as usize
        };
        !(layers.first().is_some_and(whole) && shelf.only_tier().is_some())
    }

    /// Decides what to do with a shelf's packs. The inner error says why its table is unreadable.
    pub(crate) fn decide(
        &self,
        shelf: &Shelf,
        layers: &[Layer<'_>],
    ) -> Result<std::result::Result<Vec<Decision>, String>> {
        let lots = match self.lots(shelf, layers)? {
            Ok(lots) => lots,
            Err(cause) => return Ok(Err(cause)),
        };
        let (mut moving, mut sparse, mut decisions) =
            (BTreeMap::<_, Vec<Lot>>::new(), Vec::new(), Vec::new());
        for lot in lots {
            let bound =
                Vec::from_iter(layers.iter().map(|layer| self.destination(shelf, layer, &lot)));
            if self.should_move(&lot, &bound) {
                moving.entry((lot.rank, bound)).or_default().push(lot)
            } else {
                sparse.push(lot)
            }
        }
        for ((_, bound), lots) in moving {
            let Some(lot) = lots.iter().cloned().reduce(Lot::join) else { continue };
            let decision = self.weigh(shelf, layers, lot, &bound)?;
            sparse.extend(lots.into_iter().filter(|_| decision.route.is_err()));
            decisions.push(decision);
        }
        let mut rewritten = BTreeMap::<_, Vec<Lot>>::new();
        for lot in sparse {
            let needed = lot.needed_bytes.iter().sum();
            let can_read =
                self.reachable[lot.rank] && !self.terms.tariff.tiers()[lot.rank].is_archive;
            if lot.packs.is_some()
                && (needed == 0 || can_read)
                && self.terms.settings.tidy.should_compact(lot.pack_bytes(), needed)
            {
                rewritten.entry((lot.rank, needed == 0)).or_default().push(lot);
            }
        }
        for lot in rewritten.into_values().filter_map(|lots| lots.into_iter().reduce(Lot::join)) {
            let bound = vec![lot.rank; layers.len()];
            decisions.push(self.weigh(shelf, layers, lot, &bound)?);
        }
        Ok(Ok(decisions))
    }

    fn lots(
        &self,
        shelf: &Shelf,
        layers: &[Layer<'_>],
    ) -> Result<std::result::Result<Vec<Lot>, String>> {
        let rank = |tier: &str| self.terms.tariff.rank(tier);
        if let Some(last) = shelf.packs.last().filter(|_| !self.reads_table(shelf, layers)) {
            let (mut objects, mut needed_bytes) = (Objects::default(), vec![0; layers.len()]);
            shelf.packs.iter().for_each(|span| {
                objects += Objects { count: span.count.into(), bytes: span.bytes }
            });
            let parity_bytes = shelf.packs.iter().map(PackSpan::parity_bytes).sum();
            needed_bytes[0] = objects.bytes.saturating_sub(parity_bytes);
            return Ok(Ok(vec![Lot {
                packs: None,
                newest: last.first,
                rank: rank(&last.tier),
                objects,
                parity_bytes,
                needed_bytes,
                dead_table_bytes: 0,
            }]));
        }
        let lot =
            |PackUse { pack, tier, bytes, parity_bytes, needed_bytes, dead_table_bytes }| Lot {
                packs: Some([pack].into()),
                newest: pack,
                rank: rank(&tier),
                objects: Objects { count: 1, bytes },
                parity_bytes,
                needed_bytes,
                dead_table_bytes,
            };
        let uses = self
            .pool
            .pack_use(shelf, &Vec::from_iter(layers.iter().map(|layer| layer.ordinals)))?;
        Ok(uses.map(|uses| uses.into_iter().map(lot).collect()))
    }

    /// The rank of the tier that a layer goes to. Data comes back up only if it has been used since
    /// it went down, or its tier is being emptied. A rule that is merely put off would otherwise
    /// pay for two more moves.
    fn destination(&self, shelf: &Shelf, layer: &Layer<'_>, lot: &Lot) -> usize {
        let may_go = |rank: &usize| {
            let is_called_for =
                *rank > lot.rank || layer.used_in > lot.newest.lease.0 || !self.wanted[lot.rank];
            is_called_for && !shelf.pages && self.reachable[*rank] && self.reachable[lot.rank]
        };
        layer.rank.filter(may_go).unwrap_or(lot.rank)
    }

    /// Whether to move some packs. A pack is split to move some of it down only if it would be
    /// compacted for losing as much.
    fn should_move(&self, lot: &Lot, bound: &[usize]) -> bool {
        let bytes = |way| {
            lot.needed_bytes
                .iter()
                .zip(bound)
                .filter(|(_, to)| (**to).cmp(&lot.rank) == way)
                .map(|(bytes, _)| bytes)
                .sum::<u64>()
        };
        let [up, staying, down] =
            [std::cmp::Ordering::Less, std::cmp::Ordering::Equal, std::cmp::Ordering::Greater]
                .map(bytes);
        up > 0 || down > 0 && self.terms.settings.tidy.should_compact(lot.pack_bytes(), staying)
    }

    /// How long half of a layer's bytes stay. A checkpoint that is about to be pruned may share a
    /// small file with one that is kept for good.
    fn usual_stay(&self, shelf: &Shelf, layer: &Layer<'_>) -> Result<Stay> {
        let is_mixed = |stays: &&BTreeMap<Stay, _>| {
            stays.len() > 1 && stays.keys().next() < Some(&Stay::Unknown)
        };
        let Some(stays) = layer.by_stay.filter(is_mixed) else { return Ok(layer.stay) };
        let Ok(packs) = self.pool.pack_use(shelf, &Vec::from_iter(stays.values().rev()))? else {
            return Ok(layer.stay);
        };
        let bytes = |at: usize| packs.iter().map(|pack| pack.needed_bytes[at]).sum::<u64>();
        let (all, mut staying) = ((0..stays.len()).map(bytes).sum::<u64>(), 0);
        let usual = stays.keys().rev().enumerate().find(|(at, _)| {
            staying += bytes(*at);
            2 * staying >= all
        });
        Ok(usual.map_or(layer.stay, |(_, stay)| *stay))
    }

    fn weigh(
        &self,
        shelf: &Shelf,
        layers: &[Layer<'_>],
        lot: Lot,
        bound: &[usize],
    ) -> Result<Decision> {
        let (tiers, now, copies) = (self.terms.tariff.tiers(), self.ages.now, shelf.pack_copies());
        let used = || (0..layers.len()).filter(|&layer| lot.needed_bytes[layer] > 0);
        let moved = Vec::from_iter(
            used().map(|layer| (layer, bound[layer])).filter(|(_, to)| *to != lot.rank),
        );
        let mut copied = BTreeMap::<usize, u64>::new();
        used()
            .for_each(|layer| *copied.entry(bound[layer]).or_default() += lot.needed_bytes[layer]);
        for (&rank, bytes) in &mut copied {
            *bytes = self.pool.bytes_with_parity(&tiers[rank].tier, *bytes);
        }
        let pack_bytes = self.pool.options().limits.pack_bytes as u64;
        let side = |rank: usize, Objects { count, bytes }| Side {
            price: &self.prices[rank],
            objects: Objects { count: count * copies, bytes: bytes.saturating_mul(copies) },
        };
        let changed = used().filter(|&layer| moved.is_empty() || bound[layer] != lot.rank);
        let stay_of = |at: usize| {
            if moved.is_empty() { Ok(layers[at].stay) } else { self.usual_stay(shelf, &layers[at]) }
        };
        let stay = match changed.map(stay_of).collect::<Result<Vec<_>>>()?.into_iter().max() {
            Some(Stay::For(stay)) => Some(stay),
            _ => None,
        };
        let change = Change {
            home: Some(&self.prices[0]),
            old: side(lot.rank, lot.objects),
            age: self.ages.of(lot.newest.lease.0),
            new: copied
                .iter()
                .map(|(&rank, &bytes)| {
                    side(rank, Objects { count: bytes.div_ceil(pack_bytes), bytes })
                })
                .collect(),
            stay,
        };
        let (worth, copied_bytes) = (change.worth(now), copied.values().sum::<u64>());
        let mut figures = Figures {
            packs: lot.objects.count,
            copied_bytes,
            moved_bytes: moved.iter().map(|(layer, _)| lot.needed_bytes[*layer]).sum(),
            freed_bytes: signed(
                lot.objects.bytes.saturating_sub(copied_bytes).saturating_mul(copies),
            ),
            fees: worth.fees,
            saving_per_month: worth.saving_per_month,
            break_even: worth.break_even.filter(|_| worth.fees > Decimal::ZERO && copied_bytes > 0),
            tiers: [(lot.rank, -signed(lot.objects.bytes.saturating_mul(copies)))].into(),
            ..Figures::default()
        };
        copied
            .iter()
            .for_each(|(to, bytes)| figures.grow(*to, signed(bytes.saturating_mul(copies))));
        figures.add(&self.freeing_at_home(signed(lot.dead_table_bytes)));
        figures.add(&self.kept_by_bucket(lot.rank, side(lot.rank, lot.objects).objects));

        // Going up is for speed, and a price that is only assumed is no ground to refuse anything.
        let is_for_saving = copied_bytes > 0 && moved.iter().all(|(_, to)| *to > lot.rank);
        let is_optional = is_for_saving && !tiers[lot.rank].is_assumed;
        let payback = worth.break_even.map(|date| date.duration_since(now));
        let declined = match payback {
            _ if copied_bytes > 0
                && tiers[lot.rank].is_archive
                && self.pool.warmth(&tiers[lot.rank].tier, lot.newest)? != Warmth::Readable =>
            {
                Some(FROZEN)
            }
            _ if is_for_saving && self.after_delete(lot.rank) == AfterDelete::KeptForGood => {
                Some(KEPT)
            }
            _ if !is_optional
                || worth.fees.is_zero() && worth.saving_per_month >= Decimal::ZERO =>
            {
                None
            }
            None => Some(NEVER),
            Some(payback) if stay.is_some_and(|stay| payback > stay) => Some(TOO_BRIEF),
            Some(payback) => {
                (payback > self.terms.settings.tidy.pay_back_within).then_some(TOO_SLOW)
            }
        };
        let kept = layers
            .iter()
            .zip(bound)
            .map(|(layer, &to)| (tiers[to].tier.clone(), layer.ordinals.clone()));
        Ok(Decision {
            route: declined
                .map_or_else(|| Ok(Route { packs: lot.packs, kept: kept.collect() }), Err),
            moved,
            figures,
        })
    }
}

impl Lot {
    fn pack_bytes(&self) -> u64 {
        self.objects.bytes.saturating_sub(self.parity_bytes)
    }

    fn join(mut self, other: Self) -> Self {
        self.packs.iter_mut().for_each(|packs| packs.extend(other.packs.iter().flatten()));
        self.newest = self.newest.max(other.newest);
        self.objects += other.objects;
        self.parity_bytes += other.parity_bytes;
        self.needed_bytes.iter_mut().zip(other.needed_bytes).for_each(|(own, more)| *own += more);
        self.dead_table_bytes += other.dead_table_bytes;
        self
    }
}

pub(crate) fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}
