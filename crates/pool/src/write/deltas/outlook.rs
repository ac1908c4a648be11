//! Making a delta pay for its base, where a rule will prune versions.
//!
//! A base that outlives its own version stays for its dependants, and then costs what the last of
//! them would have cost plain. So the pool is larger than with deltas off by that one delta, and
//! nothing can be counted on to make up for it: the next version may not resemble this one. A base
//! that the rule keeps for good costs nothing. Any other is used only for a very small delta.

use std::sync::Arc;

use crate::chunk_set::Stretch;
use crate::ids::Address;
use crate::{ChunkSet, Draft, Pool, Role, Version};

/// What the rules will do to a new version and its relatives.
#[derive(Debug, Clone)]
pub struct Outlook {
    /// A relative that no rule will prune.
    pub anchor: Option<Arc<Version>>,
    /// Whether a rule will strip the anchor, so that only its weights last.
    pub strips_anchor: bool,
    /// Whether the new version will last too.
    pub is_lasting: bool,
    /// The most that a delta on any other base may take, in thousandths of its plain size.
    pub permille: usize,
}

pub(super) struct Terms<'a> {
    outlook: Option<&'a Outlook>,
    lasting: ChunkSet,
}

impl<'a> Terms<'a> {
    pub(super) fn of(pool: &Pool, draft: &'a Draft) -> Self {
        let anchor = draft.outlook.iter().filter_map(|outlook| outlook.anchor.as_deref());
        Self {
            outlook: draft.outlook.as_ref(),
            lasting: pool.needed_by(anchor).unwrap_or_default(),
        }
    }

    /// The most that a delta on these bases may take, in thousandths of its plain size.
    pub(super) fn permille(&self, bases: &[Address], role: Role) -> usize {
        let lasts = |outlook: &&Outlook| {
            (role == Role::Weights || !outlook.strips_anchor)
                && bases.iter().all(|&base| self.lasting.covers(Stretch::of(base)))
        };
        self.outlook.filter(|outlook| !lasts(outlook)).map_or(1000, |outlook| outlook.permille)
    }

    /// Whether a chunk is worth storing plain for the sake of later ones.
    pub(super) fn may_be_base(&self) -> bool {
        self.outlook.is_none_or(|outlook| outlook.is_lasting)
    }
}
