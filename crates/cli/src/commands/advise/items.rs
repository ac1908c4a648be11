//! One piece of advice, on storage or on a run.

use tender_cost::{Loss, Money};
use tender_lifecycle::Finding;

use crate::terminal::units;

#[derive(Clone, Copy)]
pub(super) enum About<'a> {
    Storage(&'a Finding),
    Time(&'a Loss),
}

/// A finding, in words.
#[derive(Default)]
pub(crate) struct AdviceItem {
    pub(crate) kind: &'static str,
    pub(crate) title: String,
    pub(crate) evidence: String,
    pub(crate) effort: &'static str,
    /// What to do, in a sentence. `rule` has it as TOML for the settings, and `commands` as
    /// commands.
    pub(crate) remedy: String,
    pub(crate) rule: Option<String>,
    pub(crate) commands: Vec<String>,
    pub(crate) run: Option<String>,
    pub(crate) refs: Vec<String>,
    pub(crate) usd: Option<Money>,
    /// The ranks, from 1, of the items whose savings overlap this one's.
    pub(crate) overlaps: Vec<usize>,
}

impl AdviceItem {
    pub(super) fn period(&self) -> &'static str {
        if self.run.is_some() { "last_12_months" } else { "next_12_months" }
    }

    pub(crate) fn worth(&self) -> String {
        match (self.usd.map(units::money), &self.run) {
            (Some(usd), None) => format!("saves {usd} over the next 12 months"),
            (Some(usd), Some(_)) => format!("would have saved at most {usd}"),
            (None, _) => "its GPUs have no price".into(),
        }
    }

    pub(crate) fn code(&self) -> impl Iterator<Item = &str> {
        let rule = self.rule.iter().flat_map(|rule| rule.lines());
        rule.chain(self.commands.iter().map(String::as_str))
    }
}
