//! The older checkpoints that a job keeps because of their scores.
//!
//! A job that puts a score or the word `best` in each file's name, and deletes some of those files,
//! keeps its best few. It will pick or average them when it ends, so a later one does not replace
//! them. Until its first deletion, any of the few files that it has saved may be among those.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{Candidate, Form, name_of, numbers_in, training_folder, words};

/// A job that keeps more is taken to keep milestones, which would make a resume slow.
pub(crate) const KEPT_MAX: usize = 8;

/// The series that a job has shown it prunes by score.
#[derive(Default)]
pub struct TopK(BTreeSet<String>);

/// The series of a file whose name shows that the job chose it by a score.
pub fn scored_series(path: &str) -> Option<String> {
    let name = name_of(path);
    let has_score = numbers_in(name).any(|number| number.is_score())
        || numbers_in(name).next().is_some() && words(name).any(|word| word == "best");
    has_score.then(|| Candidate { path: path.into(), form: Form::File }.series())
}

fn by_series<'a>(paths: impl Iterator<Item = &'a String>) -> BTreeMap<String, Vec<&'a String>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (series, path) in paths.filter_map(|path| Some((scored_series(path)?, path))) {
        groups.entry(series).or_default().push(path);
    }
    groups
}

impl TopK {
    /// Takes up what an earlier attempt learnt, from the paths that one of its saves named.
    pub fn recall(&mut self, targets: &[String]) {
        let several = by_series(targets.iter()).into_iter().filter(|(_, paths)| paths.len() > 1);
        self.0.extend(several.map(|(series, _)| series));
    }

    /// Records that the job has deleted a checkpoint. Folders are left out, since they hold the
    /// checkpoints that are too large to restore several of.
    pub fn note_deleted(&mut self, candidate: &Candidate) {
        if candidate.form == Form::File {
            self.0.extend(scored_series(&candidate.path));
        }
    }

    /// Those of the checkpoints on the disk that belong with a save at `path`.
    pub fn kept_beside(&self, path: &str, on_disk: &BTreeSet<String>) -> Vec<String> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let of_trial = on_disk.iter().filter(|other| path.starts_with(training_folder(other)));
        let kept = by_series(of_trial)
            .into_iter()
            .filter(|(series, paths)| self.0.contains(series) && paths.len() <= KEPT_MAX);
        kept.flat_map(|(_, paths)| paths).cloned().collect()
    }
}

/// Whether a later save, which names `later`, shows that the job has since deleted a scored file.
pub(crate) fn is_displaced(path: &str, later: &[String]) -> bool {
    names_series_of(path, later) && later.iter().all(|own| own != path)
}

/// Whether a save, which names `targets`, says which files of a scored file's series the job keeps.
pub(crate) fn names_series_of(path: &str, targets: &[String]) -> bool {
    let Some(series) = scored_series(path) else { return false };
    let mut of_trial = targets.iter().filter(|own| training_folder(own) == training_folder(path));
    of_trial.any(|own| scored_series(own).as_ref() == Some(&series))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(deleted: &str, on_disk: &[String]) -> Vec<String> {
        let mut top = TopK::default();
        top.note_deleted(&Candidate { path: deleted.into(), form: Form::File });
        top.kept_beside("last.pt", &on_disk.iter().cloned().collect())
    }

    #[test]
    fn only_a_few_scored_files_of_a_series_that_the_job_prunes_are_kept() {
        let scored = Vec::from_iter((1..=9).map(|epoch| format!("epoch{epoch}-loss0.5.pt")));
        assert_eq!(kept("epoch0-loss0.9.pt", &scored[..3]), scored[..3]);
        assert_eq!(kept("epoch0-loss0.9.pt", &scored), [""; 0]);
        assert_eq!(kept("epoch0-acc0.9.pt", &scored[..3]), [""; 0]);
        assert_eq!(kept("epoch0.pt", &["epoch1.pt".into(), "epoch2.pt".into()]), [""; 0]);
    }
}
