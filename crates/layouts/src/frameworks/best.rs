//! The checkpoint that another's saved dictionary names as the best so far. Lightning loads that
//! one for `ckpt_path="best"`, so a resume needs it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use super::plain::is_saved;
use crate::names::{is_checkpoints, join, name_of};
use crate::{Candidate, TorchFacts};

/// The paths, from the output folder, of the other checkpoints that a checkpoint calls the best.
pub(super) fn named_best(candidate: &Candidate, saved: &[TorchFacts]) -> Vec<String> {
    let named = saved.iter().flat_map(|saved| {
        let paths = saved.best_paths.iter().map(|path| path.trim_end_matches('/'));
        let paths = paths.filter(|path| is_saved(name_of(path)) || is_checkpoints(name_of(path)));
        paths.map(|path| {
            from_output(path, &saved.folders, candidate.parent())
                .unwrap_or_else(|| join(candidate.parent(), name_of(path)))
        })
    });
    BTreeSet::from_iter(named.filter(|path| *path != candidate.path)).into_iter().collect()
}

/// Cuts the output folder from the start of a path that the job spelt. The job may have been on
/// another machine, so that folder is worked out from `folders`: one of them is, or holds, the folder
/// that is `parent` here.
fn from_output(path: &str, folders: &BTreeSet<String>, parent: &str) -> Option<String> {
    let readings = folders.iter().map(Path::new).filter_map(|folder| {
        let shared = Path::new(parent).ancestors().find(|own| folder.ends_with(own))?;
        let depth = shared.components().count();
        Some((depth, Path::new(path).strip_prefix(folder.ancestors().nth(depth)?).ok()?.to_str()?))
    });
    let (depth, below) = readings.min_by_key(|(depth, below)| Reverse((*depth, below.len())))?;
    // With nothing shared, the job may have spelt the folder through a link.
    (depth > 0 || parent.is_empty() || below.contains('/')).then(|| below.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Form;

    #[test]
    fn the_best_is_found_from_the_output_folder() {
        let cases: [(&str, &[&str], &str, &[&str]); 9] = [
            ("last.ckpt", &["/a/out"], "/a/out/e=1.ckpt", &["e=1.ckpt"]),
            ("e=1.ckpt", &["/a/out"], "/a/out/e=1.ckpt", &[]),
            (
                "new/last.ckpt",
                &["/a/out/new", "/a/out/top"],
                "/a/out/top/e=1.ckpt",
                &["top/e=1.ckpt"],
            ),
            ("last.ckpt", &["/a/out", "/a/out/top"], "/a/out/top/e=1.ckpt", &["top/e=1.ckpt"]),
            (
                "v_1/saves/last.ckpt",
                &["/a/v_1/saves"],
                "/a/v_0/saves/e=1.ckpt",
                &["v_0/saves/e=1.ckpt"],
            ),
            (
                "e=2-val/loss=3.ckpt",
                &["/a/out"],
                "/a/out/e=1-val/loss=2.ckpt",
                &["e=1-val/loss=2.ckpt"],
            ),
            ("link/last.ckpt", &["/disk/real"], "/disk/real/e=1.ckpt", &["link/e=1.ckpt"]),
            ("saves/iter_2.pth", &[], "work/saves/iter_1.pth", &["saves/iter_1.pth"]),
            ("iter_2.pth", &[], "accuracy", &[]),
        ];
        for (path, folders, best, expected) in cases {
            let saved = TorchFacts {
                best_paths: [best.into()].into(),
                folders: folders.iter().map(|&folder| folder.into()).collect(),
                ..TorchFacts::default()
            };
            let candidate = Candidate { path: path.into(), form: Form::File };
            assert_eq!(named_best(&candidate, &[saved]), expected, "{path}");
        }
    }
}
