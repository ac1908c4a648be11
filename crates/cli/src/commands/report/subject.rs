//! What the pages of a pool and of a run have in common.

use std::collections::BTreeSet;

use tender_cost::{GroupBy, Millis, Money, Period, Statement};
use tender_lifecycle::Books;
use tender_web::page::{Action, Block, Figure};

use crate::commands::advise::{AdviceItem, Advised, TO_ADD_A_RULE};
use crate::terminal::units;

/// The most rows in each list on a page.
pub(super) const TOP: usize = 8;
const CODE_LINE_MAX: usize = 600;

/// What a page on a pool or on one of its runs is made from.
pub(super) struct Subject<'a> {
    pub(super) books: Books<'a>,
    pub(super) run: Option<u32>,
    pub(super) team: Option<&'a str>,
    pub(super) period: Option<Period>,
    /// The accounts of the run or the team.
    pub(super) payers: Option<BTreeSet<u32>>,
    pub(super) advised: Advised,
    /// Whether the page is served, so that it can link to other pages.
    pub(super) is_live: bool,
}

impl Subject<'_> {
    pub(super) fn statement(&self, keys: &[GroupBy]) -> Statement {
        let span = self.period.map_or(Millis::MIN..Millis::MAX, |own| own.start()..own.end());
        self.books.accounts().statement(span, keys, self.payers.as_ref())
    }

    pub(super) fn href(&self, run: &str) -> Option<String> {
        (self.is_live && self.run.is_none()).then(|| tender_web::href_of_run(run))
    }

    pub(super) fn avoidable(&self) -> Figure {
        let Advised { saving, lost, .. } = self.advised;
        let [storage, idle] = [saving, lost].map(units::money);
        let remark = if lost > Money::ZERO {
            format!("estimated: {storage} of storage to come, {idle} of past waiting")
        } else {
            "estimated, over the next 12 months".into()
        };
        Figure { label: "Avoidable", value: units::headline(saving + lost), remark }
    }

    pub(super) fn what_to_do(&self) -> [Block; 2] {
        let (items, due) = (&self.advised.items, self.advised.advice.due_usd);
        let tidy = (self.payers.is_none() && due > Money::ZERO).then(|| Action {
            title: "Tidy the pool regularly".into(),
            worth: format!("worth {}, and counted on already", units::money(due)),
            sentences: vec!["The rules free nothing until it is tidied.".into()],
            code: vec!["tender tidy --apply".into()],
        });
        let shown = || items.iter().take(TOP);
        let remarks = [
            items.is_empty().then(|| "Nothing was found that would cost less.".into()),
            (items.len() > TOP).then(|| format!("`tender advise` has {} more.", items.len() - TOP)),
            shown()
                .any(|item| !item.overlaps.is_empty())
                .then(|| "Some of these overlap, so their savings do not add up.".into()),
            shown().any(|item| item.rule.is_some()).then(|| TO_ADD_A_RULE.into()),
        ];
        [
            Block::Actions(shown().map(action).chain(tidy).collect()),
            Block::Text(remarks.into_iter().flatten().collect()),
        ]
    }
}

fn action(item: &AdviceItem) -> Action {
    let is_long =
        item.code().count() > 3 * TOP || item.code().any(|line| line.len() > CODE_LINE_MAX);
    Action {
        title: item.title.clone(),
        worth: item.worth(),
        sentences: vec![
            item.evidence.clone(),
            item.remedy.clone(),
            format!("Effort: {}.", item.effort),
        ],
        // A part of a rule or a command would do something else.
        code: if is_long {
            vec!["tender advise   # prints what to run".into()]
        } else {
            vec![item.rule.clone().unwrap_or_default(), item.commands.join("\n")]
        },
    }
}
