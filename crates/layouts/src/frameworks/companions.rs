//! The other checkpoints that a checkpoint's saved dictionary names, and that a resume so needs: the
//! best so far, which Lightning loads for `ckpt_path="best"`, and a script's own list of its best few.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use crate::names::{is_checkpoints, join, name_of, numbers_in};
use crate::{Candidate, Form, TorchFacts, is_tensors};

/// The paths, from the output folder, of the other checkpoints that a checkpoint names.
pub(super) fn named_by(candidate: &Candidate, saved: &[TorchFacts]) -> Vec<String> {
    let mut named = BTreeSet::new();
    for saved in saved {
        let mentions = &saved.mentions;
        // Lightning lists every checkpoint if it is told to keep them all, and so does Composer,
        // whose checkpoints have a file for each rank.
        let is_own_list = candidate.form == Form::File && mentions.folders.is_empty();
        let paths = mentions.best.iter().chain(mentions.listed.iter().filter(|_| is_own_list));
        let paths = paths.map(|path| path.trim_end_matches('/'));
        let paths = paths.filter(|path| is_tensors(path) || is_checkpoints(name_of(path)));
        named.extend(paths.map(|path| {
            from_output(path, &mentions.folders, candidate.parent())
                .unwrap_or_else(|| join(candidate.parent(), name_of(path)))
        }));
        named.extend(at_best_count(candidate, saved));
    }
    named.remove(&candidate.path);
    named.into_iter().collect()
}

/// The path that a checkpoint would have had at its `best_epoch` or `best_step`.
fn at_best_count(candidate: &Candidate, saved: &TorchFacts) -> Option<String> {
    let name = candidate.name();
    let [number] = &Vec::from_iter(numbers_in(name))[..] else { return None };
    let own: u64 = name[number.at.clone()].parse().ok()?;
    let best = ["epoch", "step", "iter"].into_iter().find_map(|unit| {
        let (now, best) = (saved.counts.get(unit)?, saved.counts.get(&format!("best_{unit}"))?);
        // A name may count from 1 where the dictionary counts from 0, or the reverse.
        own.checked_sub(now.checked_sub(*best)?).filter(|_| own.abs_diff(*now) <= 1)
    })?;
    let width = if name[number.at.clone()].starts_with('0') { number.at.len() } else { 0 };
    let (before, after) = (&name[..number.at.start], &name[number.at.end..]);
    Some(join(candidate.parent(), &format!("{before}{best:0width$}{after}")))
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
            let mut saved = TorchFacts::default();
            saved.mentions.best.insert(best.into());
            saved.mentions.folders.extend(folders.iter().map(|&folder| folder.into()));
            let candidate = Candidate { path: path.into(), form: Form::File };
            assert_eq!(named_by(&candidate, &[saved]), expected, "{path}");
        }
    }

    #[test]
    fn the_best_epoch_names_its_checkpoint() {
        for (path, epoch, expected) in [
            ("a/epoch_12.pt", 12, &["a/epoch_3.pt"][..]),
            ("ckpt_012.pt", 11, &["ckpt_004.pt"]),
            ("step_4000.pt", 12, &[]),
            ("epoch_3.pt", 3, &[]),
        ] {
            let counts = [("epoch".into(), epoch), ("best_epoch".into(), 3)].into();
            let candidate = Candidate { path: path.into(), form: Form::File };
            let saved = TorchFacts { counts, ..TorchFacts::default() };
            assert_eq!(named_by(&candidate, &[saved]), expected, "{path}");
        }
    }
}
