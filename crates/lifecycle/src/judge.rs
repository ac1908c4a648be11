//! What the rules make of the live versions of one state. It reads nothing from the pool, so it
//! can be asked again about the very state that an entry will follow.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::SignedDuration;
use tender_policy::{Candidate, Expire, Fate, Keep, Move, Retention, Rule, Standing, Stay};
use tender_pool::{Held, Kind, Name, State, Version};

use crate::Terms;
use crate::ages::Ages;
use crate::pins::{Pin, Pins};

const SUPERSEDED: &str = "superseded snapshot";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Verdict {
    Keep,
    /// Each with the rule behind it.
    Prune(Arc<str>),
    Strip(Arc<str>),
    /// Its old files go, if it has any.
    Trim(Arc<str>),
}

#[derive(Debug)]
pub(crate) struct Judged<'a> {
    pub(crate) held: &'a Held,
    pub(crate) verdict: Verdict,
    pub(crate) fate: Fate,
    /// The coldest that is due.
    pub(crate) moved_by: Option<&'a Move>,
    /// How soon a colder one will be.
    moves_on_in: Option<SignedDuration>,
}

pub(crate) struct Judge<'a> {
    pub(crate) state: &'a State,
    pub(crate) terms: &'a Terms,
    pub(crate) ages: &'a Ages,
    pub(crate) pins: Pins<'a>,
}

/// Versions that one rule counts together: their kind, their run and their lineage.
pub(crate) type Line<'a> = (&'static str, Option<&'a Name>, u32);

pub(crate) fn line_of(version: &Version) -> Line<'_> {
    let lineage = version.checkpoint.as_ref().map_or(1, |record| record.lineage);
    (version.kind.as_str(), version.capture.as_ref().map(|capture| &capture.run), lineage)
}

impl<'a> Judge<'a> {
    pub(crate) fn new(state: &'a State, terms: &'a Terms, ages: &'a Ages) -> Self {
        Self { state, terms, ages, pins: Pins::of(state) }
    }

    pub(crate) fn rules(&self, name: &Name, kind: &str) -> impl Iterator<Item = &'a Rule> {
        self.terms
            .settings
            .rules()
            .filter(move |rule| rule.matches_kind(kind) && rule.matches_name(name.as_str()))
    }

    pub(crate) fn retention(&self, name: &Name, (kind, run, _): Line<'_>) -> Retention {
        let attempt = run
            .filter(|_| kind == Kind::Checkpoint.as_str())
            .and_then(|run| self.pins.last_attempt(run));
        // A rule that this Tender cannot read may keep anything.
        let own = |text: Option<&String>| text?.parse::<Keep>().or_else(|_| "all".parse()).ok();
        let keep = own(attempt.and_then(|attempt| attempt.keep.as_ref()));
        let optimizer = own(attempt.and_then(|attempt| attempt.keep_optimizer.as_ref()));
        let rules = Vec::from_iter(self.rules(name, kind));
        Retention {
            keep: Keep::union(keep.iter().chain(rules.iter().flat_map(|rule| &rule.keep))),
            keep_optimizer: Keep::union(
                optimizer.iter().chain(rules.iter().flat_map(|rule| &rule.keep_optimizer)),
            ),
        }
    }

    pub(crate) fn expiries(&self, output: &Name) -> Vec<&'a Expire> {
        self.rules(output, Kind::Artifact.as_str()).flat_map(|rule| &rule.expire).collect()
    }

    pub(crate) fn candidate(&self, held: &'a Held, pin: Option<&Pin>) -> Candidate<'a> {
        let (version, record) = (&held.version, held.version.checkpoint.as_ref());
        Candidate {
            step: version.step,
            saved: record.and_then(|record| record.written).unwrap_or(version.time),
            age: self.ages.of(held.stored_in),
            is_resumable: version.is_resumable(),
            nonfinite: version.nonfinite.map(|count| [count.nans, count.total()]),
            metrics: record.map(|record| &record.metrics),
            pinned: pin.map(|pin| pin.stay),
        }
    }

    /// Each live version of a name, oldest first in each line. `doubt` is told where a rule cannot judge.
    pub(crate) fn name(&self, name: &Name, mut doubt: impl FnMut(String)) -> Vec<Judged<'a>> {
        let Some(history) = self.state.names.get(name) else { return Vec::new() };
        let live =
            Vec::from_iter(history.in_order().into_iter().filter(|held| held.trashed_in.is_none()));
        let (pins, mut lines, mut judged) =
            (self.pins.within(name, history, &live), BTreeMap::<_, Vec<_>>::new(), Vec::new());
        live.iter().for_each(|&held| lines.entry(line_of(&held.version)).or_default().push(held));
        for (line @ (kind, run, lineage), members) in lines {
            // What a rule left of a version that has been undeleted is not counted beside it.
            let places =
                Vec::from_iter(members.chunk_by(|a, b| a.version.place() == b.version.place()));
            let pin_of = |held: &Held| pins.get(&held.version.number);
            let counted = |place: &[&'a Held]| place[place.len() - 1];
            let candidates = Vec::from_iter(
                places.iter().map(|place| self.candidate(counted(place), pin_of(counted(place)))),
            );
            let retention = self.retention(name, line);
            let is_growing = run.is_some_and(|run| {
                self.pins.is_open(run)
                    && self.pins.last_attempt(run).is_some_and(|last| last.lineage == lineage)
            });
            if kind == Kind::Checkpoint.as_str() {
                retention.doubt(&candidates).into_iter().for_each(&mut doubt);
            }
            let [keep, optimizer] =
                [("keep", &retention.keep), ("keep_optimizer", &retention.keep_optimizer)].map(
                    |(key, rule)| {
                        Arc::<str>::from(
                            rule.as_ref().map(|rule| format!("{key} {rule}")).unwrap_or_default(),
                        )
                    },
                );
            let moves = Vec::from_iter(self.rules(name, kind).flat_map(|rule| &rule.moves));
            let first = judged.len();
            for (place, fate) in places.iter().zip(retention.fates(&candidates, is_growing)) {
                let verdict = match fate {
                    Fate { weights: None, .. } => Verdict::Prune(keep.clone()),
                    Fate { optimizer: None, .. } if place.len() > 1 => {
                        Verdict::Prune(optimizer.clone())
                    }
                    Fate { optimizer: None, .. } => Verdict::Strip(optimizer.clone()),
                    _ => Verdict::Keep,
                };
                for &held in *place {
                    let may_move = !pin_of(held).is_some_and(|pin| pin.is_warm);
                    let (moved_by, moves_on_in) =
                        self.due(held, if may_move { &moves } else { &[] });
                    let verdict = if std::ptr::eq(held, counted(place)) {
                        verdict.clone()
                    } else {
                        Verdict::Keep
                    };
                    judged.push(Judged { held, verdict, fate, moved_by, moves_on_in });
                }
            }
            if let Some(run) = run.filter(|_| kind == Kind::Artifact.as_str()) {
                self.judge_output(name, run, &mut judged[first..], |held| pin_of(held).is_some());
            }
        }
        judged
    }

    /// Under any rule, an attempt's snapshots of its output give way to its last.
    pub(crate) fn drops_snapshots(&self, output: &Name, run: &Name) -> bool {
        let keeps_all =
            |name, kind: Kind| self.retention(name, (kind.as_str(), Some(run), 1)).keeps_all();
        !(self.expiries(output).is_empty()
            && keeps_all(output, Kind::Artifact)
            && keeps_all(run, Kind::Checkpoint))
    }

    fn judge_output(
        &self,
        name: &Name,
        run: &Name,

        judged: &mut [Judged<'a>],
        is_pinned: impl Fn(&Held) -> bool,
    ) {
        let expiries = self.expiries(name);
        let has_rule = self.drops_snapshots(name, run);
        let rule = Vec::from_iter(expiries.iter().map(|expiry| expiry.describe())).join(", ");
        let (superseded, rule) =
            (Arc::<str>::from(SUPERSEDED), Arc::<str>::from(format!("expire {rule}")));
        let mut later = None;
        for one in judged.iter_mut().rev() {
            let capture = one.held.version.capture.as_ref();
            // The job still has the files of the newest, and its next snapshot would bring them back.
            let is_current = later.is_none() && self.pins.is_open(run);
            let is_superseded =
                capture.zip(later).is_some_and(|(own, later): (_, &tender_pool::Capture)| {
                    own.attempt == later.attempt && own.number < later.number
                });
            match one.verdict {
                _ if is_pinned(one.held) => {}
                Verdict::Keep if has_rule && is_superseded => {
                    one.verdict = Verdict::Prune(superseded.clone())
                }
                Verdict::Keep if !expiries.is_empty() && !is_current => {
                    one.verdict = Verdict::Trim(rule.clone())
                }
                _ => {}
            }
            if !is_superseded {
                later = capture;
            }
        }
    }

    /// The coldest move that is due, and how long it is until age alone makes a colder one so.
    fn due(&self, held: &Held, moves: &[&'a Move]) -> (Option<&'a Move>, Option<SignedDuration>) {
        if moves.is_empty() {
            return (None, None);
        }
        let standing = Standing {
            age: self.ages.of(held.stored_in),
            // Nothing is known of the reads before they were recorded.
            unread_for: self.ages.of(held.used_in.max(self.state.reads_since.unwrap_or(u64::MAX))),
            is_finished: held
                .version
                .capture
                .as_ref()
                .is_some_and(|capture| self.pins.is_finished(&capture.run)),
        };
        let rank = |each: &&Move| self.terms.tariff.rank(each.to.as_ref());
        let due = moves.iter().copied().filter(|each| each.is_due(standing)).max_by_key(rank);
        let colder = moves.iter().filter(|each| Some(rank(each)) > due.as_ref().map(rank));
        let awaited =
            colder.filter(|each| each.is_due(Standing { age: SignedDuration::MAX, ..standing }));
        (due, awaited.filter_map(|each| Some(each.after?.saturating_sub(standing.age))).min())
    }
}

impl Judged<'_> {
    /// On the tier that it is meant for.
    pub(crate) fn stay(&self) -> Stay {
        self.fate
            .weights
            .unwrap_or(Stay::Unknown)
            .min(self.moves_on_in.map_or(Stay::Lasting, Stay::For))
    }
}
