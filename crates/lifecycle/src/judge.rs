//! What the rules make of the live versions of one state. It reads nothing from the pool, so it
//! can be asked again about the very state that an entry will follow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::SignedDuration;
use parking_lot::Mutex;
use tender_checkpoints::{adopting_run, has_its_checkpoint, run_of_node_files};
use tender_policy::{Candidate, Expire, Fate, Keep, Move, MoveFacts, Retention, Rule, Stay};
use tender_pool::{Held, Kind, Name, State, Version, VersionId};

use crate::Terms;
use crate::ages::Ages;
use crate::pins::{Pin, Pins};
use crate::saves::{Bound, RunSaves};
use crate::scores::{ScoredFamilies, Scores};

const SUPERSEDED: &str = "superseded snapshot";
const ORPHANED: &str = "its checkpoint is gone";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum RuleVerdict {
    Keep,
    /// Prune the version. Like `Strip` and `Trim`, this holds the rule behind it.
    Prune(Arc<str>),
    Strip(Arc<str>),
    /// Remove the version's old files, if it has any.
    Trim(Arc<str>),
}

#[derive(Debug)]
pub(crate) struct JudgedVersion<'a> {
    pub(crate) held: &'a Held,
    pub(crate) verdict: RuleVerdict,
    pub(crate) fate: Fate,
    /// The coldest move that is due.
    pub(crate) moved_by: Option<&'a Move>,
    /// How soon a colder move will be due.
    moves_on_in: Option<SignedDuration>,
}

pub(crate) struct Judge<'a> {
    pub(crate) state: &'a State,
    pub(crate) terms: &'a Terms,
    pub(crate) ages: &'a Ages,
    pub(crate) pins: Pins<'a>,
    damaged: BTreeSet<VersionId>,
    scores: Scores<'a>,
    /// Each run's saves, worked out when first asked for.
    saves: Mutex<BTreeMap<Name, Arc<RunSaves>>>,
    bound: Mutex<BTreeMap<Name, Arc<Bound>>>,
}

/// The live versions of one line (a [`RuleGroup`]), with the fates that its rules alone give them.
struct Counted<'a> {
    line: RuleGroup<'a>,
    retention: Retention,
    members: Vec<(&'a Held, Option<Pin>, Fate, Role)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Counted,
    /// The version has been undeleted, and what a rule left of it is still there.
    Undeleted,
    LeftOver,
}

/// Versions that one rule counts together: their kind, their run and their lineage.
pub(crate) type RuleGroup<'a> = (&'static str, Option<&'a Name>, u32);

pub(crate) fn line_of(version: &Version) -> RuleGroup<'_> {
    let lineage = version.checkpoint.as_ref().map_or(1, |record| record.lineage);
    (version.kind.as_str(), version.capture.as_ref().map(|capture| &capture.run), lineage)
}

impl<'a> Judge<'a> {
    pub(crate) fn new(state: &'a State, terms: &'a Terms, ages: &'a Ages) -> Self {
        Self {
            state,
            terms,
            ages,
            pins: Pins::of(state),
            damaged: BTreeSet::new(),
            scores: Scores::new(state, terms),
            saves: Mutex::default(),
            bound: Mutex::default(),
        }
    }

    /// Tells the judge which versions are damaged. They supersede nothing, so each line keeps its
    /// newest sound version.
    pub(crate) fn knowing(self, damaged: &BTreeSet<VersionId>) -> Self {
        Self { damaged: damaged.clone(), ..self }
    }

    /// The versions to keep in a line that has damage: its newest sound one, and its newest sound
    /// and resumable one.
    fn fallbacks(&self, line: &[&Held]) -> Vec<u64> {
        let is_damaged = |version: &&Version| self.damaged.contains(&version.id());
        let versions = || line.iter().map(|held| &*held.version);
        if self.damaged.is_empty() || !versions().any(|version| is_damaged(&version)) {
            return Vec::new();
        }
        let sound = || versions().filter(|version| !is_damaged(version));
        let newest = [sound().next_back(), sound().rfind(|version| version.is_resumable())];
        newest.into_iter().flatten().map(|version| version.number).collect()
    }

    fn saves(&self, run: &Name) -> Arc<RunSaves> {
        self.saves
            .lock()
            .entry(run.clone())
            .or_insert_with(|| Arc::new(RunSaves::of(self.state, run)))
            .clone()
    }

    /// What stays of a run's checkpoints, under all its names.
    fn bound(&self, run: &Name) -> Arc<Bound> {
        if let Some(bound) = self.bound.lock().get(run) {
            return bound.clone();
        }
        let saves = self.saves(run);
        let members = saves
            .names()
            .into_iter()
            .flat_map(|name| self.count(name, drop))
            .flat_map(|counted| counted.members);
        let own = members.map(|(held, pin, fate, _)| (held.version.id(), (fate, pin.is_some())));
        let bound = Arc::new(saves.bind(&own.collect()));
        self.bound.lock().insert(run.clone(), bound.clone());
        bound
    }

    pub(crate) fn rules(&self, name: &Name, kind: &str) -> impl Iterator<Item = &'a Rule> {
        self.terms
            .settings
            .rules()
            .filter(move |rule| rule.matches_kind(kind) && rule.matches_name(name.as_str()))
    }

    pub(crate) fn retention(&self, name: &Name, (kind, run, _): RuleGroup<'_>) -> Retention {
        let attempt = run
            .filter(|_| kind == Kind::Checkpoint.as_str())
            .and_then(|run| self.pins.last_attempt(run));
        // A rule that this Tender cannot read may keep anything.
        let own = |text: Option<&String>| text?.parse::<Keep>().or_else(|_| "all".parse()).ok();
        let keep = own(attempt.and_then(|attempt| attempt.keep.as_ref()));
        let optimizer = own(attempt.and_then(|attempt| attempt.keep_optimizer.as_ref()));
        let rules = Vec::from_iter(self.rules(name, kind));
        let is_finished = run.is_some_and(|run| self.pins.is_finished(run));
        let union = |all: &mut dyn Iterator<Item = &Keep>| {
            Keep::union(&Vec::from_iter(all.filter_map(|keep| keep.for_run(is_finished))))
        };
        // Output and datasets have no scores to be ranked by.
        let is_ranked = [Kind::Checkpoint, Kind::Model].map(Kind::as_str).contains(&kind);
        let across = rules.iter().flat_map(|rule| &rule.keep_across).filter(|_| is_ranked);
        let keep =
            union(&mut keep.iter().chain(rules.iter().flat_map(|rule| &rule.keep)).chain(across));
        let keep_optimizer =
            union(&mut optimizer.iter().chain(rules.iter().flat_map(|rule| &rule.keep_optimizer)));
        let wait = rules.iter().filter_map(|rule| rule.wait_for_scores).max();
        let metrics = keep.iter().chain(&keep_optimizer).flat_map(Keep::metrics);
        let awaited = self.scores.awaited(metrics, wait);
        Retention { keep, keep_optimizer, is_finished, awaited, ..Retention::default() }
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
            metric_steps: record.map(|record| &record.metric_steps),
            scores: Some(&held.scores),
            is_winner: false,
            pinned: pin.map(|pin| pin.stay),
            weights_pinned: None,
        }
    }

    /// Applies a name's rules to each of its lines. `doubt` is told where a rule cannot judge.
    fn count(&self, name: &Name, mut doubt: impl FnMut(String)) -> Vec<Counted<'a>> {
        let Some(history) = self.state.names.get(name) else { return Vec::new() };
        let live =
            Vec::from_iter(history.in_order().into_iter().filter(|held| held.trashed_in.is_none()));
        let saves_of = |(kind, run, _): RuleGroup<'_>| {
            run.filter(|_| kind == Kind::Checkpoint.as_str()).map(|run| self.saves(run))
        };
        let mut pins = self.pins.within(name, history, &live);
        let (mut lines, mut results) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for &held in &live {
            let (version, line) = (&held.version, line_of(&held.version));
            let saves = saves_of(line);
            if let Some((run, lineage)) =
                line.1.zip(saves.as_ref().and_then(|saves| saves.points.get(&version.id())))
            {
                // A rule for finished runs says that nothing will resume from this version.
                let retention = self.retention(name, line);
                if !retention.may_prune_newest() && retention.may_strip_newest() {
                    results.insert(version.number);
                } else if !retention.may_prune_newest() {
                    self.pins.for_resume(run, *lineage).add_to(&mut pins, version.number);
                }
            }
            lines
                .entry((line, saves.map_or(0, |saves| saves.line_of(version))))
                .or_default()
                .push(held);
        }
        for number in lines.values().flat_map(|line| self.fallbacks(line)) {
            Pin { stay: Stay::Unknown, is_warm: false }.add_to(&mut pins, number);
        }
        let (mut all, mut doubted) = (Vec::new(), None);
        let scored = ScoredFamilies::among(&live);
        for ((line @ (kind, run, lineage), _), members) in lines {
            // What a rule left of a version that has been undeleted is not counted beside it.
            let places =
                Vec::from_iter(members.chunk_by(|a, b| a.version.place() == b.version.place()));
            let (pin_of, saves) = (|held: &Held| pins.get(&held.version.number), saves_of(line));
            let candidate = |place: &&[&'a Held]| {
                let counted = place[place.len() - 1];
                let fellows = saves.iter().flat_map(|saves| saves.fellows(&counted.version));
                let mut save = fellows.map(|kept| &kept.version).chain([&counted.version]);
                let own = Candidate {
                    is_winner: save.any(|version| self.scores.is_winner(version, &self.damaged)),
                    weights_pinned: results
                        .contains(&counted.version.number)
                        .then_some(Stay::Lasting),
                    ..self.candidate(counted, pin_of(counted))
                };
                saves
                    .as_ref()
                    .map_or(own, |saves| saves.complete(self.state, &counted.version, own))
            };
            // These count against the line, and their own lines decide what becomes of them.
            let successors = saves
                .iter()
                .zip(members.last())
                .flat_map(|(saves, last)| saves.successors_of(&last.version))
                .filter(|version| !self.damaged.contains(&version.id()))
                .filter_map(|version| self.state.find(&version.name, version.number))
                .map(|held| self.candidate(held, None));
            let candidates = Vec::from_iter(places.iter().map(candidate).chain(successors));
            let mut retention = self.retention(name, line);
            retention.scored_elsewhere = scored.beside(&members[0].version, &retention);
            let is_growing = run.is_some_and(|run| {
                self.pins.is_open(run)
                    && self.pins.last_attempt(run).is_some_and(|last| last.lineage == lineage)
            });
            if kind == Kind::Checkpoint.as_str() {
                retention.doubt(&candidates).into_iter().for_each(&mut doubt);
            }
            if let Some(saves) = saves
                .as_ref()
                .filter(|_| !retention.keeps_all() && doubted.replace(run) != Some(run))
            {
                saves.doubts(name).into_iter().for_each(&mut doubt);
            }
            let mut members = Vec::new();
            for (place, fate) in places.iter().zip(retention.fates(&candidates, is_growing)) {
                let own = if place.len() > 1 { Role::Undeleted } else { Role::Counted };
                let role = |at: usize| if at + 1 == place.len() { own } else { Role::LeftOver };
                members.extend(
                    place
                        .iter()
                        .enumerate()
                        .map(|(at, &held)| (held, pin_of(held).copied(), fate, role(at))),
                );
            }
            all.push(Counted { line, retention, members });
        }
        all
    }

    /// Each live version of a name, oldest first in each line. `doubt` is told where a rule cannot judge.
    pub(crate) fn name(&self, name: &Name, doubt: impl FnMut(String)) -> Vec<JudgedVersion<'a>> {
        let (mut judged, adopter) = (Vec::new(), adopting_run(self.state, name));
        for Counted { line: (kind, run, _), retention, members } in self.count(name, doubt) {
            let [keep, optimizer] =
                [("keep", &retention.keep), ("keep_optimizer", &retention.keep_optimizer)].map(
                    |(key, rule)| {
                        Arc::<str>::from(
                            rule.as_ref().map(|rule| format!("{key} {rule}")).unwrap_or_default(),
                        )
                    },
                );
            let moves = Vec::from_iter(self.rules(name, kind).flat_map(|rule| &rule.moves));
            let (bound, first) =
                (run.or(adopter.as_ref()).map(|run| self.bound(run)), judged.len());
            for &(held, pin, own, role) in &members {
                let fate = bound
                    .as_ref()
                    .and_then(|bound| bound.fates.get(&held.version.id()))
                    .map_or(own, |fate| *fate);
                let verdict = match fate {
                    _ if run_of_node_files(&held.version).is_some() => {
                        if has_its_checkpoint(self.state, &held.version) {
                            RuleVerdict::Keep
                        } else {
                            RuleVerdict::Prune(ORPHANED.into())
                        }
                    }
                    _ if role == Role::LeftOver => RuleVerdict::Keep,
                    // An optimizer's own file is all optimizer state.
                    Fate { weights: None, .. }
                        if own.weights.is_some() && !optimizer.is_empty() =>
                    {
                        RuleVerdict::Prune(optimizer.clone())
                    }
                    Fate { weights: None, .. } if own.weights.is_some() => RuleVerdict::Keep,
                    Fate { weights: None, .. } => RuleVerdict::Prune(keep.clone()),
                    Fate { optimizer: None, .. }
                        if optimizer.is_empty() || !held.version.is_resumable() =>
                    {
                        RuleVerdict::Keep
                    }
                    Fate { optimizer: None, .. } if role == Role::Undeleted => {
                        RuleVerdict::Prune(optimizer.clone())
                    }
                    Fate { optimizer: None, .. } => RuleVerdict::Strip(optimizer.clone()),
                    _ => RuleVerdict::Keep,
                };
                let (moved_by, moves_on_in) =
                    self.due(held, if pin.is_some_and(|pin| pin.is_warm) { &[] } else { &moves });
                judged.push(JudgedVersion { held, verdict, fate, moved_by, moves_on_in });
            }
            if let Some((run, bound)) = run.zip(bound).filter(|_| kind == Kind::Artifact.as_str()) {
                let pinned = members.iter().filter(|(_, pin, ..)| pin.is_some());
                let pinned = Vec::from_iter(pinned.map(|(held, ..)| held.version.number));
                let is_pinned = |held: &Held| pinned.contains(&held.version.number);
                self.judge_output(name, run, &mut judged[first..], &bound, is_pinned);
            }
        }
        judged
    }

    /// Whether an attempt's snapshots of its output give way to its last. They do under any rule.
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
        judged: &mut [JudgedVersion<'a>],
        bound: &Bound,
        is_pinned: impl Fn(&Held) -> bool,
    ) {
        let expiries = self.expiries(name);
        let has_rule = self.drops_snapshots(name, run);
        let rule = Vec::from_iter(expiries.iter().map(|expiry| expiry.describe())).join(", ");
        let (superseded, rule) =
            (Arc::<str>::from(SUPERSEDED), Arc::<str>::from(format!("expire {rule}")));
        let (saves, mut later, mut later_snapshot) = (self.saves(run), None, None);
        for one in judged.iter_mut().rev() {
            let version = &one.held.version;
            let (capture, is_snapshot) = (version.capture.as_ref(), version.output_of.is_none());
            // The job still has the files of the newest, and its next snapshot would bring them back.
            let is_current = later_snapshot.is_none() && self.pins.is_open(run);
            // What is stored with a save may have older logs than the snapshot before it.
            let successor = if is_snapshot { later_snapshot } else { later };
            let is_superseded =
                capture.zip(successor).is_some_and(|(own, later): (_, &tender_pool::Capture)| {
                    own.attempt == later.attempt && own.number < later.number
                });
            let is_needed = saves.needs_output(version, bound);
            match one.verdict {
                _ if is_pinned(one.held) => {}
                RuleVerdict::Prune(_) if is_needed => one.verdict = RuleVerdict::Keep,
                RuleVerdict::Keep if has_rule && is_superseded && !is_needed => {
                    one.verdict = RuleVerdict::Prune(superseded.clone())
                }
                RuleVerdict::Keep if !expiries.is_empty() && !is_current => {
                    one.verdict = RuleVerdict::Trim(rule.clone())
                }
                _ => {}
            }
            if !is_superseded {
                later = capture;
                later_snapshot = capture.filter(|_| is_snapshot).or(later_snapshot);
            }
        }
    }

    /// The coldest move that is due, and how long it is until age alone makes a colder move due.
    fn due(&self, held: &Held, moves: &[&'a Move]) -> (Option<&'a Move>, Option<SignedDuration>) {
        if moves.is_empty() {
            return (None, None);
        }
        let standing = MoveFacts {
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
            colder.filter(|each| each.is_due(MoveFacts { age: SignedDuration::MAX, ..standing }));
        (due, awaited.filter_map(|each| Some(each.after?.saturating_sub(standing.age))).min())
    }
}

impl JudgedVersion<'_> {
    pub(crate) fn kept(self) -> Self {
        Self { verdict: RuleVerdict::Keep, ..self }
    }

    /// How long the version will stay on the tier that it is meant for.
    pub(crate) fn stay(&self) -> Stay {
        self.fate
            .weights
            .unwrap_or(Stay::Unknown)
            .min(self.moves_on_in.map_or(Stay::Lasting, Stay::For))
    }
}
