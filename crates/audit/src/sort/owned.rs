//! Folders that a tool owns. What looks like a checkpoint or a dataset in them is neither.

use super::{FileKind, Sorting, What};
use crate::FolderId;

const HUB: [&str; 3] = ["models--", "datasets--", "spaces--"];
/// Folders of code, environments and keys.
const UNTOUCHED: [&str; 10] = [
    ".git",
    "site-packages",
    "node_modules",
    ".ipynb_checkpoints",
    "conda-meta",
    ".ssh",
    ".aws",
    ".gnupg",
    ".kube",
    ".config",
];

impl Sorting<'_> {
    pub(super) fn take_owned(&mut self) {
        let tree = self.tree;
        for folder in tree.all_folders() {
            if !self.is_open(folder) {
                continue;
            }
            let name = tree.folder_name(folder);
            let has = |path: &str| {
                tree.find_folder(
                    tree.source_of(folder),
                    &[tree.folder_path(folder), path.as_bytes()].concat(),
                )
            };
            let is_pool =
                tree.children(folder).take(16).any(|child| tree.folder_name(child) == "journal")
                    && has("journal/000000000/").is_some_and(|first| {
                        tree.own(first).any(|id| tree.name(id).ends_with(b".entry"))
                    });
            if is_pool {
                self.take_folder(What::Pool, FileKind::Pool, folder);
            } else if HUB.iter().any(|start| name.starts_with(start))
                && has("blobs/").or(has("snapshots/")).is_some()
            {
                self.take_folder(What::HubCache, FileKind::HubCache, folder);
            } else if let Some(maker) = self.maker_of(folder) {
                self.take_folder(What::Cache(maker), FileKind::Cache, folder);
            } else if self.is_loaded_dataset(folder) {
                self.take_folder(What::Cache("load_dataset"), FileKind::Cache, folder);
            } else if UNTOUCHED.contains(&&*name) {
                self.take_folder(What::Other, FileKind::Other, folder);
            } else if tree.find(folder, b"dataset_info.json").is_some()
                && tree.own(folder).any(|id| is_own_table(tree.name(id)))
            {
                let is_mapped = |&id: &_| {
                    tree.name(id).starts_with(b"cache-") && tree.name(id).ends_with(b".arrow")
                };
                let files = self.free(tree.own(folder).filter(is_mapped));
                self.take(
                    What::Cache("Dataset.map"),
                    FileKind::Cache,
                    folder,
                    Some(b"cache-*.arrow".into()),
                    files,
                );
            }
        }
    }

    /// The tool that fills this folder again, if it is a cache. A `CACHEDIR.TAG` is not enough:
    /// virtual environments and the Hub's cache have one too.
    fn maker_of(&self, folder: FolderId) -> Option<&'static str> {
        let above = self.tree.folder(folder).parent.map(|parent| self.tree.folder_name(parent));
        let maker = match (above.as_deref().unwrap_or_default(), &*self.tree.folder_name(folder)) {
            (_, "__pycache__") => "Python",
            (".triton", "cache") => "Triton",
            (_, name) if name.starts_with("torchinductor_") => "torch.compile",
            (_, "torch_extensions") if self.has_below(folder, b"build.ninja") => "PyTorch",
            (".nv", "ComputeCache") => "CUDA",
            (".cache", "pip") => "pip",
            (".cache", "uv") => return Some("uv"),
            ("huggingface", "xet") => "the Hub's client",
            _ => return None,
        };
        let is_compiled = maker != "torch.compile"
            || self.tree.children(folder).any(|child| self.tree.folder_name(child).len() == 2);
        let is_alone = self.tree.below(folder).all(|id| is_built(&self.tree.name_text(id)));
        (is_compiled && is_alone && !self.is_project(folder)).then_some(maker)
    }

    fn has_below(&self, folder: FolderId, name: &[u8]) -> bool {
        self.tree.subtree(folder).any(|below| self.tree.find(below, name).is_some())
    }

    /// Whether a folder is `NAME/CONFIG/0.0.0/HASH` in the Hugging Face `datasets` cache. People
    /// keep their own data beside such folders.
    fn is_loaded_dataset(&self, folder: FolderId) -> bool {
        let tree = self.tree;
        tree.find(folder, b"dataset_info.json").is_some()
            && tree.find(folder, b"state.json").is_none()
            && {
                let path = tree.full_folder(folder);
                let parts = Vec::from_iter(path.split(|byte| *byte == b'/').rev().take(7));
                matches!(parts[..], [_, _, [b'0'..=b'9', ..], _, _, b"datasets", b"huggingface"])
            }
    }
}

/// Whether a compiler or an installer may have written this file.
fn is_built(name: &str) -> bool {
    let is_tensors = [".pt", ".pth", ".ckpt", ".safetensors", ".gguf", ".ipynb", ".parquet"];
    !is_tensors.iter().any(|end| name.ends_with(end))
}

/// Whether a file is an Arrow table not named `cache-…`. In a dataset with none, the `cache-…`
/// tables are the data.
fn is_own_table(name: &[u8]) -> bool {
    name.ends_with(b".arrow") && !name.starts_with(b"cache-")
}
