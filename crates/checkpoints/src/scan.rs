//! Finding the candidates in an output folder, cheaply enough to do again and again.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tender_layouts::{Candidate, Form, is_by_product, may_hold_state, name_of};
use tender_pool::on_demand_target;

use crate::site::Site;

/// A folder changed this recently may change again and keep its time.
const SETTLED: Duration = Duration::from_secs(2);
/// The most loose files (those not named like checkpoints) that are followed, since each costs a
/// look. Of those that differ only by a number, as a dataset's do, only the highest are.
const LOOSE_MAX: usize = 2048;
const LOOSE_IN_SERIES_MAX: usize = 256;
/// A linked folder with more in it than this is a dataset, and the rest of it is not looked at.
const LINKED_FOLDERS_MAX: usize = 1000;
const LINKED_ENTRIES_MAX: usize = 20_000;

/// Candidates by path.
pub type Candidates = BTreeMap<String, Candidate>;

pub struct Scanner<'a> {
    site: &'a Site,
    /// The known series. A folder of one is a candidate, however little is in it.
    series: BTreeSet<String>,
    /// What each folder held, by path. A folder is listed again only when its time has changed.
    folders: HashMap<String, ScannedFolder>,
    finds_loose: bool,
}

#[derive(Default)]
struct ScannedFolder {
    modified: Option<SystemTime>,
    below: Vec<String>,
    /// Links to folders outside the output folder.
    linked: Vec<(String, PathBuf)>,
    candidates: Vec<Candidate>,
    loose: Vec<Candidate>,
}

fn folder_at(path: &str) -> Candidate {
    Candidate { path: path.into(), form: Form::Folder }
}

impl<'a> Scanner<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, series: BTreeSet::new(), folders: HashMap::new(), finds_loose: false }
    }

    /// Makes the scanner also find the other files and links that may be part of a save. See
    /// [`Site::is_loose`].
    pub fn with_loose(self) -> Self {
        Self { finds_loose: true, ..self }
    }

    /// Where the links that the last scan followed lead.
    pub fn linked_folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.folders.values().flat_map(|folder| &folder.linked).map(|(_, target)| target)
    }

    /// Scans the whole output folder once, also finding the barely begun successors of the stored
    /// and the local checkpoints.
    pub fn everything<'s>(site: &'a Site, stored: impl Iterator<Item = &'s String>) -> Candidates {
        let found = Self::new(site).scan("", |_| {});
        let series = found.values().map(Candidate::series).chain(stored.cloned()).collect();
        Self { series, ..Self::new(site) }.scan("", |_| {})
    }

    /// The candidates at and below a folder. `on_new` is told of each folder before it is first listed.
    pub fn scan(&mut self, top: &str, mut on_new: impl FnMut(&Path)) -> Candidates {
        let (mut before, mut found) = (std::mem::take(&mut self.folders), BTreeMap::new());
        // The shallowest folders come first, and what links lead to comes last.
        let (mut own, mut linked) = (VecDeque::new(), VecDeque::new());
        if self.site.link_above(top).is_some() { &mut linked } else { &mut own }
            .push_back(top.to_owned());
        let (mut loose, mut linked_count) = (0, 0);
        loop {
            let is_linked = own.is_empty();
            linked_count += usize::from(is_linked);
            let Some(path) = own
                .pop_front()
                .or_else(|| linked.pop_front().filter(|_| linked_count <= LINKED_FOLDERS_MAX))
            else {
                return found;
            };
            let local = self.site.out.join(&path);
            let Ok(modified) = fs::metadata(&local).and_then(|metadata| metadata.modified()) else {
                continue;
            };
            let folder = match before.remove(&path) {
                Some(folder) if folder.modified == Some(modified) => folder,
                known => {
                    if known.is_none() {
                        on_new(&local);
                    }
                    let is_settled = modified.elapsed().is_ok_and(|age| age > SETTLED);
                    ScannedFolder {
                        modified: is_settled.then_some(modified),
                        ..self.list(&path, is_linked)
                    }
                }
            };
            if is_linked { &mut linked } else { &mut own }.extend(folder.below.iter().cloned());
            linked.extend(folder.linked.iter().map(|(link, _)| link.clone()));
            let room = LOOSE_MAX.saturating_sub(loose);
            loose += folder.loose.len();
            let all = folder.candidates.iter().chain(folder.loose.iter().take(room));
            found.extend(all.map(|found| (found.path.clone(), found.clone())));
            self.folders.insert(path, folder);
        }
    }

    /// The candidate that a folder is, if it is one.
    pub fn claim(&self, path: &str) -> Option<Candidate> {
        self.list(path, false).candidates.into_iter().find(|candidate| candidate.path == path)
    }

    fn list(&self, path: &str, is_linked: bool) -> ScannedFolder {
        let (layouts, itself) = (&self.site.layouts, || ScannedFolder {
            candidates: vec![folder_at(path)],
            ..ScannedFolder::default()
        });
        if layouts.is_saved_folder(path) {
            return itself();
        }
        let (mut folder, mut is_told) =
            (ScannedFolder::default(), self.series.contains(&folder_at(path).series()));
        let entries = fs::read_dir(self.site.out.join(path)).into_iter().flatten().flatten();
        let mut loose = BTreeMap::<_, Vec<_>>::new();
        for entry in entries.take(if is_linked { LINKED_ENTRIES_MAX } else { usize::MAX }) {
            let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) else {
                continue;
            };
            let child = if path.is_empty() { name } else { format!("{path}/{name}") };
            is_told = is_told || layouts.is_telling(&child);
            let is_file = kind.is_file()
                || kind.is_symlink()
                    && on_demand_target(&entry.path()).is_some_and(|file| file.is_file());
            let candidate = if is_file { layouts.saved_file(&child) } else { None };
            let is_loose = self.finds_loose && !is_by_product(&child);
            let is_wanted = candidate.is_some() || kind.is_dir() || kind.is_symlink();
            if is_wanted && self.site.excludes(&entry.path(), kind.is_dir()) {
                continue;
            }
            let target = if kind.is_symlink() && !is_linked {
                self.site.linked_folder(&entry.path())
            } else {
                None
            };
            if let Some(candidate) = candidate {
                folder.candidates.push(candidate);
            } else if let Some(target) = target {
                folder.linked.push((child, target));
            } else if kind.is_dir() {
                folder.below.push(child);
            } else if is_loose && (kind.is_file() || kind.is_symlink()) {
                loose.entry(tender_saves::shape_of(name_of(&child))).or_default().push(child);
            }
        }
        // This is asked last, since a dataset has many files and few of them are reached.
        let is_followed = |path: &String| {
            may_hold_state(path) && !self.site.excludes(&self.site.out.join(path), false)
        };
        for mut series in loose.into_values() {
            series.sort_unstable_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
            let highest = series.into_iter().filter(is_followed).take(LOOSE_IN_SERIES_MAX);
            folder.loose.extend(highest.map(|path| Candidate { path, form: Form::File }));
        }
        // A trainer exports its last model into the folder that holds its checkpoints.
        if is_told && !folder.below.iter().any(|child| layouts.is_saved_folder(child)) {
            itself()
        } else {
            folder
        }
    }
}
