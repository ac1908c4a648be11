//! The files of one version.

use pyo3::exceptions::{PyIsADirectoryError, PyNotADirectoryError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tender_pool::{Content, Error, Feed, FeedFile, TreeNode, is_below, show_path};

use crate::own::Own;
use crate::raised;

/// Its size, or none for a folder; when it was modified; and a digest of its bytes.
type Facts = (Option<u64>, f64, u128);

fn facts_of(node: &TreeNode) -> Facts {
    let modified = node.modified.seconds as f64 + f64::from(node.modified.nanos) / 1e9;
    let digest = node.file().map_or(0, |file| u128::from_be_bytes(file.digest));
    (node.file().map(|file| file.size), modified, digest)
}

/// Links are followed, and those that lead nowhere in the version are left out.
#[pyclass(frozen, module = "tender._native")]
pub(crate) struct View(Own<Feed>);

impl View {
    pub(crate) fn new(feed: Feed) -> Self {
        Self(Own::new(feed))
    }

    fn find(&self, py: Python<'_>, path: &[u8]) -> PyResult<TreeNode> {
        py.detach(|| self.0.find(path)).map_err(raised)
    }
}

#[pymethods]
impl View {
    #[getter]
    fn r#ref(&self) -> String {
        self.0.version().to_string()
    }

    fn facts(&self, py: Python<'_>, path: &[u8]) -> PyResult<Facts> {
        self.find(py, path).map(|node| facts_of(&node))
    }

    fn children(&self, py: Python<'_>, path: &[u8]) -> PyResult<Vec<(Vec<u8>, Facts)>> {
        let folder = self.find(py, path)?;
        if folder.content != Content::Folder {
            return Err(PyNotADirectoryError::new_err(show_path(path)));
        }
        let described = |node: &TreeNode| {
            let is_link = matches!(node.content, Content::Link(_));
            match if is_link { self.0.find(&node.path) } else { Ok(node.clone()) } {
                Err(Error::Missing(_)) => None,
                // A walk would go round a link to a folder above it for ever.
                Ok(target)
                    if target.content == Content::Folder
                        && is_link
                        && is_below(&node.path, &target.path) =>
                {
                    None
                }
                target => Some(target.map(|target| (node.name().to_vec(), facts_of(&target)))),
            }
        };
        let list = || {
            self.0.children(&folder.path)?.iter().filter_map(described).collect::<Result<_, _>>()
        };
        py.detach(list).map_err(raised)
    }

    fn open(&self, py: Python<'_>, path: &[u8]) -> PyResult<File> {
        let node = self.find(py, path)?;
        if node.content == Content::Folder {
            return Err(PyIsADirectoryError::new_err(format!(
                "'{}' in {} is a folder",
                show_path(path),
                self.r#ref()
            )));
        }
        py.detach(|| self.0.open(&node)).map(|file| File(Own::new(file))).map_err(raised)
    }
}

#[pyclass(frozen, module = "tender._native")]
pub(crate) struct File(Own<FeedFile>);

#[pymethods]
impl File {
    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    /// Fewer bytes only where the file ends.
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        length: u64,
    ) -> PyResult<Bound<'py, PyBytes>> {
        /// Pieces this size keep the read-ahead going, and let Ctrl-C in.
        const PIECE_BYTES: usize = 4 << 20;
        let length = length.min(self.0.size().saturating_sub(offset));
        PyBytes::new_with(py, length as usize, |buffer| {
            for (mut part, start) in
                buffer.chunks_mut(PIECE_BYTES).zip((offset..).step_by(PIECE_BYTES))
            {
                let fill = || {
                    for piece in self.0.read(start, part.len() as u64)? {
                        part.split_off_mut(..piece.len())
                            .into_iter()
                            .for_each(|place| place.copy_from_slice(&piece));
                    }
                    Ok::<_, Error>(())
                };
                py.detach(fill).map_err(raised)?;
                py.check_signals()?;
            }
            Ok(())
        })
    }
}
