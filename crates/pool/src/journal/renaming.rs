//! A rename, as the journal records it and as the state remembers it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Name;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renaming {
    pub from: Name,
    pub to: Name,
    /// By old name, what is added to the numbers of its versions, unless that is nothing.
    pub shifts: BTreeMap<Name, u64>,
    /// Whether the name's versions also go to the trash.
    pub is_removal: bool,
}

/// A renaming that has happened.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Renamed {
    pub(super) renaming: Renaming,
    /// By old name, the highest number that the renaming moved. Higher ones were stored under that
    /// name later.
    pub(super) last_numbers: BTreeMap<Name, u64>,
}
