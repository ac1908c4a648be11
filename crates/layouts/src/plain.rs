//! A plain `torch.save` to one file, which the next save may overwrite in place.

use std::io;

use crate::{Evidence, Facts, File, Layout, Number, Verdict, name_of, numbers_in};

const EXTENSIONS: [&str; 6] = [".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar", ".bin"];
/// A path with one of these in it is meant as a checkpoint.
const HINTS: [&str; 12] = [
    "ckpt",
    "checkpoint",
    "model",
    "weights",
    "state",
    "last",
    "latest",
    "best",
    "epoch",
    "step",
    "snapshot",
    "optim",
];
/// Parts of a model exported by `save_pretrained`, which belong with the files beside them.
const EXPORTED: [&str; 4] =
    ["training_args.", "pytorch_model", "adapter_model.", "diffusion_pytorch_model"];

pub(crate) struct TorchSave;

impl Layout for TorchSave {
    fn name(&self) -> &'static str {
        "torch-save"
    }

    fn is_folder(&self) -> bool {
        false
    }

    fn claim<'a>(&self, path: &'a str, is_folder: bool) -> Option<&'a str> {
        let name = name_of(path);
        if is_folder || !EXTENSIONS.iter().any(|extension| name.ends_with(extension)) {
            return None;
        }
        let mut words = path.split(|c: char| !c.is_alphanumeric());
        let is_temporary =
            name.starts_with('.') || words.any(|word| matches!(word, "tmp" | "temp" | "partial"));
        let is_exported = EXPORTED.iter().any(|start| name.starts_with(start));
        // A folder of numbered tensors is a dataset or a cache, and may have millions.
        let is_numbered = path.contains('/') && path.contains(|c: char| c.is_ascii_digit());
        let may_be = is_hinted(path) || !(name.ends_with(".bin") || is_numbered);
        (may_be && !is_temporary && !is_exported).then_some(path)
    }

    fn looks_finished(&self, files: &[File]) -> bool {
        files.iter().any(|file| file.size > 0)
    }

    fn may_be_begun(&self, files: &[File]) -> bool {
        files.iter().all(|file| file.size == 0 && is_hinted(&file.path))
    }

    fn judge(&self, evidence: &Evidence<'_>) -> io::Result<Verdict> {
        let [file] = evidence.files else { return Ok(Verdict::Unrecognised) };
        let outline = evidence.outline(file)?;
        let Some(saved) = outline.torch else {
            let start = (evidence.open)(file)?.read_vec(0, file.size.min(4) as usize)?;
            let is_cut =
                outline.format.is_none() && start == b"PK\x03\x04" && is_hinted(evidence.path);
            return Ok(if is_cut {
                Verdict::Torn("it is cut short".into())
            } else {
                Verdict::Unrecognised
            });
        };
        if !(saved.is_dict && !outline.tensors.is_empty()
            || saved.step.is_some()
            || saved.has_optimizer
            || is_hinted(evidence.path))
        {
            return Ok(Verdict::Unrecognised);
        }
        let step = saved.step.or_else(|| step_in(evidence.path));
        Ok(Verdict::Whole(Facts { step, resumable: saved.has_optimizer, ..Facts::default() }))
    }
}

fn is_hinted(path: &str) -> bool {
    let path = path.to_lowercase();
    HINTS.iter().any(|hint| path.contains(hint))
}

/// The number after a word for progress, or else the last whole one that stands apart. `resnet50.pt` has none.
fn step_in(path: &str) -> Option<u64> {
    const WORDS: [&str; 8] =
        ["step", "steps", "iter", "iteration", "epoch", "ep", "checkpoint", "ckpt"];
    let numbers: Vec<_> = numbers_in(path).collect();
    let stands_apart = |Number { at, .. }: &&Number| {
        let is_decimal = path[at.end..]
            .strip_prefix('.')
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        !is_decimal && !path[..at.start].ends_with(|c: char| c.is_alphabetic() || c == '.')
    };
    let named = WORDS.iter().find_map(|word| numbers.iter().rfind(|number| number.word == *word));
    path[named.or_else(|| numbers.iter().rfind(stands_apart))?.at.clone()].parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_not_taken_from_a_metric_or_a_model_name() {
        let paths = [
            "epoch=3-step=700.ckpt",
            "model_epoch2_loss0.41.pt",
            "ckpt_0012_0.95.pt",
            "resnet50.pt",
        ];
        assert_eq!(paths.map(step_in), [Some(700), Some(2), Some(12), None]);
    }
}
