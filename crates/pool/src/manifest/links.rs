//! Following symbolic links, for as long as they stay in their version.

use std::ops::Deref;

use super::{Content, Entry, show_path};
use crate::{Error, Result, Version};

/// The most links that are followed, as on Linux.
const LINKS_MAX: usize = 40;

/// The entry that a path leads to. `lookup` gives the one at exactly a path.
pub(crate) fn follow_links<E: Deref<Target = Entry>>(
    version: &Version,
    path: &[u8],
    lookup: impl Fn(&[u8]) -> Result<Option<E>>,
) -> Result<E> {
    let (shown, mut next) = (|| show_path(path), path.to_vec());
    for _ in 0..LINKS_MAX {
        let outside = || {
            let next = show_path(&next);
            Error::Missing(format!("{} leads to {next}, which is outside {version}", shown()))
        };
        let mut parts = Vec::new();
        for (index, part) in next.split(|&byte| byte == b'/').enumerate() {
            match part {
                b"" if index == 0 && !next.is_empty() => return Err(outside()),
                b"" | b"." => {}
                b".." => _ = parts.pop().ok_or_else(outside)?,
                _ => parts.push(part),
            }
        }
        // If there is no such entry, the nearest above it may be a link.
        let mut depths = (0..=parts.len()).rev();
        let at = |depth| {
            Some(lookup(&parts[..depth].join(&b'/')).transpose()?.map(|entry| (depth, entry)))
        };
        match depths.find_map(at).transpose()? {
            Some((depth @ 1.., ref entry)) if let Content::Link(target) = &entry.content => {
                let above = if target.starts_with(b"/") { &[] } else { &parts[..depth - 1] };
                next = [above, &[&target[..]], &parts[depth..]].concat().join(&b'/');
            }
            Some((depth, entry)) if depth == parts.len() => return Ok(entry),
            _ => {
                let path = show_path(&parts.join(&b'/'));
                return Err(Error::Missing(format!(
                    "{version} has no '{path}'; `tender files {version}` lists what it has"
                )));
            }
        }
    }
    Err(Error::Missing(format!("{} in {version} is a loop of links", shown())))
}
