//! From what becomes of each version to what becomes of each shelf, and whose action that is.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tender_policy::{Move, Stay};
use tender_pool::{ChunkSet, Ordinals, Pool, Result, Rework, Shelf, ShelfId, Version};

use crate::actions::Actions;
use crate::plan::ShelfStep;
use crate::weigh::{Decision, Layer, Scales};
use crate::{Figures, Heading, Terms, TidyPlan, Verb};

const COMPACTS: &str = "tidy.compact_above";

/// What a version is to the shelves that it needs, once the plan is done.
#[derive(Debug, Clone, Copy)]
pub(crate) enum ShelfClaim<'a> {
    Live(Resident<'a>),
    /// The version is already in the trash. `outlasts` is whether it stays longer than what is
    /// pruned now.
    Trashed {
        outlasts: bool,
    },
    /// The version is put in the trash by the action with this index.
    Pruned(usize),
    /// The version is ended by the action with this index.
    Gone(usize),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Resident<'a> {
    pub(crate) version: &'a Version,
    pub(crate) rank: usize,
    pub(crate) moved_by: Option<&'a Move>,
    pub(crate) used_in: u64,
    pub(crate) stay: Stay,
}

/// Who needs each chunk.
#[derive(Default)]
pub(crate) struct Demand<'a> {
    /// The chunks of live versions, by the rank of the tier that they are meant for.
    live: BTreeMap<usize, ChunkSet>,
    trashed: ChunkSet,
    /// What will still be in the trash when this plan's prunings leave it.
    trashed_longer: ChunkSet,
    notes: HashMap<ShelfId, ShelfRemark<'a>>,
}

#[derive(Default)]
struct ShelfRemark<'a> {
    /// For each tier, the first version that wants it, with the latest use and the longest stay of
    /// all that do. The first is the one that stored the chunks, and a move is listed under it.
    residents: Vec<Resident<'a>>,
    /// By tier and stay, what the versions that a rule moves need of the shelf.
    stays: BTreeMap<usize, BTreeMap<Stay, Ordinals>>,
    /// The last action that lets go of the shelf, which is credited with the freed space.
    gone: Option<usize>,
    pruned: Option<usize>,
}

/// A stay rounded down to whole days, so that a shelf which many versions need has few distinct
/// stays.
fn in_days(stay: Stay) -> Stay {
    match stay {
        Stay::For(time) => Stay::For(jiff::SignedDuration::from_hours(time.as_hours() / 24 * 24)),
        other => other,
    }
}

impl<'a> Demand<'a> {
    pub(crate) fn add(&mut self, part: ShelfClaim<'a>, needs: &ChunkSet) {
        match part {
            ShelfClaim::Live(resident) => self.live.entry(resident.rank).or_default().absorb(needs),
            ShelfClaim::Trashed { outlasts: true } => [&mut self.trashed, &mut self.trashed_longer]
                .into_iter()
                .for_each(|set| set.absorb(needs)),
            ShelfClaim::Trashed { .. } | ShelfClaim::Pruned(_) => self.trashed.absorb(needs),
            ShelfClaim::Gone(_) => {}
        }
        for (shelf, ordinals) in needs.shelves() {
            let note = self.notes.entry(shelf).or_default();
            if let ShelfClaim::Live(Resident { rank: rank @ 1.., stay, .. }) = part {
                let own = note.stays.entry(rank).or_default().entry(in_days(stay)).or_default();
                own.extend(ordinals.iter().cloned());
            }
            match part {
                ShelfClaim::Live(new) => {
                    match note.residents.iter_mut().find(|old| old.rank == new.rank) {
                        Some(old) => {
                            (old.used_in, old.stay) =
                                (old.used_in.max(new.used_in), old.stay.max(new.stay))
                        }
                        None => note.residents.push(new),
                    }
                }
                ShelfClaim::Pruned(action) => note.pruned = Some(action),
                ShelfClaim::Gone(action) => note.gone = Some(action),
                ShelfClaim::Trashed { .. } => {}
            }
        }
    }

    /// A shelf's layers, warmest first, so that a shared chunk stays as warm as its warmest user.
    /// The trash has no say.
    fn layers(&self, shelf: ShelfId, is_later: bool, trash: Stay) -> Vec<Layer<'_>> {
        let residents = self.notes.get(&shelf).map_or(&[][..], |note| &note.residents);
        let live = self.live.iter().filter_map(|(&rank, chunks)| {
            let Resident { used_in, stay, .. } =
                *residents.iter().find(|resident| resident.rank == rank)?;
            Some(Layer {
                ordinals: chunks.on(shelf)?,
                rank: (!is_later).then_some(rank),
                used_in,
                stay,
                by_stay: self.notes.get(&shelf).and_then(|note| note.stays.get(&rank)),
            })
        });
        let trashed = if is_later { &self.trashed_longer } else { &self.trashed }.on(shelf);
        live.chain(trashed.map(|ordinals| Layer {
            ordinals,
            rank: None,
            used_in: 0,
            stay: trash,
            by_stay: None,
        }))
        .collect()
    }
}

/// What becomes of a shelf that is not left alone.
enum ShelfOutcome {
    Released(Figures),
    Decided(Vec<Decision>),
    Unreadable(String),
}

pub(crate) struct Shelving<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) terms: &'a Terms,
    pub(crate) scales: &'a Scales<'a>,
    pub(crate) demand: &'a Demand<'a>,
}

impl Shelving<'_> {
    /// Plans what becomes of each shelf. With `is_narrow`, only the shelves of the versions that
    /// end are looked at.
    pub(crate) fn plan(
        &self,
        is_spared: &dyn Fn(&ShelfId) -> bool,
        is_narrow: bool,
        plan: &mut TidyPlan,
        actions: &mut Actions,
    ) -> Result<()> {
        let state = plan.state.clone();
        let note = |shelf: &Shelf| self.demand.notes.get(&shelf.id);
        let shelves = state.shelves.values().filter(|shelf| {
            !is_spared(&shelf.id)
                && (!is_narrow || note(shelf).is_some_and(|note| note.gone.is_some()))
        });
        let mut so_far = HashMap::new();
        self.each(shelves, false, |shelf, outcome| {
            let freed = self.record(shelf, outcome, plan, actions);
            so_far.extend(note(shelf).and_then(|note| note.pruned).map(|_| (shelf.id, freed)));
        })?;
        let awaited = state.shelves.values().filter(|shelf| {
            !is_narrow
                && !is_spared(&shelf.id)
                && note(shelf).is_some_and(|note| note.pruned.is_some())
        });
        self.each(awaited, true, |shelf, outcome| {
            let mut later = Figures::default();
            match outcome {
                ShelfOutcome::Released(figures) => later = figures,
                ShelfOutcome::Decided(decisions) => decisions
                    .iter()
                    .filter(|one| one.route.is_ok())
                    .for_each(|one| later.add(&one.figures)),
                ShelfOutcome::Unreadable(_) => {}
            }
            if let Some(action) = note(shelf).and_then(|note| note.pruned) {
                actions.all[action]
                    .figures
                    .add(&later.beyond(&so_far.remove(&shelf.id).unwrap_or_default()));
            }
        })?;
        // A delta is checked against its base as it moves, so it goes first.
        plan.rework.sort_by_key(|ShelfStep { rework, .. }| {
            (rework.shelf.deltas == 0, std::cmp::Reverse(rework.shelf.id))
        });
        Ok(())
    }

    /// Gives each shelf's outcome to `visit`. Shelves whose tables must be read are done several at
    /// a time.
    fn each<'s>(
        &self,
        shelves: impl Iterator<Item = &'s Arc<Shelf>>,
        is_later: bool,
        mut visit: impl FnMut(&Arc<Shelf>, ShelfOutcome),
    ) -> Result<()> {
        let decide = |shelf: &Shelf, layers: &[Layer<'_>]| {
            Result::Ok(
                self.scales
                    .decide(shelf, layers)?
                    .map_or_else(ShelfOutcome::Unreadable, ShelfOutcome::Decided),
            )
        };
        let (mut slow, trash) = (Vec::new(), Stay::For(self.terms.settings.trash.keep));
        for shelf in shelves {
            match self.demand.layers(shelf.id, is_later, trash) {
                layers if layers.is_empty() => {
                    visit(shelf, ShelfOutcome::Released(self.scales.releasing(shelf)))
                }
                layers if self.scales.is_settled(shelf, &layers) => {}
                layers if self.scales.reads_table(shelf, &layers) => slow.push((shelf, layers)),
                layers => visit(shelf, decide(shelf, &layers)?),
            }
        }
        self.pool.for_each(
            slow,
            |(shelf, layers)| Ok((shelf, decide(shelf, &layers)?)),
            |(shelf, outcome)| {
                visit(shelf, outcome);
                Ok(())
            },
        )
    }

    /// Adds a shelf's outcome to the plan, and returns what it frees without moving.
    fn record(
        &self,
        shelf: &Arc<Shelf>,
        outcome: ShelfOutcome,
        plan: &mut TidyPlan,
        actions: &mut Actions,
    ) -> Figures {
        let (note, mut freed) = (self.demand.notes.get(&shelf.id), Figures::default());
        let mut credit = |verb, rule, figures: &Figures, actions: &mut Actions| {
            freed.add(figures);
            match note.and_then(|note| note.gone) {
                Some(action) => actions.all[action].figures.add(figures),
                None => actions.credit(Heading::of_packs(verb, rule), figures),
            }
        };
        match outcome {
            ShelfOutcome::Released(figures) => {
                plan.release.push(shelf.clone());
                plan.released.add(&figures);
                credit(Verb::Release, "no version needs them", &figures, actions);
            }
            ShelfOutcome::Unreadable(cause) => {
                plan.warnings.push(format!("shelf {} is left as it is: {cause}", shelf.id.0))
            }
            ShelfOutcome::Decided(decisions) => {
                let (mut routes, mut copied_bytes, mut is_move) = (Vec::new(), 0, false);
                for Decision { route, moved, figures } in decisions {
                    let declined = route.as_ref().err().copied();
                    match (moved.last(), declined) {
                        (Some(&(layer, to)), _) => {
                            let mut residents =
                                Vec::from_iter(note.iter().flat_map(|note| &note.residents));
                            residents.sort_by_key(|resident| resident.rank);
                            let Some(resident) = residents.get(layer) else { continue };
                            let action = actions.list(
                                Heading { declined, ..self.heading(resident, to) },
                                resident.version,
                            );
                            actions.all[action].figures.add(&figures);
                        }
                        (None, Some(_)) => actions.credit(
                            Heading { declined, ..Heading::of_packs(Verb::Compact, COMPACTS) },
                            &figures,
                        ),
                        (None, None) => {
                            plan.compacted.add(&figures);
                            credit(Verb::Compact, COMPACTS, &figures, actions);
                        }
                    }
                    copied_bytes += if route.is_ok() { figures.copied_bytes } else { 0 };
                    is_move |= route.is_ok() && !moved.is_empty();
                    routes.extend(route.ok());
                }
                plan.rework.extend((!routes.is_empty()).then(|| ShelfStep {
                    rework: Rework { shelf: shelf.clone(), routes },
                    copied_bytes,
                    is_move,
                }));
            }
        }
        freed
    }

    fn heading(&self, resident: &Resident<'_>, to: usize) -> Heading {
        let rule = resident.moved_by.map_or("no move is due".into(), Move::conditions);
        Heading {
            to: Some(self.terms.tariff.tiers()[to].tier.clone()),
            ..Heading::of(Verb::Move, resident.version, &rule.into())
        }
    }
}
