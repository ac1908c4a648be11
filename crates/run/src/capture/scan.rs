//! Finding the candidates in an output folder, cheaply enough to do again and again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tender_layouts::{Candidate, Form};

use crate::site::Site;

/// A folder changed this recently may change again and keep its time.
const SETTLED: Duration = Duration::from_secs(2);

/// By path.
pub(crate) type Candidates = BTreeMap<String, Candidate>;

pub(crate) struct Scanner<'a> {
    site: &'a Site,
    /// A folder of one of these series is a candidate, however little is in it.
    series: BTreeSet<String>,
    /// By path. A folder is listed again only when its time has changed.
    folders: HashMap<String, Folder>,
}

#[derive(Default)]
struct Folder {
    modified: Option<SystemTime>,
    below: Vec<String>,
    candidates: Vec<Candidate>,
}

fn folder_at(path: &str) -> Candidate {
    Candidate { path: path.into(), form: Form::Folder }
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(site: &'a Site) -> Self {
        Self { site, series: BTreeSet::new(), folders: HashMap::new() }
    }

    /// One look, which also finds the barely begun successors of the stored and the local checkpoints.
    pub(crate) fn everything<'s>(
        site: &'a Site,
        stored: impl Iterator<Item = &'s String>,
    ) -> Candidates {
        let found = Self::new(site).scan("", |_| {});
        let series = found.values().map(Candidate::series).chain(stored.cloned()).collect();
        Self { series, ..Self::new(site) }.scan("", |_| {})
    }

    /// The candidates at and below a folder. `on_new` is told of each folder before it is first listed.
    pub(crate) fn scan(&mut self, top: &str, mut on_new: impl FnMut(&Path)) -> Candidates {
        let (mut before, mut found) = (std::mem::take(&mut self.folders), BTreeMap::new());
        let mut unvisited = vec![top.to_owned()];
        while let Some(path) = unvisited.pop() {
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
                    Folder { modified: is_settled.then_some(modified), ..self.list(&path) }
                }
            };
            unvisited.extend_from_slice(&folder.below);
            found.extend(folder.candidates.iter().map(|found| (found.path.clone(), found.clone())));
            self.folders.insert(path, folder);
        }
        found
    }

    /// The candidate that a folder is, if it is one.
    pub(crate) fn claim(&self, path: &str) -> Option<Candidate> {
        self.list(path).candidates.into_iter().find(|candidate| candidate.path == path)
    }

    fn list(&self, path: &str) -> Folder {
        let (layouts, itself) = (&self.site.layouts, || Folder {
            candidates: vec![folder_at(path)],
            ..Folder::default()
        });
        if layouts.is_named_folder(path) {
            return itself();
        }
        let (mut folder, mut is_told) =
            (Folder::default(), self.series.contains(&folder_at(path).series()));
        for entry in fs::read_dir(self.site.out.join(path)).into_iter().flatten().flatten() {
            let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) else {
                continue;
            };
            let child = if path.is_empty() { name } else { format!("{path}/{name}") };
            is_told = is_told || layouts.is_telling(&child);
            let candidate = kind.is_file().then(|| layouts.file(&child)).flatten();
            if (candidate.is_some() || kind.is_dir())
                && !self.site.excludes(&entry.path(), kind.is_dir())
            {
                match candidate {
                    Some(candidate) => folder.candidates.push(candidate),
                    None => folder.below.push(child),
                }
            }
        }
        // A trainer exports its last model into the folder that holds its checkpoints.
        if is_told && !folder.below.iter().any(|child| layouts.is_named_folder(child)) {
            itself()
        } else {
            folder
        }
    }
}
