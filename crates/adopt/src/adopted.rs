//! The URL that a version records as its source, and the versions that came from one place.
//!
//! The URL is that of the folder which the version's paths start from. It ends in `/`, or in the
//! name of the file or pattern that the version is.

use std::sync::Arc;

use anyhow::Result;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use tender_audit::{FileGroup, FileId};
use tender_pool::{Content, Entry, Version};

use crate::Adoption;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');

/// A live version that came from the source.
pub(crate) struct Adopted {
    pub(crate) version: Arc<Version>,
    /// The original's folder, from the source's root. Empty, or ending in `/`.
    pub(crate) folder: Vec<u8>,
    /// The original's name. Empty if it is named by its folder.
    pub(crate) name: Vec<u8>,
}

impl Adoption<'_> {
    fn root_url(&self) -> String {
        let scheme = if self.location.folder().is_some() { "file://" } else { "" };
        format!("{scheme}{}", percent_encode(&self.survey.tree.full_folder(0), ESCAPED))
    }

    pub(crate) fn url_of(&self, item: &FileGroup) -> String {
        let path = item.path_in_source(&self.survey.tree);
        format!("{}{}", self.root_url(), percent_encode(&path, ESCAPED))
    }

    pub(crate) fn adopted(&self) -> Vec<Adopted> {
        let (state, root) = (self.pool.state(), self.root_url());
        let adopted = |version: &Arc<Version>| {
            let mut folder =
                Vec::from_iter(percent_decode_str(version.source.as_ref()?.strip_prefix(&root)?));
            let name = folder.split_off(
                folder.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1),
            );
            let is_below = !folder.split(|byte| *byte == b'/').any(|part| part == b"..")
                && !folder.starts_with(b"/");
            is_below.then(|| Adopted { version: version.clone(), folder, name })
        };
        state.names.values().flat_map(|history| history.live()).filter_map(adopted).collect()
    }

    /// A version's files and links that are in the survey, and whether each looks as it did.
    pub(crate) fn files_of(&self, adopted: &Adopted) -> Result<Vec<(FileId, bool)>> {
        let (tree, mut files) = (&self.survey.tree, Vec::new());
        for entry in self.pool.entries(&adopted.version) {
            let Entry { path, modified, content, .. } = entry?;
            let Some(id) = tree.find_path(0, &[&adopted.folder[..], &path].concat()) else {
                continue;
            };
            let file = tree.file(id);
            files.push((
                id,
                match content {
                    Content::File(stored) => {
                        !file.is_link()
                            && stored.size == file.size
                            && is_listed_time(modified.seconds, file.modified)
                    }
                    Content::Link(_) => file.is_link(),
                    Content::Folder => false,
                },
            ));
        }
        files.sort_unstable();
        Ok(files)
    }
}

pub(crate) fn is_listed_time(seconds: i64, listed: u32) -> bool {
    seconds.clamp(0, u32::MAX.into()) == i64::from(listed)
}
