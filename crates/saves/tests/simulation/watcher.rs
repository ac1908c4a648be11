//! A disk in memory, and a watcher that shows it to the tracker as `tender run` does.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;
use tender_layouts::{
    Candidate, Content, End, Evidence, Facts, File, FileStructure, Form, Layouts, TorchFacts,
    Verdict, name_of,
};
use tender_saves::{
    Again, Disk, Ending, History, JobActivity, JudgedBy, PieceState, SeenFile, Sighting, Tracker,
};

use crate::store::{Binding, Copy, Hold, Store};
use crate::trainer::{Action, Format, Origin, SECOND, Schedule};

#[derive(Clone, Copy)]
struct OnDisk {
    origin: Origin,
    modified: u64,
    is_open: bool,
    is_whole: bool,
}

impl OnDisk {
    fn size(&self) -> u64 {
        if self.is_whole { self.origin.size } else { self.origin.size / 2 }
    }
}

/// One piece's files, by their paths from its root.
struct Seen<'a> {
    layouts: &'a Layouts,
    sighting: &'a Sighting,
    files: &'a BTreeMap<String, OnDisk>,
}

impl Disk for Seen<'_> {
    type Hold = Hold;

    fn judge(&mut self, reading: JudgedBy) -> io::Result<Verdict> {
        let file = |(path, file): (&String, &OnDisk)| {
            let Origin { format, step, has_optimizer, .. } = file.origin;
            let torch = match format {
                Format::Torch { has_step } if file.is_whole => {
                    let step = Some(step).filter(|_| has_step);
                    Some(TorchFacts { is_dict: true, has_optimizer, step, ..TorchFacts::default() })
                }
                _ => None,
            };
            let is_tensors = matches!(format, Format::Torch { .. } | Format::Safetensors);
            let survey = FileStructure {
                is_cut_short: is_tensors && !file.is_whole,
                has_tensors: is_tensors && file.is_whole,
                torch,
            };
            let survey = Some(survey).filter(|_| reading != JudgedBy::Names);
            File {
                path: path.clone(),
                size: file.size(),
                modified: Some(nanos(file.modified)),
                survey,
            }
        };
        let evidence = &Evidence {
            candidate: &self.sighting.candidate,
            files: &Vec::from_iter(self.files.iter().map(file)),
            siblings: Some(&[]),
            world: 1,
            open: &|_| Err(io::ErrorKind::WouldBlock.into()),
        };
        match reading {
            JudgedBy::WithoutLayout => self.layouts.judge_without_layout(evidence),
            _ => self.layouts.judge_saved(evidence),
        }
    }

    fn is_open(&mut self, file: &SeenFile) -> bool {
        self.files[&file.path].is_open
    }

    fn content(&mut self, file: &SeenFile) -> io::Result<Content> {
        let OnDisk { origin, is_whole, .. } = self.files[&file.path];
        let end = match origin.format {
            Format::Opaque => End::Unknown,
            _ if is_whole => End::Reached,
            _ => End::Missing,
        };
        Ok(Content { end, is_text: origin.format == Format::Json, is_database: false })
    }

    fn hold(&mut self, facts: Option<&Facts>, _: bool) -> io::Result<Option<Hold>> {
        let files =
            self.files.values().map(|file| Copy { origin: file.origin, is_whole: file.is_whole });
        let candidate = self.sighting.candidate.clone();
        Ok(Some(Hold { candidate, facts: facts.cloned(), files: files.collect() }))
    }
}

fn nanos(milliseconds: u64) -> i128 {
    i128::from(milliseconds) * 1_000_000
}

/// A piece on the disk.
struct Piece {
    sighting: Sighting,
    files: BTreeMap<String, OnDisk>,
}

struct Watcher<'a> {
    layouts: Layouts,
    pieces: BTreeMap<String, Piece>,
    /// By path, those that have changed or asked for another look.
    due: BTreeSet<String>,
    /// Those that wait for a file that makes no event of its own.
    stalled: BTreeSet<String>,
    gone: Vec<Candidate>,
    tracker: Tracker<Hold>,
    store: Store,
    job: JobActivity,
    schedule: &'a Schedule,
    is_told: bool,
}

impl Watcher<'_> {
    /// The piece that a file belongs to, and its path in that.
    fn piece_of(&self, path: &str) -> (Sighting, String) {
        let mut folders = path.match_indices('/').map(|(end, _)| &path[..end]);
        let folder = folders.find(|folder| self.layouts.is_saved_folder(folder));
        let inner = folder.map_or(name_of(path), |folder| &path[folder.len() + 1..]);
        let folder = folder.map(|path| Candidate { path: path.into(), form: Form::Folder });
        let named = folder.or_else(|| self.layouts.saved_file(path));
        let is_loose = named.is_none();
        let candidate = named.unwrap_or(Candidate { path: path.into(), form: Form::File });
        (
            Sighting {
                candidate,
                is_loose,
                files: Vec::new(),
                folder_modified: None,
                beside: 0,
                is_late: false,
            },
            inner.into(),
        )
    }

    fn act(&mut self, time: u64, action: &Action) {
        match action {
            Action::Open(path, Origin { save, format, .. }) if self.is_told => {
                println!("{time:>7} open {path} of save {save}, {format:?}")
            }
            Action::Step if !self.schedule.has_probe => {}
            _ if self.is_told => println!("{time:>7} {action:?}"),
            _ => {}
        }
        let (Action::Open(path, _) | Action::Close(path) | Action::Delete(path)) = action else {
            self.job.stepped =
                Some(Duration::from_millis(time)).filter(|_| self.schedule.has_probe);
            return;
        };
        let (sighting, inner) = self.piece_of(path);
        let key = sighting.candidate.path.clone();
        let piece =
            self.pieces.entry(key.clone()).or_insert(Piece { sighting, files: BTreeMap::new() });
        match action {
            Action::Open(_, origin) => {
                piece.files.insert(
                    inner,
                    OnDisk { origin: *origin, modified: time, is_open: true, is_whole: false },
                );
            }
            Action::Close(_) => {
                let file = piece.files.get_mut(&inner).unwrap();
                *file = OnDisk { modified: time, is_open: false, is_whole: true, ..*file };
            }
            _ => {
                piece.files.remove(&inner);
                piece.sighting.folder_modified = Some(nanos(time));
            }
        }
        if piece.files.is_empty() {
            self.gone.extend(self.pieces.remove(&key).map(|piece| piece.sighting.candidate));
        }
        self.due.insert(key);
        self.due.append(&mut self.stalled);
    }

    fn look(&mut self, now: u64, is_late: bool) {
        self.job.now = Duration::from_millis(now);
        for candidate in self.gone.drain(..) {
            self.tracker.forget(&candidate, &self.job);
        }
        let mut due = Vec::from_iter(
            std::mem::take(&mut self.due).into_iter().filter(|path| self.pieces.contains_key(path)),
        );
        due.sort_by_key(|path| self.pieces[path].files.values().map(|file| file.modified).max());
        for path in due {
            let Piece { sighting, files } = self.pieces.get_mut(&path).unwrap();
            let seen = |(path, file): (&String, &OnDisk)| SeenFile {
                path: path.clone(),
                size: file.size(),
                inode: 1,
                modified: nanos(file.modified),
            };
            (sighting.files, sighting.is_late) = (files.iter().map(seen).collect(), is_late);
            let disk = &mut Seen { layouts: &self.layouts, sighting, files };
            let standing = self.tracker.look(disk, sighting, &self.job).unwrap();
            if self.is_told && matches!(standing, PieceState::Held { .. }) {
                println!("{now:>7}     held {path}");
            }
            match standing {
                PieceState::Unfinished { again: Again::Soon, .. } => _ = self.due.insert(path),
                PieceState::Unfinished { .. } => _ = self.stalled.insert(path),
                _ => {}
            }
        }
        for ended in self.tracker.grouper.advance(&self.job) {
            if self.is_told {
                let pieces =
                    ended.pieces.iter().map(|(path, hold)| (path, hold.files[0].origin.save));
                println!(
                    "{now:>7}     SAVE {} {:?} {:?}",
                    ended.id,
                    ended.fate,
                    Vec::from_iter(pieces)
                );
            }
            self.store.publish(ended, &mut self.tracker.grouper, now);
        }
    }
}

/// Plays a schedule, and returns what is in the pool afterwards.
pub(crate) fn watch(
    schedule: &Schedule,
    binding: Binding,
    random: &mut SmallRng,
    is_told: bool,
) -> Store {
    // The pool is slow enough for a kill to come between two commits, and never falls far behind.
    const BACKLOG_MAX: u64 = 8 * SECOND;
    let commits =
        schedule.actions.iter().filter(|(_, action)| matches!(action, Action::Close(_))).count()
            as u64
            * 2;
    let mut watcher = Watcher {
        layouts: Layouts::default(),
        pieces: BTreeMap::new(),
        due: BTreeSet::new(),
        stalled: BTreeSet::new(),
        gone: Vec::new(),
        tracker: Tracker::new(&History::default()),
        store: Store::new(
            binding,
            schedule.keep_last,
            random.random_range(1..300).min(BACKLOG_MAX / (commits + 1)),
        ),
        job: JobActivity { is_full_look: true, world: 1, ..JobActivity::default() },
        schedule,
        is_told,
    };
    let slowest = [2, 15, 150][random.random_range(0..3)];
    let (mut actions, mut now, mut changed) = (schedule.actions.iter().peekable(), 0, 0);
    loop {
        let is_waiting = !watcher.due.is_empty() || watcher.tracker.grouper.is_waiting();
        let tick = if !is_waiting {
            u64::MAX
        } else if now < changed + 7 * SECOND {
            now + 250
        } else {
            now + 5 * SECOND
        };
        // The order of a job's files is learnt from its first save, so that one must be seen before it is written over.
        let mut event =
            actions.peek().map_or(u64::MAX, |(time, _)| time + random.random_range(1..=slowest));
        let mut firsts = schedule.saves.iter().map(|saves| saves[1].began - 1);
        if let Some(last_chance) = firsts.find(|time| now < *time && *time < event) {
            event = last_chance;
        }
        now = tick.min(event);
        while let Some((time, action)) = actions.next_if(|(time, _)| *time <= now) {
            changed = now;
            watcher.act(*time, action);
        }
        if now > schedule.killed {
            break;
        }
        watcher.look(now, false);
    }
    if !schedule.is_power_cut {
        watcher
            .pieces
            .values_mut()
            .flat_map(|piece| piece.files.values_mut())
            .for_each(|file| file.is_open = false);
        watcher.due.append(&mut watcher.stalled);
        // A shell may hide the kill, and exit with 0.
        let is_hidden = random.random_ratio(1, 4);
        watcher.job.ending = Some(if is_hidden { Ending::Succeeded } else { Ending::Died });
        (watcher.job.was_killed, watcher.job.may_hide_crash) = (!is_hidden, is_hidden);
        watcher.look(schedule.killed + 5, false);
    }
    watcher.store.commit_until(if schedule.is_power_cut { schedule.killed } else { u64::MAX });
    watcher.store
}
