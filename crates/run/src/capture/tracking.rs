//! Showing the tracker what the watcher sees, where one folder holds all of each save.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::time::{Instant, SystemTime};

use tender_checkpoints::{Belief, FileShape, ListedFile, Listing, Site, nanos_of, signposts};
use tender_layouts::{
    Candidate, Content, End, Facts, Form, Verdict, is_note, is_pointers_name, is_progress_note,
    join, name_of, parent_of,
};
use tender_pool::{LocalFile, Stamp};
use tender_saves::{Again, Disk, JobActivity, JudgedBy, SeenFile, Tracker};

use super::hold::is_change;
use super::publish::{HeldPiece, Publisher};
use super::watch::{Look, Sighting, Taker, Wish};
use crate::job::probe::Probe;
use crate::resume::uptake::Uptake;
use crate::store::backlog::Backlog;
use crate::store::settled::{FileState, Settled};

pub(crate) struct Tracking<'a> {
    pub(crate) site: &'a Site,
    pub(crate) backlog: &'a Backlog<'a>,
    pub(crate) settled: &'a Settled,
    pub(crate) probe: &'a Probe,
    pub(crate) uptake: &'a Uptake<'a>,
    pub(crate) publisher: Publisher<'a>,
    pub(crate) tracker: Tracker<HeldPiece>,
    pub(crate) started: Instant,
    /// Whether the job's status is that of a shell.
    pub(crate) has_shell: bool,
    /// When the job last wrote state of a kind that it had written before.
    pub(crate) last_rewrite: i128,
    /// The checkpoints on the disk that are some of a folder's files.
    pub(crate) spread: Vec<Candidate>,
    /// The pieces that something has kept from being read.
    pub(crate) troubled: BTreeSet<String>,
}

fn seen(item: &ListedFile) -> SeenFile {
    let ListedFile { path, inode, stamp, .. } = item;
    SeenFile {
        path: path.to_string_lossy().into(),
        size: stamp.size,
        inode: *inode,
        modified: nanos_of(stamp.modified),
    }
}

impl Tracking<'_> {
    fn job(&self, look: &Look<'_>) -> JobActivity {
        let now = self.started.elapsed();
        let has_ended = look.ending.is_some();
        let may_hide_crash = has_ended && self.may_hide_crash(self.last_rewrite);
        JobActivity {
            now,
            is_full_look: look.is_poll,
            stepped: self.probe.since_step().map(|age| now.saturating_sub(age)),
            is_saving: if has_ended {
                self.probe.has_unfinished_save()
            } else {
                self.probe.is_saving() || look.has_unwritten()
            },
            world: self.probe.least_world(),
            ending: look.ending,
            was_killed: look.was_killed,
            may_hide_crash,
            has_lost_program: may_hide_crash && self.probe.saw_python_at(self.last_rewrite),
        }
    }

    /// Whether the job may have crashed, whatever its status, as it wrote a file with this time.
    fn may_hide_crash(&self, written: i128) -> bool {
        self.has_shell && !self.probe.has_succeeded_after(written)
    }

    fn for_tracker(
        &self,
        Sighting { candidate, listing, is_late, .. }: &Sighting,
    ) -> tender_saves::Sighting {
        let is_file =
            |item: &&ListedFile| item.shape == FileShape::File || candidate.form == Form::File;
        let mut files = Vec::from_iter(listing.items.iter().filter(is_file).map(seen));
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        let folders = listing.items.iter().filter(|item| item.shape == FileShape::Folder);
        let mut beside = DefaultHasher::new();
        listing
            .siblings
            .iter()
            .for_each(|sibling| (&sibling.name, &sibling.text, sibling.modified).hash(&mut beside));
        tender_saves::Sighting {
            candidate: candidate.clone(),
            is_loose: self.is_loose(candidate, listing),
            files,
            folder_modified: folders.map(|folder| nanos_of(folder.stamp.modified)).max(),
            beside: beside.finish(),
            is_late: *is_late,
        }
    }

    fn is_loose(&self, candidate: &Candidate, listing: &Listing) -> bool {
        self.site.is_loose(candidate)
            || candidate.form == Form::File && listing.files().next().is_none()
    }

    /// Whether a loose file is a `latest` or the like, which is recorded with the checkpoint beside it.
    fn is_signpost(&self, path: &str) -> bool {
        let (layouts, parent, name) = (&self.site.layouts, parent_of(path), name_of(path));
        let pointer = Some(name)
            .filter(|name| is_pointers_name(name))
            .and_then(|name| signposts::read(&self.site.out.join(parent), name));
        let Some(pointer) = pointer else { return false };
        let target = &join(parent, name_of(pointer.target.trim().trim_end_matches('/')));
        let is_checkpoint = layouts.is_saved_folder(target)
            || layouts.saved_file(target).is_some()
            || self.publisher.wanted.on_disk.contains(target);
        is_checkpoint && self.site.out.join(target).exists() || pointer.target.trim().is_empty()
    }

    /// Whether to show a sighting to the tracker.
    fn admit(&mut self, Sighting { candidate, listing, .. }: &Sighting) -> bool {
        let path = &candidate.path;
        if !self.is_loose(candidate, listing) {
            if self.publisher.wanted.note_checkpoint(candidate) && candidate.form != Form::File {
                self.settled.forget_all(|other| candidate.contains(other));
                self.spread
                    .extend(Some(candidate.clone()).filter(|_| candidate.form == Form::Files));
            }
            return true;
        }
        if self.spread.iter().any(|checkpoint| checkpoint.contains(path)) {
            self.settled.forget_one(path);
        } else if self.is_signpost(path) {
            self.settled.set(path, FileState::Live);
        } else {
            return true;
        }
        self.tracker.grouper.withdraw(path);
        self.publisher.wanted.pointers.forget(path);
        false
    }

    fn after_error(&mut self, candidate: &Candidate, error: &io::Error, look: &Look<'_>) -> Again {
        let path = &candidate.path;
        if is_change(error) {
            return Again::Soon;
        }
        if look.ending.is_some() {
            self.backlog.lose(
                path.clone(),
                candidate.series(),
                &format!("it could not be captured: {error}"),
            );
        } else if self.troubled.insert(path.clone()) {
            self.backlog.warn(&format!(
                "{path} cannot be captured for now, and Tender keeps trying: {error}"
            ));
        }
        Again::OnAnyEvent
    }
}

impl Taker for Tracking<'_> {
    fn inherit(&mut self, sighting: &Sighting) {
        let Sighting { candidate, listing, .. } = sighting;
        if !self.admit(sighting) {
            return;
        }
        let shown = self.for_tracker(sighting);
        let mut verdict = None;
        if shown.is_loose {
            let stamp = listing.items.first().map(|item| item.stamp);
            self.settled.inherit(&candidate.path, stamp);
            self.publisher.wanted.pointers.read(&self.site.out, &candidate.path);
        } else {
            verdict = listing.glance(self.site, candidate, Belief::Nothing);
        }
        self.tracker.inherit(&shown, verdict);
    }

    fn look(&mut self, sighting: &Sighting, look: &mut Look<'_>) -> Again {
        let (candidate, path) = (&sighting.candidate, &sighting.candidate.path);
        if !self.admit(sighting) {
            return Again::Never;
        }
        let (shown, job) = (self.for_tracker(sighting), self.job(look));
        let (site, was_open) = (self.site, self.uptake.look());
        let belief = Belief::Job { world: job.world };
        let mut disk = OnDisk {
            site,
            sighting,
            look,
            belief,
            uptake: self.uptake,
            was_open,
            publisher: &mut self.publisher,
            is_text: false,
            is_loose: shown.is_loose,
        };
        let standing = self.tracker.look(&mut disk, &shown, &job);
        let is_loose = disk.is_loose;
        if let Ok(
            tender_saves::PieceState::Held { has_predecessor: true }
            | tender_saves::PieceState::Unfinished { has_predecessor: true, .. },
        ) = standing
            && (!is_note(path) || is_progress_note(path))
        {
            self.last_rewrite = self.last_rewrite.max(shown.time());
        }
        match standing {
            Err(error) => self.after_error(candidate, &error, look),
            Ok(tender_saves::PieceState::Unchanged) => Again::Never,
            Ok(tender_saves::PieceState::Ignored) => {
                self.settled.set(path, FileState::Live);
                Again::Never
            }
            Ok(tender_saves::PieceState::Held { has_predecessor }) => {
                if has_predecessor {
                    self.publisher.firsts.remove(path)
                } else {
                    self.publisher.firsts.insert(path.clone())
                };
                if is_loose {
                    self.settled.unsettle(path)
                } else {
                    self.settled.forget_one(path)
                }
                Again::Never
            }
            Ok(tender_saves::PieceState::Unfinished { again, reason, has_predecessor }) => {
                match (is_loose, has_predecessor) {
                    (true, true) if look.ending.is_some() && self.may_hide_crash(shown.time()) => {
                        self.settled.set(path, FileState::CutShort)
                    }
                    (true, true) => self.settled.unsettle(path),
                    (true, false) => self.settled.set(path, FileState::Live),
                    (false, _) => self.settled.forget_one(path),
                }
                if let Some(reason) = reason.filter(|_| look.ending.is_some()) {
                    self.backlog.skip(path.clone(), &reason);
                }
                again
            }
        }
    }

    fn forget(&mut self, Sighting { candidate, .. }: &Sighting) {
        let path = &candidate.path;
        self.spread.retain(|checkpoint| checkpoint != candidate);
        self.publisher.wanted.note_gone(&self.site.out, candidate);
        self.settled.note_gone(path);
        if let Some(reason) = self.tracker.forget(
            candidate,
            &JobActivity { now: self.started.elapsed(), ..JobActivity::default() },
        ) {
            self.backlog.skip(path.clone(), reason);
        }
    }

    fn end_look(&mut self, look: &Look<'_>) -> Wish {
        let job = self.job(look);
        let grouper = &mut self.tracker.grouper;
        let ended = grouper.advance(&job);
        self.publisher.publish(ended, grouper);
        if look.is_poll {
            self.settled
                .note_full_look(look.ending.map_or(Some(look.began), |_| None::<SystemTime>));
        }
        Wish { look_soon: grouper.is_waiting(), poll_now: grouper.wants_full_look() }
    }
}

/// The piece that the tracker is looking at.
struct OnDisk<'a, 'b, 'c> {
    site: &'a Site,
    sighting: &'a Sighting,
    look: &'a mut Look<'c>,
    belief: Belief,
    uptake: &'a Uptake<'b>,
    /// Whether the job had opened what was restored, before Tender read this piece.
    was_open: bool,
    publisher: &'a mut Publisher<'b>,
    is_text: bool,
    /// Whether the piece has turned out not to be a checkpoint.
    is_loose: bool,
}

impl OnDisk<'_, '_, '_> {
    fn listing(&self) -> &Listing {
        &self.sighting.listing
    }

    fn is_link(&self) -> bool {
        self.listing().items[0].shape == FileShape::Link
    }
}

impl Disk for OnDisk<'_, '_, '_> {
    type Hold = HeldPiece;

    fn judge(&mut self, reading: JudgedBy) -> io::Result<Verdict> {
        let Sighting { candidate, listing, .. } = self.sighting;
        match reading {
            JudgedBy::Names => listing
                .glance(self.site, candidate, self.belief)
                .ok_or(io::ErrorKind::WouldBlock.into()),
            JudgedBy::Files => listing.judge(self.site, candidate, &listing.root, self.belief),
            JudgedBy::WithoutLayout => listing.judge_without_layout(self.site, candidate),
        }
    }

    fn is_open(&mut self, file: &SeenFile) -> bool {
        self.look.is_open(file.inode)
    }

    fn has_failed(&self, file: &SeenFile) -> bool {
        self.look.failed.contains(&(file.inode, file.modified))
    }

    fn content(&mut self, file: &SeenFile) -> io::Result<Content> {
        if self.look.is_unwritten(file.inode) {
            return Ok(Content { end: End::Missing, is_text: false, is_database: false });
        }
        let listed = self
            .listing()
            .items
            .iter()
            .find(|item| item.inode == file.inode && item.path.to_string_lossy() == file.path);
        let content = match listed.filter(|_| !self.is_link()) {
            Some(listed) => {
                let path = self.listing().root.join(&listed.path);
                let content = Content::of(&file.path, &LocalFile::open(&path)?)?;
                // A file that was listed half-written must not pass for a finished write.
                let has_changed = Stamp::of(&std::fs::metadata(path)?) != listed.stamp;
                Content { end: if has_changed { End::Missing } else { content.end }, ..content }
            }
            None => Content { end: End::Reached, is_text: true, is_database: false },
        };
        self.is_text = content.is_text;
        Ok(content)
    }

    fn hold(&mut self, facts: Option<&Facts>, must_copy: bool) -> io::Result<Option<HeldPiece>> {
        let Sighting { candidate, listing, .. } = self.sighting;
        let Some(taken) = self.publisher.capturer.take(candidate, listing, must_copy)? else {
            return Ok(None);
        };
        let lineage = facts.and_then(|facts| {
            self.uptake.lineage_after_saving(candidate, Some(facts), self.was_open)
        });
        let piece = HeldPiece::new(
            candidate,
            listing,
            taken,
            facts,
            lineage.unwrap_or(self.publisher.capturer.lineage),
        );
        self.is_loose = facts.is_none();
        if self.is_loose {
            self.publisher.wanted.pointers.read(&self.site.out, &candidate.path);
            self.publisher.wanted.on_disk.remove(&candidate.path);
        }
        Ok(Some(HeldPiece {
            is_note: self.is_loose && (self.is_text || is_note(&candidate.path)),
            ..piece
        }))
    }
}
