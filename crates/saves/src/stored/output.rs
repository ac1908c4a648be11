//! Which version of a run's output each of its state files is restored from.
//!
//! Most come from the newest. But when a save is passed over, the files that it had in the output
//! go back with it.

use std::collections::BTreeMap;

use crate::numbering::series_of;

/// One version of a run's output.
pub struct StoredOutput<'a> {
    /// The files that were saved with this version. Empty if it is only a snapshot.
    pub files: &'a [String],
    /// Whether a resume passes over this version's save.
    pub is_skipped: bool,
}

/// Takes a run's outputs, oldest first. Returns, by series, the output that has the files of that
/// series as the resume needs them, or `None` if they must be left out. Other series are not named.
pub fn outputs_to_undo(outputs: &[StoredOutput<'_>]) -> BTreeMap<String, Option<usize>> {
    let (mut sound, mut undone) = (BTreeMap::new(), BTreeMap::new());
    for (at, output) in outputs.iter().enumerate() {
        for path in output.files {
            let series = series_of(path);
            if output.is_skipped {
                let source = sound.get(&series).copied().or(at.checked_sub(1));
                undone.entry(series).or_insert(source);
            } else {
                undone.remove(&series);
                sound.insert(series, at);
            }
        }
    }
    undone
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_of_a_skipped_save_go_back() {
        let files = [["state_1.json"], ["state_2.json"], ["notes.txt"]]
            .map(|paths| paths.map(String::from));
        let outputs = [(&files[0][..], false), (&[], false), (&files[1], true), (&files[2], false)];
        let outputs = outputs.map(|(files, is_skipped)| StoredOutput { files, is_skipped });
        assert_eq!(outputs_to_undo(&outputs), [("state_#.json".into(), Some(0))].into());
        assert_eq!(outputs_to_undo(&outputs[2..]), [("state_#.json".into(), None)].into());
    }

    #[test]
    fn one_trials_sound_save_does_not_stand_for_anothers() {
        let files = [["lr0.1/agent.pkl"], ["lr0.2/agent.pkl"]].map(|paths| paths.map(String::from));
        let outputs = [(&files[0], false), (&files[0], true), (&files[1], false)];
        let outputs = outputs.map(|(files, is_skipped)| StoredOutput { files, is_skipped });
        assert_eq!(outputs_to_undo(&outputs), [("lr0.1/agent.pkl".into(), Some(0))].into());
    }
}
