//! What a checkpoint's file holds, going by its name.

use crate::names::name_of;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holds {
    Weights,
    Optimizer,
    /// Neither weights nor optimizer state, or both in one file.
    Other,
}

pub fn holds(path: &str) -> Holds {
    let name = name_of(path);
    let under = |starts: &[&str]| {
        path.split('/').any(|part| starts.iter().any(|start| part.starts_with(start)))
    };
    if !is_tensors(path) {
        Holds::Other
    } else if under(&["optim", "distrib_optim"]) || name.ends_with("_optim_states.pt") {
        Holds::Optimizer
    } else if name.ends_with(".safetensors")
        || name.ends_with("_model_states.pt")
        || under(&["pytorch_model", "diffusion_pytorch_model", "adapter_model", "model_world_size"])
    {
        Holds::Weights
    } else {
        Holds::Other
    }
}

pub(crate) fn has_extension(path: &str, among: &[&str]) -> bool {
    path.rsplit_once('.').is_some_and(|(_, extension)| {
        among.iter().any(|known| extension.eq_ignore_ascii_case(known))
    })
}

pub fn is_tensors(path: &str) -> bool {
    has_extension(
        path,
        &["safetensors", "bin", "pt", "pth", "distcp", "ckpt", "tar", "pkl", "npz", "h5", "keras"],
    )
}

/// Logs, samples and plots: what a job makes along the way, and never resumes from.
pub fn is_by_product(path: &str) -> bool {
    const MEDIA: [&str; 12] =
        ["png", "jpg", "jpeg", "gif", "webp", "svg", "pdf", "html", "wav", "flac", "mp3", "mp4"];
    has_extension(path, &MEDIA)
        || has_extension(path, &["log", "csv", "jsonl"])
        || path.contains(".tfevents.")
}

/// What a folder is, going by the paths of its files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FolderKind {
    /// A model as `save_pretrained` writes it: weights, and a config that says what they are for.
    Model,
    /// Weights, and an optimizer's state.
    Checkpoint,
}

pub fn folder_of<'a>(paths: impl IntoIterator<Item = &'a str>) -> Option<FolderKind> {
    const CONFIGS: [&str; 3] = ["config.json", "adapter_config.json", "model_index.json"];
    let (mut has_config, mut has_weights, mut has_optimizer) = (false, false, false);
    for path in paths {
        let is_on_top = !path.contains('/');
        has_config |= CONFIGS.contains(&path);
        has_weights |= holds(path) == Holds::Weights
            && !name_of(path).starts_with(|c: char| c.is_ascii_digit())
            || is_on_top && is_tensors(path) && path.starts_with("model");
        has_optimizer |= is_on_top && holds(path) == Holds::Optimizer;
    }
    match (has_weights, has_optimizer, has_config) {
        (true, true, _) => Some(FolderKind::Checkpoint),
        (true, _, true) => Some(FolderKind::Model),
        _ => None,
    }
}
