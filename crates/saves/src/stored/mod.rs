//! What a run has stored, as saves and strands: `history` finds those, and the rest use them.

pub(crate) mod history;
pub(crate) mod member;
pub(crate) mod output;
pub(crate) mod resume;
pub(crate) mod rules;
mod unrecorded;
