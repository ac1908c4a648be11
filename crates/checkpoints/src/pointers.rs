//! The links and small files in which a job names the checkpoints that it means to keep.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use tender_layouts::{is_note, may_name_checkpoints, name_of, parent_of, training_folder};

/// The largest pointer file that is read. Ray Train's list of a thousand checkpoints, with their
/// metrics, is smaller.
const TEXT_BYTES_MAX: u64 = 4 << 20;
const NOTE_BYTES_MAX: u64 = 256 << 10;

enum PointerTarget {
    /// Where a link leads, from the output folder.
    Path(PathBuf),
    /// Every part of every path in a text.
    Names(BTreeSet<String>),
}

/// The pointers in an output folder, by path.
#[derive(Default)]
pub struct Pointers(BTreeMap<String, PointerTarget>);

impl Pointers {
    /// Takes note of what is at this path now.
    pub fn read(&mut self, out: &Path, path: &str) {
        match read(out, path) {
            Some(pointer) => self.0.insert(path.into(), pointer),
            None => self.0.remove(path),
        };
    }

    pub fn forget(&mut self, path: &str) {
        self.0.remove(path);
    }

    /// The checkpoints, among those given, that the pointer at this path names.
    pub fn targets_of<'a>(&self, path: &str, checkpoints: &'a BTreeSet<String>) -> Vec<&'a String> {
        let is_named = |checkpoint: &&String| match self.0.get(path) {
            Some(PointerTarget::Path(target)) => target.starts_with(checkpoint),
            Some(PointerTarget::Names(names)) => {
                names.contains(name_of(checkpoint))
                    && Path::new(checkpoint).starts_with(parent_of(path))
            }
            None => false,
        };
        checkpoints.iter().filter(is_named).collect()
    }

    /// The checkpoints that any pointer names, ignoring pointers in a different trial from `path`.
    pub fn targets_beside(&self, path: &str, checkpoints: &BTreeSet<String>) -> Vec<String> {
        let own = self.0.keys().filter(|pointer| path.starts_with(training_folder(pointer)));
        let targets =
            BTreeSet::from_iter(own.flat_map(|pointer| self.targets_of(pointer, checkpoints)));
        targets.into_iter().cloned().collect()
    }
}

fn read(out: &Path, path: &str) -> Option<PointerTarget> {
    let local = out.join(path);
    let metadata = fs::symlink_metadata(&local).ok()?;
    if metadata.is_symlink() {
        let mut target = PathBuf::new();
        for part in local.with_file_name(fs::read_link(&local).ok()?).components() {
            match part {
                Component::ParentDir => _ = target.pop(),
                part => target.push(part),
            }
        }
        // A link may spell the output folder by another of its names.
        let spelt_otherwise = || Some(local.canonicalize().ok()?.strip_prefix(out).ok()?.into());
        return target
            .strip_prefix(out)
            .ok()
            .map(Into::into)
            .or_else(spelt_otherwise)
            .map(PointerTarget::Path);
    }
    let is_all_pointers = may_name_checkpoints(path);
    let most = if is_all_pointers { TEXT_BYTES_MAX } else { NOTE_BYTES_MAX };
    if !(is_all_pointers || is_note(path)) || !metadata.is_file() || metadata.len() > most {
        return None;
    }
    let text = fs::read_to_string(&local).ok()?;
    let words = text.split(|c: char| c.is_whitespace() || "\"',:[]{}".contains(c));
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    // Any other note names only what follows a key such as `best_checkpoint`.
    let named =
        (0..words.len()).filter(|&at| is_all_pointers || at > 0 && words[at - 1].contains("best"));
    let names = BTreeSet::from_iter(named.flat_map(|at| words[at].split('/')).map(String::from));
    Some(PointerTarget::Names(names))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_and_pointer_files_name_checkpoints_and_logs_do_not() {
        let out = tempfile::tempdir().unwrap();
        let out = out.path();
        fs::create_dir(out.join("saves")).unwrap();
        std::os::unix::fs::symlink("../saves/step_1/model.pt", out.join("saves/chosen.pt"))
            .unwrap();
        fs::write(out.join("best.json"), r#"{"path": "/old/out/saves/step_2"}"#).unwrap();
        fs::write(out.join("history.json"), r#"{"all": ["step_3"], "best_path": "saves/step_4"}"#)
            .unwrap();
        let mut pointers = Pointers::default();
        ["saves/chosen.pt", "best.json", "history.json"]
            .iter()
            .for_each(|path| pointers.read(out, path));
        let checkpoints = [1, 2, 3, 4, 20].map(|step| format!("saves/step_{step}")).into();
        assert_eq!(
            pointers.targets_beside("saves/step_20", &checkpoints),
            ["saves/step_1", "saves/step_2", "saves/step_4"]
        );
    }
}
