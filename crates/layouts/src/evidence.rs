//! What a layout judges from, and the checks that layouts share.

use std::collections::BTreeSet;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tender_codec::{Outline, ReadAt, TorchFacts};

use crate::names::{name_of, step_in};
use crate::{Candidate, Facts, Holds, holds};

/// The most text that a layout reads from a file. A log of a million steps is about 150 MB.
const TEXT_BYTES_MAX: u64 = 1 << 30;

pub struct Evidence<'a> {
    pub candidate: &'a Candidate,
    /// The candidate's files, with paths that start from its root.
    pub files: &'a [File],
    /// The sibling files that exist. `None` if they say nothing about this save, as when it was
    /// copied there.
    pub siblings: Option<&'a [Sibling]>,
    /// The minimum number of ranks that the job has.
    pub world: usize,
    pub open: &'a Open<'a>,
}

/// Opens one of the listed files.
pub type Open<'a> = dyn Fn(&File) -> io::Result<Box<dyn ReadAt>> + 'a;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    pub size: u64,
    /// The modification time in nanoseconds. `None` where times say nothing about the order of
    /// writes, as after a copy.
    pub modified: Option<i128>,
    /// The file's structure, read beforehand if the file is on another node.
    pub survey: Option<FileStructure>,
}

/// A small file beside a candidate.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sibling {
    pub name: String,
    pub text: String,
    pub modified: Option<i128>,
}

/// What a file's own structure shows.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FileStructure {
    /// Whether the file is, or begins as, a container that does not parse.
    pub is_cut_short: bool,
    pub has_tensors: bool,
    pub torch: Option<TorchFacts>,
}

impl FileStructure {
    /// Whether the file is a container whose content Tender can read.
    pub(crate) fn is_tensor_file(&self) -> bool {
        self.has_tensors || self.torch.is_some()
    }

    pub fn of(file: &File, open: &Open<'_>) -> io::Result<Self> {
        const ZIP: &[u8] = b"PK\x03\x04";
        let signature = match file.path.rsplit_once('.').map_or("", |(_, extension)| extension) {
            "safetensors" | "keras" => &[],
            "pt" | "pth" | "bin" | "pkl" | "ckpt" | "tar" | "npz" | "distcp" => ZIP,
            "npy" => b"\x93NUM",
            "h5" => {
                return Ok(Self {
                    is_cut_short: !is_whole_hdf5(&*open(file)?)?,
                    ..Self::default()
                });
            }
            _ => return Ok(Self::default()),
        };
        let opened = open(file)?;
        let start = opened.read_vec(0, signature.len().min(file.size as usize))?;
        let outline = if start == signature { Outline::of(&*opened)? } else { Outline::default() };
        // A rank with nothing to save leaves its shard empty.
        let is_begun =
            signature.starts_with(&start) && (file.size > 0 || !file.path.ends_with(".distcp"));
        let may_be_empty =
            file.size == 0 && file.path.ends_with(".bin") && holds(&file.path) == Holds::Other;
        Ok(Self {
            is_cut_short: is_begun && !may_be_empty && outline.format.is_none(),
            has_tensors: !outline.tensors.is_empty(),
            torch: outline.torch,
        })
    }
}

/// Whether an HDF5 file is whole. Its superblock states the file's end, and gets its last value
/// when the file is closed.
pub(crate) fn is_whole_hdf5(file: &dyn ReadAt) -> io::Result<bool> {
    /// The size of a new file's superblock, root group and reserved metadata.
    const EMPTY_BYTES: u64 = 2048;
    const SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";
    let head = file.read_vec(0, file.size().min(56) as usize)?;
    let at = match head.get(8) {
        _ if !SIGNATURE.starts_with(&head[..head.len().min(8)]) => return Ok(true),
        Some(0) => 40,
        Some(1) => 44,
        _ => 28,
    };
    Ok(file.size() > EMPTY_BYTES && head.get(at..at + 8) == Some(&file.size().to_le_bytes()))
}

/// Why judging stopped.
pub(crate) enum Stop {
    Torn(String),
    Unrecognised,
    Io(io::Error),
}

pub(crate) type Judged<T = Facts> = Result<T, Stop>;

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub(crate) fn torn<T>(reason: impl Into<String>) -> Judged<T> {
    Err(Stop::Torn(reason.into()))
}

impl Evidence<'_> {
    pub(crate) fn name(&self) -> &str {
        self.candidate.name()
    }

    pub(crate) fn step(&self) -> Option<u64> {
        step_in(self.name())
    }

    pub(crate) fn file(&self, path: &str) -> Option<&File> {
        self.files.iter().find(|file| file.path == path)
    }

    pub(crate) fn has(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.files.iter().any(|file| is_it(&file.path))
    }

    /// Returns the file at `path`. The checkpoint is torn if that file is missing or empty.
    pub(crate) fn need(&self, path: &str) -> Judged<&File> {
        self.file(path)
            .filter(|file| file.size > 0)
            .map_or_else(|| torn(format!("it has no {path}")), Ok)
    }

    pub(crate) fn sibling(&self, name: &str) -> Option<&Sibling> {
        self.siblings?.iter().find(|sibling| sibling.name == name)
    }

    pub(crate) fn survey(&self, file: &File) -> io::Result<FileStructure> {
        file.survey.clone().map_or_else(|| FileStructure::of(file, self.open), Ok)
    }

    /// Every container must parse to its end. Returns what the `torch.save` files among them say.
    /// A distributed checkpoint's shards are left to its index.
    pub(crate) fn need_intact(&self) -> Judged<Vec<TorchFacts>> {
        let mut saved = Vec::new();
        for file in self.files.iter().filter(|file| !file.path.ends_with(".distcp")) {
            match self.survey(file)? {
                FileStructure { is_cut_short: true, .. } => {
                    return torn(format!("{} is cut short", file.path));
                }
                survey => saved.extend(survey.torch),
            }
        }
        Ok(saved)
    }

    /// Requires that no file that `precedes` selects is newer than the marker. The framework writes
    /// those first, so a newer one is from a second save.
    pub(crate) fn need_before(&self, marker: &File, precedes: impl Fn(&str) -> bool) -> Judged<()> {
        match self.files.iter().find(|file| precedes(&file.path) && file.modified > marker.modified)
        {
            Some(file) => torn(format!("{} was written after {}", file.path, marker.path)),
            None => Ok(()),
        }
    }

    /// If `rank_of` finds any rank's file, requires one for each rank from 0 to the last, and at
    /// least `least` of them. Returns how many ranks there are.
    pub(crate) fn need_ranks(
        &self,
        least: usize,
        rank_of: impl Fn(&str) -> Option<u64>,
    ) -> Judged<usize> {
        let ranks: BTreeSet<_> = self.files.iter().filter_map(|file| rank_of(&file.path)).collect();
        match (0..ranks.len().max(least) as u64)
            .find(|rank| !ranks.is_empty() && !ranks.contains(rank))
        {
            Some(rank) => torn(format!("rank {rank} has not saved its share")),
            None => Ok(ranks.len()),
        }
    }

    /// Requires a file from every rank, unless the script left all the saving to rank 0.
    pub(crate) fn need_all_ranks_or_one(
        &self,
        rank_of: impl Fn(&str) -> Option<u64>,
    ) -> Judged<usize> {
        match self.need_ranks(0, &rank_of)? {
            ranks @ ..=1 => Ok(ranks),
            _ => self.need_ranks(self.world, rank_of),
        }
    }

    /// Requires the pointer file beside the checkpoint, which the framework rewrites after `last`
    /// to name this save or a later one.
    pub(crate) fn need_pointer(&self, name: &str, target: &str, last: &File) -> Judged<()> {
        let is_written = self.sibling(name).is_some_and(|pointer| {
            let text = name_of(pointer.text.trim());
            match (pointer.modified, last.modified) {
                (Some(pointed), Some(saved)) if pointed != saved => {
                    !text.is_empty() && pointed > saved
                }
                _ => text == target || step_in(text) > step_in(target),
            }
        });
        if is_written || self.siblings.is_none() {
            Ok(())
        } else {
            torn(format!("{name} does not name it yet"))
        }
    }

    pub(crate) fn read(&self, file: &File) -> Judged<Vec<u8>> {
        if file.size > TEXT_BYTES_MAX {
            return torn(format!("{} is over {TEXT_BYTES_MAX} bytes", file.path));
        }
        Ok((self.open)(file)?.read_vec(0, file.size as usize)?)
    }

    /// Parses a file as JSON. The checkpoint is torn unless the file is whole and of shape `T`.
    pub(crate) fn json<T: DeserializeOwned>(&self, file: &File) -> Judged<T> {
        let mut text = self.read(file)?;
        blank_non_finite(&mut text);
        serde_json::from_slice(&text).or_else(|_| torn(format!("{} is unfinished", file.path)))
    }

    /// Requires every shard that `model.safetensors.index.json` or a similar index lists.
    pub(crate) fn need_indexed_shards(&self) -> Judged<()> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: std::collections::BTreeMap<String, String>,
        }
        let is_index =
            |file: &&File| file.path.ends_with(".index.json") && !file.path.contains('/');
        for index in self.files.iter().filter(is_index) {
            let shards: BTreeSet<_> = self.json::<Index>(index)?.weight_map.into_values().collect();
            shards.iter().try_for_each(|shard| self.need(shard).map(drop))?;
        }
        Ok(())
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. Each becomes a string of spaces.
pub(crate) fn blank_non_finite(text: &mut [u8]) {
    let (mut at, mut quoted) = (0, false);
    while let Some(&byte) = text.get(at) {
        let word = [&b"NaN"[..], b"Infinity", b"-Infinity"];
        match byte {
            b'\\' => at += 1,
            b'"' => quoted = !quoted,
            b'N' | b'I' | b'-' if !quoted => {
                if let Some(word) = word.iter().find(|word| text[at..].starts_with(word)) {
                    text[at..at + word.len()].fill(b' ');
                    text[at] = b'"';
                    at += word.len() - 1;
                    text[at] = b'"';
                }
            }
            _ => {}
        }
        at += 1;
    }
}

/// The layout name recorded for a checkpoint that no layout recognises.
pub(crate) const UNKNOWN_LAYOUT: &str = "files";
/// The layout name recorded for a checkpoint that a built-in layout calls torn, though the job
/// plainly finished it.
pub const OVERRULED_LAYOUT: &str = "unmatched";

/// Whether no layout vouches for a checkpoint that was recorded with this layout name.
pub fn is_unknown(layout: &str) -> bool {
    layout == UNKNOWN_LAYOUT || layout == OVERRULED_LAYOUT
}
