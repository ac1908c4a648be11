//! Finding the candidates in an output folder, cheaply enough to do again and again.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tender_layouts::Candidate;

use crate::output::Exclusions;

/// A folder changed this recently may change again and keep its time.
const SETTLED: Duration = Duration::from_secs(2);

pub(crate) struct Scanner<'a> {
    out: &'a Path,
    exclusions: &'a Exclusions,
    /// By path. A folder is listed again only when its time has changed.
    folders: HashMap<String, Folder>,
}

#[derive(Default)]
struct Folder {
    modified: Option<SystemTime>,
    below: Vec<String>,
    candidates: Vec<Candidate>,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(out: &'a Path, exclusions: &'a Exclusions) -> Self {
        Self { out, exclusions, folders: HashMap::new() }
    }

    /// The candidates, by path. `on_new` is told of each folder before it is first listed.
    pub(crate) fn scan(&mut self, on_new: impl FnMut(&Path)) -> BTreeMap<String, Candidate> {
        self.scan_below("", on_new)
    }

    pub(crate) fn scan_below(
        &mut self,
        top: &str,
        mut on_new: impl FnMut(&Path),
    ) -> BTreeMap<String, Candidate> {
        let (mut before, mut found) = (std::mem::take(&mut self.folders), BTreeMap::new());
        let mut unvisited = vec![top.to_owned()];
        while let Some(path) = unvisited.pop() {
            let local = self.out.join(&path);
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

    fn list(&self, path: &str) -> Folder {
        let mut folder = Folder::default();
        for entry in fs::read_dir(self.out.join(path)).into_iter().flatten().flatten() {
            let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) else {
                continue;
            };
            let child = if path.is_empty() { name } else { format!("{path}/{name}") };
            let candidate = Candidate::at(&child, kind.is_dir()).filter(|_| !kind.is_symlink());
            if (candidate.is_some() || kind.is_dir())
                && !self.exclusions.covers(&entry.path(), kind.is_dir())
            {
                match candidate {
                    Some(candidate) => folder.candidates.push(candidate),
                    None => folder.below.push(child),
                }
            }
        }
        folder
    }
}
