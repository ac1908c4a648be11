//! Joining the nodes' shares of a save, and committing the whole once no node may have more.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tender_checkpoints::{
    Kept, Naming, OTHER_NODES, Stored, base_of, candidate_of, node_files_of, record_of,
};
use tender_layouts::{
    ADAPTER_CONFIG, Candidate, Facts, Layouts, OVERRULED_LAYOUT, Verdict, step_in,
};
use tender_pool::{
    Capture, Draft, Error, Form, Kind, Lease, OUTPUT, Part, Precondition, Result, Save as Binding,
    Twin, Version,
};
use tender_saves::Ending;

use super::binder::{Binder, Bundle, Scene};
use super::crew::{Crew, Sent, folder_of};
use super::notes::{BEAT, OUTPUTS, POLL_MIN, SHARES, decode, now, poll_pause};
use super::save::{NO_SHARE_AFTER, SharedSave, saves_in};
use crate::capture::places::{FIRST_OUTPUT, LAST_OUTPUT, Places};
use crate::observer::{Observer, list_some};
use crate::store::backlog::Backlog;
use crate::store::spool::Record;
use crate::store::storer::tell_of_twin;

/// A save that is still not whole this long after a later one was committed never will be.
const HOPELESS_AFTER: Duration = Duration::from_secs(1800);
const LOST_DATA: &str = "it needs stored data that has since been removed or damaged";

pub(crate) struct Assembler<'a> {
    crew: &'a Crew,
    record: &'a Record,
    layouts: &'a Layouts,
    backlog: &'a Backlog<'a>,
    observer: &'a dyn Observer,
    /// The shares that nodes have sent, by the name of each one's note.
    sent: BTreeMap<String, Sent>,
    /// The verdict on each save, by the names of the notes that were judged.
    verdicts: BTreeMap<Vec<String>, Verdict>,
    /// For a series of single files, the node whose copies are the checkpoints.
    owners: BTreeMap<String, u32>,
    warned: BTreeSet<String>,
    binder: Binder<'a>,
    is_concluding: bool,
    /// The nodes' outputs, as they were last committed.
    outputs: Vec<Option<Part>>,
}

enum AssemblyState {
    /// The save is committed, or of no use.
    Settled,
    /// The save cannot be committed yet, for the reason given.
    Open(String),
}

impl<'a> Assembler<'a> {
    pub(crate) fn new(
        crew: &'a Crew,
        record: &'a Record,
        layouts: &'a Layouts,
        backlog: &'a Backlog<'a>,
        observer: &'a dyn Observer,
    ) -> Self {
        let (sent, verdicts, owners, warned, outputs) = Default::default();
        Self {
            crew,
            record,
            layouts,
            backlog,
            observer,
            sent,
            verdicts,
            owners,
            warned,
            binder: Binder::new(crew, record, observer),
            is_concluding: false,
            outputs,
        }
    }

    /// Works until `stop` is dropped, and outlasts any failure of the pool.
    pub(crate) fn work(&mut self, stop: &Receiver<()>, output_every: Duration) {
        let least = poll_pause(self.crew.seat.node.count);
        let (mut pause, mut announced) = (least, Default::default());
        let (mut output_pause, mut output_time, mut number) =
            (BEAT * 4, Instant::now(), FIRST_OUTPUT);
        let mut next_pass = Instant::now();
        while stop.recv_timeout(POLL_MIN * 2) == Err(RecvTimeoutError::Timeout) {
            // The other nodes save when this node does.
            let own = self.crew.heartbeat.status.lock().saves.back().cloned();
            if std::mem::replace(&mut announced, own) != announced {
                (pause, next_pass) = (least, Instant::now());
            }
            if Instant::now() < next_pass {
                continue;
            }
            let before = Vec::from_iter(self.sent.keys().cloned());
            let _ = self.pass();
            pause = if self.sent.keys().eq(&before) { BEAT.min(pause * 3 / 2) } else { least };
            next_pass = Instant::now() + pause;
            if !output_every.is_zero() && output_time.elapsed() > output_pause.min(output_every) {
                let _ = self.join_outputs(number);
                (output_pause, output_time, number) =
                    (output_every.min(output_pause * 2), Instant::now(), number + 1);
            }
        }
    }

    /// Makes the last pass, and names each save that is not whole.
    pub(crate) fn conclude(&mut self) -> Result<()> {
        self.is_concluding = true;
        let open = self.pass()?;
        let keepers = self.crew.hear(&self.crew.seat.keepers)?;
        let has_succeeded =
            keepers.iter().all(|(status, _)| status.ending == Some(Ending::Succeeded));
        let undrained = self
            .crew
            .seat
            .keepers
            .iter()
            .zip(&keepers)
            .filter(|(_, (status, _))| !status.is_drained);
        let undrained = list_some(undrained.map(|(node, _)| node.to_string()));
        for (candidate, reason, is_outdone) in open {
            if !undrained.is_empty() && !is_outdone {
                self.observer.warn(&format!(
                    "{} is not whole yet: {reason}; `tender flush` on node {undrained} may complete it",
                    candidate.path
                ))
            } else if has_succeeded && !is_outdone {
                self.store_as_it_is(&candidate, &reason)?
            } else {
                self.backlog.skip(candidate.path, &reason)
            }
        }
        self.join_outputs(LAST_OUTPUT)
    }

    /// Stores the last save of a job that has succeeded, and so finished it, whatever a layout
    /// says.
    fn store_as_it_is(&self, candidate: &Candidate, reason: &str) -> Result<()> {
        let saves = saves_in(&self.sent);
        let Some(save) = saves.iter().rfind(|save| save.record().path == candidate.path) else {
            return Ok(());
        };
        let facts = Facts {
            layout: OVERRULED_LAYOUT.into(),
            step: step_in(&candidate.path),
            ..Facts::default()
        };
        if !self.store_unresumable(save, &facts, reason)? {
            self.backlog.skip(candidate.path.clone(), reason);
        }
        Ok(())
    }

    /// Stores a checkpoint alone, as no place to resume from. Returns false if its data is lost.
    fn store_unresumable(
        &self,
        save: &SharedSave<'_>,
        facts: &Facts,
        reason: &str,
    ) -> Result<bool> {
        let commit =
            |lease: &Lease| self.commit(lease, save, &Bundle::default(), facts.clone(), false);
        match self.crew.run_lease.under_lease(commit) {
            Ok(_) => {
                let path = &save.record().path;
                self.observer
                    .warn(&format!("{path} is stored, and will not be resumed from: {reason}"));
                Ok(true)
            }
            Err(Error::Conflict(_) | Error::Damaged(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Commits the saves that are ready. Returns each save that is still open, why, and whether a
    /// later one is stored.
    fn pass(&mut self) -> Result<Vec<(Candidate, String, bool)>> {
        let lease = &self.crew.run_lease.current();
        let listed: BTreeSet<_> = lease.notes(SHARES)?.into_iter().map(|note| note.key).collect();
        self.sent.retain(|name, _| listed.contains(name));
        self.verdicts.retain(|names, _| names.iter().all(|name| listed.contains(name)));
        let new = Vec::from_iter(listed.into_iter().filter(|name| !self.sent.contains_key(name)));
        let notes = lease.read_notes(&new)?;
        self.sent.extend(
            new.into_iter().zip(notes).filter_map(|(name, note)| Some((name, decode(note)?))),
        );

        let sent = std::mem::take(&mut self.sent);
        let open = self.settle_all(lease, &sent);
        self.sent = sent;
        open
    }

    fn settle_all(
        &mut self,
        lease: &Lease,
        sent: &BTreeMap<String, Sent>,
    ) -> Result<Vec<(Candidate, String, bool)>> {
        let (pool, mut unsettled, mut open) = (lease.pool(), Vec::new(), Vec::new());
        let (saves, run) = (saves_in(sent), &self.record.run);
        let mut left = Vec::from_iter(&saves);
        for save in &saves {
            let stored = Stored::of(&pool.state(), run);
            let scene = self.binder.survey(&stored, &left, sent);
            match self.settle(save, &stored, &scene)? {
                AssemblyState::Settled => {
                    left.retain(|other| other.names != save.names);
                    lease.withdraw(&save.names)?
                }
                AssemblyState::Open(reason) => unsettled.push((save, reason)),
            }
        }
        let stored = Stored::of(&pool.state(), run);
        let scene = self.binder.survey(&stored, &left, sent);
        self.binder.catch_up(&scene)?;
        for (save, reason) in unsettled {
            let mut later = stored.in_series(&save.record().series);
            let later =
                later.find(|kept| self.is_own(&kept.capture) && kept.record.written > save.began());
            let age = later.map(|kept| {
                pool.options().environment.now().duration_since(kept.version.time).unsigned_abs()
            });
            if age.is_some_and(|age| age > HOPELESS_AFTER) {
                self.backlog.skip(save.record().path.clone(), &reason);
                lease.withdraw(&save.names)?;
            } else {
                open.push((candidate_of(save.record()), reason, age.is_some()));
            }
        }
        Ok(open)
    }

    fn is_own(&self, capture: &Option<Capture>) -> bool {
        capture.as_ref().is_some_and(|capture| capture.attempt == self.record.attempt)
    }

    fn settle(
        &mut self,
        save: &SharedSave<'_>,
        stored: &Stored,
        scene: &Scene<'_>,
    ) -> Result<AssemblyState> {
        let (record, node) = (save.record(), save.shares[0].node);
        let mut own = stored.in_series(&record.series).filter(|kept| self.is_own(&kept.capture));
        let has_series = own.clone().next().is_some();
        // What follows a commit is a pointer that has moved on, or a file that came too late.
        let is_late = save.is_late();
        let first = &save.shares[0].share;
        let is_this_save = |written: Timestamp| {
            first.gap.is_none_or(|gap| written.as_nanosecond() + gap / 2 > first.began)
        };
        let is_it = |written: Option<Timestamp>| {
            written == save.began() || is_late && written.is_some_and(is_this_save)
        };
        if own.any(|kept| kept.record.path == record.path && is_it(kept.record.written)) {
            let late = save
                .shares
                .iter()
                .filter(|_| is_late)
                .flat_map(|sent| &sent.share.files)
                .map(|file| &file.path);
            self.warn_once(
                late,
                &format!("came after {} was stored, and is not in it", record.path),
            );
            return Ok(AssemblyState::Settled);
        }
        if record.form == Form::File {
            let is_owner = *self.owners.entry(record.series.clone()).or_insert(node) == node;
            let own = stored.in_series(&record.series).filter(|kept| self.is_own(&kept.capture));
            if let Some(fellow) = save.fellow_among(own) {
                self.keep_node_files(save, &fellow.version, &[])?;
                return Ok(AssemblyState::Settled);
            }
            let now = now(self.crew.run_lease.pool()) + self.crew.seat.correction;
            if !is_owner
                && !self.is_concluding
                && now - first.taken < NO_SHARE_AFTER.as_nanos() as i128
            {
                return Ok(AssemblyState::Open(
                    "another node may have saved to the same path".into(),
                ));
            }
        }
        let is_in_a_row = |(at, sent): (usize, &&Sent)| {
            sent.share.index == 0
                || at > 0
                    && (save.shares[at - 1].node, save.shares[at - 1].share.index + 1)
                        == (sent.node, sent.share.index)
        };
        if let Some((_, sent)) = save.shares.iter().enumerate().find(|each| !is_in_a_row(*each)) {
            return Ok(AssemblyState::Open(format!(
                "some of node {}'s share is missing",
                sent.node
            )));
        }
        if !self.verdicts.contains_key(&save.names) {
            let verdict = match save.judge(self.crew, self.layouts) {
                // One save that cannot be read must not hold up those after it.
                Err(Error::Damaged(_)) => Verdict::Torn(LOST_DATA.into()),
                verdict => verdict?,
            };
            self.verdicts.insert(save.names.clone(), verdict);
        }
        let facts = match self.verdicts[&save.names].clone() {
            Verdict::Whole(facts) => facts,
            Verdict::Torn(reason) => return Ok(AssemblyState::Open(reason)),
            Verdict::Unrecognised => {
                return Ok(AssemblyState::Open("no known layout matches it".into()));
            }
        };
        let earlier = stored
            .in_series(&record.series)
            .rfind(|kept| !kept.is_retired() && kept.record.save.is_none());
        // An earlier checkpoint that cannot be read shows nothing.
        let repeats =
            |kept: &Kept| save.repeats(self.crew.run_lease.pool(), &kept.version).unwrap_or(false);
        if let Some(node) =
            save.awaited(self.crew, &facts, has_series || earlier.is_some_and(repeats))?
        {
            return Ok(AssemblyState::Open(format!("node {node} did not finish its share")));
        }
        if let Some(node) = self.binder.awaited(scene, save)? {
            return Ok(AssemblyState::Open(format!(
                "node {node} did not write all that it saves beside it"
            )));
        }
        let loose = scene.bundle_for(save);
        loop {
            match self
                .crew
                .run_lease
                .under_lease(|lease| self.commit(lease, save, &loose, facts.clone(), true))
            {
                // A `flush` on another node has committed something, perhaps this save.
                Err(Error::Conflict(Precondition::CaptureIsNew)) => {}
                // If only the files beside it are lost, the checkpoint is still worth having.
                Err(Error::Conflict(Precondition::NeedsHeld))
                    if !loose.is_empty() && self.store_unresumable(save, &facts, LOST_DATA)? =>
                {
                    return Ok(AssemblyState::Settled);
                }
                Err(Error::Conflict(Precondition::NeedsHeld)) => {
                    self.verdicts.insert(save.names.clone(), Verdict::Torn(LOST_DATA.into()));
                    return Ok(AssemblyState::Open(LOST_DATA.into()));
                }
                Err(error @ (Error::Conflict(_) | Error::Damaged(_))) => {
                    return Ok(AssemblyState::Open(error.to_string()));
                }
                committed => {
                    if committed? {
                        self.binder.note_stored(&loose);
                    }
                    return Ok(AssemblyState::Settled);
                }
            }
        }
    }

    /// Stores the files of a save that differ from those which its checkpoint has at their paths.
    /// `earlier` has those of the save before, and a node keeps the ones that it has not written again.
    fn keep_node_files(
        &self,
        save: &SharedSave<'_>,
        checkpoint: &Version,
        earlier: &[&Arc<Version>],
    ) -> Result<()> {
        let unchanged = BTreeSet::from_iter(
            save.unchanged().map(|(node, path)| format!("{node}/{path}").into_bytes()),
        );
        let folders = Vec::from_iter(save.shares.iter().map(|sent| sent.node.to_string()));
        let parts = Vec::from_iter(
            folders.iter().zip(&save.shares).map(|(folder, sent)| (&**folder, &sent.part)),
        );
        let draft = Draft {
            step: checkpoint.step,
            derived_from: vec![checkpoint.id()],
            ..Draft::new(self.record.run.join(OTHER_NODES)?, Kind::Artifact)
        };
        let kept = self.crew.run_lease.under_lease(|lease| {
            let mut parts = lease.join_parts(&parts)?;
            for earlier in earlier {
                parts.carry(earlier, |entry| unchanged.contains(&entry.path))?;
            }
            parts
                .keep_those_unlike(checkpoint)?
                .then(|| lease.commit_parts(&parts, &draft))
                .transpose()
        });
        match kept {
            Err(Error::Conflict(_) | Error::Damaged(_)) => {
                self.observer.warn(&format!(
                    "{checkpoint} lacks some nodes' own copies of its files: {LOST_DATA}"
                ));
                Ok(())
            }
            kept => kept.map(drop),
        }
    }

    /// Commits a save. Returns whether it has made a new version, and so stored the loose files
    /// too.
    fn commit(
        &self,
        lease: &Lease,
        save: &SharedSave<'_>,
        loose: &Bundle<'_>,
        facts: Facts,
        is_whole: bool,
    ) -> Result<bool> {
        let (Record { run, attempt, .. }, pool) = (self.record, lease.pool());
        let mut parts =
            lease.join_parts(&Vec::from_iter(save.shares.iter().map(|sent| ("", &sent.part))))?;
        let (state, step) = (pool.state(), facts.step);
        let mut record = record_of(&candidate_of(save.record()), facts, save.began());
        record.lineage =
            save.shares.iter().map(|sent| sent.record.lineage).fold(self.record.lineage, u32::max);
        record.local_program = save.local_program();
        // Only the first node's say counts, since the others keep whatever they were restored with.
        let wanted = save.shares.iter().rfind(|sent| sent.node == save.shares[0].node);
        record
            .companions
            .extend(wanted.into_iter().flat_map(|sent| sent.record.companions.clone()));
        record.companions.sort_unstable();
        record.companions.dedup();
        for signpost in save.shares.iter().flat_map(|sent| &sent.record.signposts) {
            if !record.signposts.iter().any(|known| known.name == signpost.name) {
                record.signposts.push(signpost.clone());
            }
        }
        let stored = Stored::of(&state, run);
        if stored.kept.iter().any(|kept| {
            self.is_own(&kept.capture)
                && (&kept.record.path, kept.record.written) == (&record.path, record.written)
        }) {
            return Ok(false);
        }
        let unchanged = BTreeSet::from_iter(save.unchanged().map(|(_, path)| path.as_bytes()));
        let before =
            stored.kept.iter().rfind(|kept| kept.record.path == record.path && !kept.is_retired());
        let mut node_files = Vec::new();
        if let Some(before) = before.filter(|_| !unchanged.is_empty()) {
            let ranks = |attempt| state.runs.get(run)?.least_ranks(attempt);
            let worlds = save.shares.iter().map(|sent| sent.share.world);
            let ranks_now = worlds.fold(self.crew.seat.node.count as usize, usize::max);
            let has_shrunk =
                before.capture.as_ref().and_then(|old| ranks(old.attempt)) > Some(ranks_now);
            parts.carry(&before.version, |entry| {
                unchanged.contains(&entry.path[..])
                    && !(has_shrunk && save.replaces(entry, &before.record))
            })?;
            node_files = node_files_of(&state, &before.version);
        }
        let capture = Places::of(&state, run, *attempt).take(&record, step)?;
        if !is_whole {
            record.save = Some(Binding { id: capture.number, size: 1, ..Binding::default() });
        }
        let twin = Twin { capture, checkpoint: record };
        let bytes =
            save.shares.iter().flat_map(|sent| &sent.share.files).map(|file| file.size).sum();
        let name = Naming::of(&stored).name_for(&twin.checkpoint, *attempt)?;
        for version in stored.possible_twins(&name, *attempt, &twin.checkpoint, bytes) {
            if !parts.has_clashes
                && parts.are_copied_in(&version)?
                && pool.add_twin(&version, &twin)?
            {
                tell_of_twin(&twin, &version, self.observer);
                return Ok(false);
            }
        }
        let adapts = parts
            .read(ADAPTER_CONFIG)
            .ok()
            .and_then(|config| base_of(pool, &config, &self.record.inputs(&pool.state())));
        let draft = Draft {
            step,
            adapts,
            capture: Some(twin.capture),
            checkpoint: Some(twin.checkpoint),
            ..Draft::new(name, Kind::Checkpoint)
        };
        let loose = loose.join(lease, self.record, step)?;
        let version = lease.commit_parts_with(&parts, &draft, loose.as_ref())?;
        if parts.has_clashes || !node_files.is_empty() {
            self.keep_node_files(save, &version, &node_files)?;
        }
        self.observer.stored(&version);
        Ok(true)
    }

    fn warn_once<'p>(&mut self, paths: impl IntoIterator<Item = &'p String>, fault: &str) {
        let new =
            Vec::from_iter(paths.into_iter().filter(|path| self.warned.insert(path.to_string())));
        if !new.is_empty() {
            self.observer.warn(&format!("{} {fault}", list_some(new)));
        }
    }

    /// Commits the keepers' outputs as one version, if any has changed.
    fn join_outputs(&mut self, number: u32) -> Result<()> {
        let (lease, keepers) = (self.crew.run_lease.current(), &self.crew.seat.keepers);
        let notes = lease
            .read_notes(&Vec::from_iter(keepers.iter().map(|node| format!("{OUTPUTS}/{node}"))))?;
        let outputs: Vec<Option<Part>> = notes.into_iter().map(decode).collect();
        let folders = Vec::from_iter(keepers.iter().map(|&node| folder_of(node)));
        let parts = Vec::from_iter(
            folders
                .iter()
                .zip(&outputs)
                .filter_map(|(folder, part)| Some((&**folder, part.as_ref()?))),
        );
        if parts.is_empty() || outputs == self.outputs {
            return Ok(());
        }
        let (parts, Record { run, attempt, .. }) = (lease.join_parts(&parts)?, self.record);
        // A node that flushes late brings the output once more, so the last has several numbers to choose from.
        let first = if number == LAST_OUTPUT { number - self.crew.seat.node.count } else { number };
        let mut captures =
            (first..=number).map(|number| Capture { run: run.clone(), attempt: *attempt, number });
        let capture = captures.find(|capture| !lease.pool().state().has_committed(capture));
        let version = lease.commit_parts(
            &parts,
            &Draft { capture, ..Draft::new(run.join(OUTPUT)?, Kind::Artifact) },
        )?;
        if number == LAST_OUTPUT {
            self.observer.stored(&version);
        }
        self.outputs = outputs;
        Ok(())
    }
}
