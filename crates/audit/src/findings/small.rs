//! Small objects in a class that has a minimum size.

use tender_cost::Money;

use super::{Claims, FindingEntry, Waste};
use crate::{Sum, What};

/// The usual minimum billed size of an object.
pub(super) const SMALL_BYTES: u64 = 128 << 10;

impl Claims<'_> {
    pub(super) fn claim_small(&mut self) {
        let survey = self.survey;
        if survey.tiers.iter().all(|tier| tier.marginal.padding(0) == Money::ZERO) {
            return;
        }
        for item in survey.items.iter().filter(|item| !matches!(item.what, What::Pool)) {
            let (mut sum, mut class) = (Sum::default(), "");
            for &id in &item.files {
                let (tier, bytes) = (survey.tier_of(id), self.tree.held(id));
                let per_month = tier.marginal.padding(bytes);
                let is_above_floor = self.above_floor[tier.account] > 0;
                if bytes < SMALL_BYTES
                    && per_month > Money::ZERO
                    && is_above_floor
                    && self.is_movable(id)
                {
                    sum += Sum { per_month, ..self.claim(id) };
                    class = tier.price.as_ref().map_or("", |price| &price.title);
                }
            }
            if sum.files > 0 {
                let reason = format!(
                    "{class} bills each of its {} small objects for more than it holds",
                    sum.files
                );
                let path = item.path(self.tree);
                self.add(
                    Waste::SmallObjects,
                    FindingEntry { path, sum, reason, ..FindingEntry::default() },
                );
            }
        }
    }
}
