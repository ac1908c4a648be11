//! What differs between two versions, from their manifests alone.

use std::cmp::Ordering;

use crate::manifest::path_order;
use crate::{Content, Entry, Pool, Result, Version};

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Added,
    Removed,
    /// The entry's bytes, link target or type changed.
    Modified,
    /// Only the entry's permissions changed. Times alone are not a change.
    Mode,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Difference {
    pub change: Change,
    pub path: Vec<u8>,
    /// The size before and after, where the entry is a file.
    pub sizes: [Option<u64>; 2],
}

impl Pool {
    /// Visits the differences in path order.
    pub fn diff(
        &self,
        old: &Version,
        new: &Version,
        mut visit: impl FnMut(Difference) -> Result<()>,
    ) -> Result<()> {
        let mut sides = [old, new].map(|version| {
            self.entries(version).map(move |entry| self.naming(version, b"", entry))
        });
        let mut heads = [sides[0].next().transpose()?, sides[1].next().transpose()?];
        loop {
            let order = match &heads {
                [None, None] => return Ok(()),
                [Some(before), Some(after)] => path_order(&before.path, &after.path),
                [Some(_), None] => Ordering::Less,
                [None, Some(_)] => Ordering::Greater,
            };
            let mut pair = [None, None];
            for (side, due) in [order.is_le(), order.is_ge()].into_iter().enumerate() {
                if due {
                    pair[side] =
                        std::mem::replace(&mut heads[side], sides[side].next().transpose()?);
                }
            }
            compare(pair).map_or(Ok(()), &mut visit)?;
        }
    }
}

fn compare(pair: [Option<Entry>; 2]) -> Option<Difference> {
    let change = match &pair {
        [None, _] => Change::Added,
        [_, None] => Change::Removed,
        [Some(before), Some(after)] if !same_content(&before.content, &after.content) => {
            Change::Modified
        }
        [Some(before), Some(after)] if before.mode != after.mode && !after.path.is_empty() => {
            Change::Mode
        }
        _ => return None,
    };
    let sizes = pair.each_ref().map(|entry| Some(entry.as_ref()?.file()?.size));
    Some(Difference { change, sizes, path: pair.into_iter().flatten().next()?.path })
}

fn same_content(a: &Content, b: &Content) -> bool {
    match (a, b) {
        (Content::File(a), Content::File(b)) => a.digest == b.digest,
        _ => a == b,
    }
}
