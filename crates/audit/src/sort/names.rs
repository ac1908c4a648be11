//! What the name of a file or a folder suggests, outside checkpoints.

use tender_layouts::{Holds, holds};
use tender_policy::is_artifact_folder;

use crate::{FolderId, Tree};

const DATA: &[&str] = &[
    "parquet",
    "arrow",
    "jsonl",
    "json",
    "ndjson",
    "csv",
    "tsv",
    "txt",
    "xml",
    "orc",
    "avro",
    "lance",
    "mds",
    "tar",
    "tgz",
    "gz",
    "zst",
    "zstd",
    "xz",
    "bz2",
    "lz4",
    "zip",
    "warc",
    "tfrecord",
    "tfrecords",
    "array_record",
    "rec",
    "mdb",
    "beton",
    "h5",
    "hdf5",
    "nc",
    "jpg",
    "jpeg",
    "png",
    "webp",
    "bmp",
    "tif",
    "tiff",
    "dcm",
    "nii",
    "wav",
    "flac",
    "mp3",
    "ogg",
    "opus",
    "mp4",
    "mkv",
    "webm",
    "avi",
];
/// Extensions of files that a program made from other data.
const ARRAYS: &[&str] = &["bin", "idx", "npy", "npz", "pt", "pkl", "safetensors", "ds"];
const DERIVED: &[&str] = &[
    "tokenized",
    "tokenised",
    "tokens",
    "processed",
    "preprocessed",
    "features",
    "embeddings",
    "latents",
    "packed",
    "shuffled",
    "resized",
    "filtered",
    "deduped",
    "derived",
    "cache",
    "cached",
];
const CONFIGS: &[&str] = &["config.json", "adapter_config.json", "params.json"];

fn is_among(word: &str, among: &[&str]) -> bool {
    among.iter().any(|known| word.eq_ignore_ascii_case(known))
}

fn extension(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(_, extension)| extension)
}

pub(super) fn is_array(name: &str) -> bool {
    is_among(extension(name), ARRAYS)
}

pub(super) fn is_data(name: &str) -> bool {
    let extension = extension(name);
    is_among(extension, DATA) || is_array(name) || extension.starts_with("tfrecord-")
}

pub(super) fn is_weights(name: &str) -> bool {
    match extension(name) {
        "safetensors" | "gguf" | "onnx" | "pth" | "keras" | "msgpack" | "nemo" => true,
        "bin" => holds(name) == Holds::Weights,
        "pt" | "h5" | "ckpt" => ["model", "weights"].iter().any(|word| name.contains(word)),
        _ => false,
    }
}

/// Whether a file is configuration of the kind that lies beside a model's weights.
pub(super) fn is_config(name: &str) -> bool {
    CONFIGS.contains(&name) || name.ends_with(".index.json")
}

pub(super) fn is_code(name: &str) -> bool {
    is_among(extension(name), &["py", "ipynb", "sh", "sbatch"])
}

/// Names found at the top of a project or home folder.
pub(super) const PROJECTS: [&str; 5] =
    ["pyproject.toml", "setup.py", "requirements.txt", ".bashrc", ".profile"];

pub(super) fn is_log(name: &str) -> bool {
    is_among(extension(name), &["log", "out", "err", "wandb"]) || name.contains(".tfevents.")
}

pub(super) fn holds_logs(path: &[u8]) -> bool {
    let mut parts = path.split(|byte| *byte == b'/').flat_map(str::from_utf8);
    parts.any(|part| is_among(part, &["log", "logs", "wandb", "tensorboard", "tb_logs", "mlruns"]))
}

pub(super) fn is_derived(folder: &str) -> bool {
    folder.split(|c: char| !c.is_alphabetic()).any(|word| is_among(word, DERIVED))
}

/// Whether a folder is named as a collection of datasets, rather than as one dataset.
pub(super) fn is_shelf(folder: &str) -> bool {
    is_among(folder, &["data", "dataset", "datasets", "corpora"])
}

pub(super) fn is_split(folder: &str) -> bool {
    is_among(folder, &["train", "training", "val", "valid", "validation", "dev", "test"])
}

/// Whether a folder's name says only that it holds checkpoints, and so does not name the run.
pub(super) fn is_for_checkpoints(folder: &str) -> bool {
    is_among(
        folder,
        &["checkpoints", "checkpoint", "ckpt", "ckpts", "weights", "saves", "snapshots"],
    )
}

/// The highest folder, from this one up, that holds what jobs make on the side. Among datasets, or
/// beside a training split, a name such as `eval` is that of a split.
pub(crate) fn artifact_folder_around(tree: &Tree, folder: FolderId) -> Option<FolderId> {
    let above = || std::iter::successors(Some(folder), |&at| tree.folder(at).parent);
    let top = above().filter(|&at| is_artifact_folder(&tree.folder_name(at))).last()?;
    let mut beside =
        tree.folder(top).parent.into_iter().flat_map(|parent| tree.children(parent).take(256));
    let is_split = beside.any(|other| is_among(&tree.folder_name(other), &["train", "training"]));
    let mut files =
        tree.folder(top).parent.into_iter().flat_map(|parent| tree.own(parent).take(256));
    let is_split = is_split
        || files.any(|id| tree.name(id).starts_with(b"train.") && is_data(&tree.name_text(id)));
    let is_shelved = above()
        .skip_while(|&at| at != top)
        .take(3)
        .any(|at| is_shelf(&tree.folder_name(at)) && tree.full_folder(at) != b"/data/");
    (!is_split && !is_shelved).then_some(top)
}
