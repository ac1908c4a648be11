//! The steps that free space. Each is safe beside any writer, reader or other tidier, because it
//! takes effect only through an entry whose preconditions hold. What to do is decided elsewhere.

mod protect;
mod rework;
mod sweep;

pub use protect::Protected;
pub use rework::{PackUse, Rework, Route};
pub use sweep::TierSurvey;

use crate::versions::OPS_PER_ENTRY;
use crate::{Held, Op, Pool, Precondition, Result, ShelfId, State, Version};

impl Pool {
    /// Moves versions to the trash, each by a rule. `still_selected` is given the very state that
    /// the entry will follow, and answers for each of some of them. Returns how many went.
    pub fn prune(
        &self,
        versions: &[(&Version, &str)],
        still_selected: impl Fn(&State, &[(&Version, &str)]) -> Vec<bool>,
    ) -> Result<usize> {
        let mut pruned = 0;
        for versions in versions.chunks(OPS_PER_ENTRY) {
            let mut count = 0;
            self.transact(|state| {
                let selected = versions.iter().zip(still_selected(state, versions));
                let allowed = selected.filter(|((version, _), holds)| {
                    state.is_live(version)
                        && self.require(Precondition::StillSelected, *holds).is_ok()
                });
                let ops =
                    Vec::from_iter(allowed.map(|((version, rule), _)| Op::prune(version, rule)));
                count = ops.len();
                Ok(ops)
            })?;
            pruned += count;
        }
        Ok(pruned)
    }

    /// Ends versions that are still in the trash since the entry that `Held` gives, unless the
    /// settings have changed since the state `planned`. Returns how many.
    pub fn expire(&self, versions: &[Held], planned: &State) -> Result<usize> {
        let expiry = |Held { version, trashed_in, .. }: &Held| {
            Some(Op::Expire {
                name: version.name.clone(),
                number: version.number,
                trashed_in: (*trashed_in)?,
            })
        };
        self.write_those_allowed(&versions.iter().filter_map(expiry).collect::<Vec<_>>(), |state| {
            state.settings == planned.settings
        })
    }

    /// Drops shelves that no version needs. Returns how many.
    pub fn release(&self, shelves: &[ShelfId]) -> Result<usize> {
        self.write_those_allowed(
            &shelves.iter().map(|&shelf| Op::ReleaseShelf { shelf }).collect::<Vec<_>>(),
            |_| true,
        )
    }

    /// Writes independent changes in few entries, leaving out those whose precondition no longer holds.
    fn write_those_allowed(&self, ops: &[Op], may_go_on: impl Fn(&State) -> bool) -> Result<usize> {
        let mut written = 0;
        for ops in ops.chunks(OPS_PER_ENTRY) {
            let mut count = 0;
            self.transact(|state| {
                let ops = if may_go_on(state) { ops } else { &[] };
                crate::journal::allowed(self, state, ops).inspect(|ops| count = ops.len())
            })?;
            written += count;
        }
        Ok(written)
    }
}
