//! Capturing what one node writes of each save, where no folder holds all of it.
//!
//! A node cannot tell when its files are all there, so it takes each as soon as it is closed. A
//! file that changes again begins a new save.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::Instant;

use tender_checkpoints::{
    Belief, FileShape, ListedFile, Listing, OTHER_NODES, Site, nanos_of, opener,
};
use tender_layouts::{
    Candidate, Facts, File, FileStructure, Form, Sibling, Verdict, is_by_product, is_pointers_name,
    is_temporary,
};
use tender_pool::{Checkpoint, ON_DEMAND_INODES};
use tender_saves::{Again, Ending, Habit, QUIET, has_outlived};

use super::crew::Crew;
use super::loose::{Loose, Write};
use super::notes::{CLOCK_ERROR_NANOS, now};
use super::share::Share;
use super::status::Announced;
use crate::capture::capturer::Capturer;
use crate::capture::hold::is_change;
use crate::capture::places::FIRST_OUTPUT;
use crate::capture::wanted::Wanted;
use crate::capture::watch::{Look, Sighting, Taker, Wish};
use crate::job::probe::Probe;
use crate::job::whereabouts::Whereabouts;
use crate::resume::link_guard::LinkGuard;
use crate::resume::uptake::Uptake;
use crate::store::backlog::Backlog;
use crate::store::held::HeldCheckpoint;

pub(crate) struct Shares<'a> {
    pub(crate) site: &'a Site,
    pub(crate) crew: &'a Crew,
    pub(crate) backlog: &'a Backlog<'a>,
    pub(crate) probe: &'a Probe,
    pub(crate) uptake: &'a Uptake<'a>,
    pub(crate) link_guard: Option<&'a LinkGuard<'a>>,
    pub(crate) capturer: Capturer<'a>,
    pub(crate) wanted: Wanted,
    /// See [`crate::job::whereabouts::program_id`].
    pub(crate) program: u32,
    pub(crate) memory: ShareHistory,
}

#[derive(Default)]
pub(crate) struct ShareHistory {
    /// This node's saves, by path. They outlive their files, since a path may be used again.
    saves: BTreeMap<String, LocalSave>,
    /// By series, what this node wrote in its last save, and how many of those bytes had no structure to check.
    habits: BTreeMap<String, (Habit, u64)>,
    /// How many shares of checkpoints this node has taken.
    shares: u64,
    loose: Loose,
    whereabouts: Whereabouts,
}

#[derive(Default)]
struct LocalSave {
    /// The files that were there when the save began.
    stale: Vec<ListedFile>,
    began: Option<i128>,
    /// Set if `began` may be the time of an earlier save, whose files this one was writing over.
    is_date_doubtful: bool,
    /// When the save before this one began.
    previous: Option<i128>,
    taken: Vec<ListedFile>,
    siblings: Vec<Sibling>,
    shares: u32,
    is_late: bool,
    /// Whether the save was written over unseen, so that its files may be of two saves until the
    /// job is seen to rest.
    may_be_mixed: bool,
    /// When the job was last found writing to the save.
    last_busy: Option<Instant>,
    unchecked_bytes: u64,
    expected: Option<(Habit, u64)>,
}

impl LocalSave {
    /// The files and links that were written since the save began, and are in none of its shares.
    fn untaken<'a>(&self, listing: &'a Listing) -> Vec<&'a ListedFile> {
        let taken: BTreeSet<_> = self.taken.iter().map(|file| &file.path).collect();
        let stale: BTreeMap<_, _> = self.stale.iter().map(|file| (&file.path, file)).collect();
        let is_new = |item: &&ListedFile| {
            !taken.contains(&item.path)
                && stale.get(&item.path).is_none_or(|old| !is_unwritten(old, item))
                && !is_temporary(&text(item))
        };
        listing.items.iter().filter(|item| item.shape != FileShape::Folder).filter(is_new).collect()
    }

    /// The save that has begun to write over this one's files.
    fn followed_by(self, listing: &Listing) -> Self {
        // A write to a file that this save has not had may be its last, or the first of the next.
        let may_be_mixed = self
            .untaken(listing)
            .iter()
            .any(|file| file.shape == FileShape::File && !is_by_product(&text(file)));
        let known = self.stale.into_iter().chain(self.taken);
        let stale = known.filter(|file| is_unchanged(file, listing)).collect();
        Self { stale, may_be_mixed, previous: self.began.or(self.previous), ..Self::default() }
    }
}

/// Whether the job has left a file as it was. A link to a shard may become the real file, or an
/// empty stand-in for it. Both have the stored time.
fn is_unwritten(old: &ListedFile, now: &ListedFile) -> bool {
    old == now || ON_DEMAND_INODES.contains(&old.inode) && now.stamp.modified == old.stamp.modified
}

fn is_unchanged(old: &ListedFile, listing: &Listing) -> bool {
    listing.find(&old.path).is_some_and(|now| is_unwritten(old, now))
}

fn text(file: &ListedFile) -> String {
    file.path.to_string_lossy().into_owned()
}

impl Shares<'_> {
    fn take(
        &mut self,
        save: &mut LocalSave,
        Sighting { candidate, listing, is_late, since }: &Sighting,
        look: &mut Look<'_>,
    ) -> io::Result<Again> {
        let ending = look.ending;
        let is_rewritten = |file: &ListedFile| {
            listing.find(&file.path).is_some_and(|now| now != file && now.shape == FileShape::File)
        };
        if save.taken.iter().any(|file| is_rewritten(file) && !is_by_product(&text(file))) {
            *save = std::mem::take(save).followed_by(listing);
        }
        let new = save.untaken(listing);
        let mut announced = Announced {
            path: candidate.path.clone(),
            series: candidate.series(),
            began: 0,
            shares: save.shares,
        };
        let is_worth_it = match save.began {
            None => new.iter().any(|file| !is_by_product(&text(file))),
            // A pointer moves on with each later save, and only its first move is news.
            Some(_) => {
                !new.is_empty()
                    || listing.siblings != save.siblings && self.is_last_of_series(&announced)
            }
        };
        if !is_worth_it || is_temporary(candidate.name()) {
            save.began
                .iter()
                .for_each(|&began| self.crew.announce(Announced { began, ..announced.clone() }));
            return Ok(Again::OnAnyEvent);
        }
        let correction = self.crew.seat.correction;
        let is_reused = save.previous.is_some() || candidate.is_overwritten();
        save.may_be_mixed |= *is_late && is_reused && save.shares == 0 && new.len() > 1;
        let is_late = *is_late || save.may_be_mixed;
        if save.shares == 0 && (save.began.is_none() || is_late || save.is_date_doubtful) {
            let first = new.iter().map(|file| file.stamp).min_by_key(|stamp| stamp.modified);
            let began = first.map_or(0, |stamp| nanos_of(stamp.modified) + correction);
            // What this node was waiting to take may since have been written over.
            if let Some(wrong) = save.began.replace(began).filter(|before| *before != began) {
                let path = &candidate.path;
                self.crew.heartbeat.tell(|status| {
                    status.saves.retain(|known| (&known.path, known.began) != (path, wrong))
                });
            }
            save.is_late |= is_late;
            save.is_date_doubtful = is_late || first.is_some_and(|stamp| stamp.size == 0);
            save.expected = self.memory.habits.get(&announced.series).cloned();
        }
        (announced.began, announced.shares) = (save.began.unwrap_or_default(), save.shares + 1);
        self.crew.announce(announced.clone());
        let has_rested = match ending {
            Some(ending) => ending != Ending::Died,
            None => since.elapsed() >= QUIET && !self.probe.is_saving(),
        };
        if save.may_be_mixed && !has_rested {
            return Ok(Again::Soon);
        }

        let folders = listing
            .items
            .iter()
            .filter(|item| item.shape == FileShape::Folder && !is_temporary(&text(item)));
        let mut piece = Listing {
            secrets: Vec::new(),
            items: folders.chain(new).cloned().collect(),
            root: listing.root.clone(),
            siblings: Vec::new(),
        };
        piece.items.sort_by(|a, b| a.path.cmp(&b.path));
        let habit = Habit::of(
            save.taken.iter().chain(piece.files()).map(|file| (text(file), file.stamp.size)),
        );
        let may_be_cut_off =
            save.expected.as_ref().is_some_and(|(before, _)| habit.unfilled(before).is_some())
                && !has_outlived(
                    ending,
                    save.last_busy.map_or(*since, |busy| busy.max(*since)).elapsed(),
                );
        let unchecked = |files: &[File]| {
            let is_unchecked = |file: &&File| {
                !file.survey.as_ref().is_some_and(|survey| survey.has_tensors)
                    && !is_by_product(&file.path)
            };
            save.unchecked_bytes
                + files.iter().filter(is_unchecked).map(|file| file.size).sum::<u64>()
        };
        // A file with no structure that is smaller than before may have been cut short.
        let is_as_before = |files: &[File]| match save.expected.as_ref()? {
            (before, _) if habit.lacks(before).next().is_some() => Some(false),
            (_, bytes) => (unchecked(files) >= *bytes).then_some(true),
        };
        let share = |files: Vec<File>| Share {
            is_as_before: is_as_before(&files),
            is_late: save.is_late,
            is_loose: false,
            began: announced.began,
            gap: save.previous.map(|before| (announced.began - before).abs()),
            error: if correction == 0 { 0 } else { CLOCK_ERROR_NANOS },
            index: save.shares,
            taken: now(self.crew.run_lease.pool()) + correction,
            files,
            unchanged: save
                .stale
                .iter()
                .filter(|file| file.shape == FileShape::File && is_unchanged(file, listing))
                .map(text)
                .collect(),
            siblings: listing
                .siblings
                .iter()
                .map(|sibling| Sibling { modified: None, ..sibling.clone() })
                .collect(),
            world: self.probe.least_world(),
            is_from_elsewhere: false,
        };
        let was_open = self.uptake.look();
        let is_open = piece.files().any(|file| look.is_open(file.inode));
        let written = save.taken.iter().chain(piece.files()).map(|file| file.stamp.size).sum();
        self.memory.whereabouts.look(written, || is_open || self.probe.has_saved());
        if is_open {
            save.last_busy = Some(Instant::now());
            return Ok(Again::Soon);
        }
        if may_be_cut_off {
            return Ok(Again::Soon);
        }
        let is_junk = candidate.form == Form::File
            && piece.files().next().is_some()
            && piece.judge(self.site, candidate, &piece.root, Belief::Nothing)?
                == Verdict::Unrecognised;
        let files = surveyed(&piece, &piece.root)?;
        let is_cut_short = |file: &File| {
            file.survey.as_ref().is_some_and(|survey| survey.is_cut_short)
                && !file.path.ends_with(".distcp")
        };
        if is_junk || files.iter().any(is_cut_short) {
            return Ok(Again::OnAnyEvent);
        }
        let is_from_elsewhere = self.memory.whereabouts.is_elsewhere();
        let (unchecked_bytes, share) =
            (unchecked(&files), Share { is_from_elsewhere, ..share(files) });
        let mut record = listing.record(candidate, Facts { resumable: true, ..Facts::default() });
        record.lineage = self.uptake.lineage_after_saving(candidate, None, was_open).unwrap_or(0);
        record.companions = self.wanted.beside(&self.site.out, &candidate.path);
        record.local_program = Some(self.program).filter(|_| self.memory.whereabouts.is_here());
        if !self.queue(
            candidate,
            &piece,
            candidate.is_overwritten() || save.previous.is_some(),
            record,
            share,
        )? {
            save.last_busy = Some(Instant::now());
            return Ok(Again::Soon);
        }
        self.link_guard.inspect(|guard| guard.note_save());
        save.unchecked_bytes = unchecked_bytes;
        save.taken.extend(piece.items.into_iter().filter(|item| item.shape != FileShape::Folder));
        (save.shares, save.siblings) = (save.shares + 1, listing.siblings.clone());
        save.may_be_mixed = false;
        self.memory.shares += 1;
        self.memory.habits.insert(announced.series, (habit, save.unchecked_bytes));
        Ok(Again::OnAnyEvent)
    }

    fn take_loose(
        &mut self,
        Sighting { candidate, listing, since, .. }: &Sighting,
        look: &mut Look<'_>,
    ) -> io::Result<Again> {
        // An empty file is a flag, such as `STOP`, or has yet to be filled.
        let Some(file) = listing.files().find(|file| file.stamp.size > 0) else {
            return Ok(Again::Never);
        };
        if look.ending.is_none() && !Loose::is_still(*since) {
            return Ok(Again::Soon);
        }
        let is_cut_short = |file: &File| file.survey.as_ref().is_some_and(|own| own.is_cut_short);
        if look.is_open(file.inode) || surveyed(listing, &listing.root)?.iter().any(is_cut_short) {
            return Ok(Again::OnAnyEvent);
        }
        let state = self.crew.run_lease.pool().state();
        let captures =
            state.runs.get(&self.capturer.run).into_iter().flat_map(|run| run.captures.values());
        let numbers =
            captures.flat_map(|numbers| numbers.iter()).filter(|own| own.start < FIRST_OUTPUT);
        let checkpoints = self.memory.shares + numbers.count() as u64;
        let write =
            Write { path: &candidate.path, bytes: file.stamp.size, seen: *since, checkpoints };
        if !self.memory.loose.is_wanted(write) {
            return Ok(Again::Never);
        }
        if !self.queue_loose(candidate, listing, nanos_of(file.stamp.modified))? {
            return Ok(Again::Soon);
        }
        self.memory.loose.sent.insert(candidate.path.clone());
        Ok(Again::Never)
    }

    /// Queues a loose file. An empty listing says that the file has been removed.
    fn queue_loose(
        &mut self,
        candidate: &Candidate,
        listing: &Listing,
        time: i128,
    ) -> io::Result<bool> {
        let share = Share {
            is_loose: true,
            began: time + self.crew.seat.correction,
            index: self.crew.heartbeat.status.lock().loose_copies,
            files: listing.for_layout(false),
            ..Share::default()
        };
        let record = listing.record(candidate, Facts::default());
        let is_queued = self.queue(candidate, listing, true, record, share)?;
        self.crew.heartbeat.tell(|status| status.loose_copies += u32::from(is_queued));
        Ok(is_queued)
    }

    /// Takes hold of a share and queues it. Returns false if the files have changed since they were
    /// listed.
    fn queue(
        &mut self,
        candidate: &Candidate,
        piece: &Listing,
        must_copy: bool,
        record: Checkpoint,
        share: Share,
    ) -> io::Result<bool> {
        let capturer = &mut self.capturer;
        let Some(taken) = capturer.take(candidate, piece, must_copy)? else { return Ok(false) };
        let name = if share.is_loose {
            capturer.run.join(OTHER_NODES)
        } else {
            capturer.name_for(&record)
        };
        let name = name.map_err(io::Error::other)?;
        let capture = capturer.places.take(&record, None).map_err(io::Error::other)?;
        let held =
            HeldCheckpoint { share: Some(share), ..capturer.capture(taken, name, capture, record) };
        held.seal();
        self.backlog.push(vec![held], false);
        Ok(true)
    }

    /// Notes a checkpoint, or what a pointer names. A share is taken before the job moves its
    /// `latest` on, so that pointer would name the save before.
    fn note_wanted(&mut self, Sighting { candidate, listing, .. }: &Sighting) {
        if !self.site.is_loose(candidate) && listing.files().next().is_some() {
            self.wanted.note_checkpoint(candidate);
        } else if !is_pointers_name(candidate.name()) {
            self.wanted.pointers.read(&self.site.out, &candidate.path);
        }
    }

    fn is_last_of_series(&self, save: &Announced) -> bool {
        let status = self.crew.heartbeat.status.lock();
        status
            .saves
            .iter()
            .rfind(|other| other.series == save.series)
            .is_some_and(|last| last.path == save.path)
    }
}

/// A piece's files with their structure, from which node 0 will judge the whole save, without
/// reading the files.
fn surveyed(piece: &Listing, root: &Path) -> io::Result<Vec<File>> {
    let survey =
        |file: File| Ok(File { survey: Some(FileStructure::of(&file, &opener(root))?), ..file });
    piece.for_layout(false).into_iter().map(survey).collect()
}

impl Taker for Shares<'_> {
    fn inherit(&mut self, sighting @ Sighting { candidate, listing, .. }: &Sighting) {
        self.note_wanted(sighting);
        self.memory.saves.insert(
            candidate.path.clone(),
            LocalSave { stale: listing.items.clone(), ..LocalSave::default() },
        );
    }

    fn look(&mut self, sighting: &Sighting, look: &mut Look<'_>) -> Again {
        let Sighting { candidate: candidate @ Candidate { path, .. }, .. } = sighting;
        self.note_wanted(sighting);
        if self.site.is_loose(candidate) {
            // A file that cannot be taken is still stored with the output.
            return self.take_loose(sighting, look).unwrap_or(Again::OnAnyEvent);
        }
        let beside =
            |name: String| Path::new(candidate.parent()).join(name).to_string_lossy().into_owned();
        self.memory
            .loose
            .pointers
            .extend(self.site.layouts.siblings(candidate).into_iter().map(beside));
        let mut save = self.memory.saves.remove(path).unwrap_or_default();
        let again = self.take(&mut save, sighting, look).unwrap_or_else(|error| {
            if is_change(&error) || look.ending.is_none() {
                return Again::Soon;
            }
            self.backlog.lose(
                path.clone(),
                sighting.candidate.series(),
                &format!("this node's share could not be captured: {error}"),
            );
            Again::Never
        });
        let is_newest = self.is_last_of_series(&Announced {
            path: path.clone(),
            series: sighting.candidate.series(),
            began: 0,
            shares: 0,
        });
        self.memory.saves.insert(path.clone(), save);
        if again == Again::OnAnyEvent && !is_newest { Again::Never } else { again }
    }

    fn end_look(&mut self, look: &Look<'_>) -> Wish {
        self.memory.whereabouts.look_between_saves();
        if look.is_caught_up && !self.probe.is_saving() && !look.has_unwritten() {
            self.crew.heartbeat.status.lock().quiet_until =
                now(self.crew.run_lease.pool()) + self.crew.seat.correction;
        }
        Wish::default()
    }

    fn forget(&mut self, Sighting { candidate, listing, .. }: &Sighting) {
        self.wanted.note_gone(&self.site.out, candidate);
        if !self.site.out.join(&candidate.path).exists()
            && self.memory.loose.sent.remove(&candidate.path)
        {
            let nothing = &Listing { items: Vec::new(), ..listing.clone() };
            _ = self.queue_loose(candidate, nothing, now(self.crew.run_lease.pool()));
        }
        if let Some(save) = self.memory.saves.get_mut(&candidate.path) {
            *save = LocalSave { previous: save.began.or(save.previous), ..LocalSave::default() };
        }
    }
}
