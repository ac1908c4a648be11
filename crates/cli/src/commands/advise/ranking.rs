//! Findings on storage and on runs, as one ranked list.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use jiff::SignedDuration;
use tender_cost::{Money, losses, without_overlap};
use tender_lifecycle::{Advice, Books};
use tender_pool::Version;

use super::items::{About, AdviceItem};
use super::wording;

pub(crate) struct Advised {
    /// The advice, greatest saving first.
    pub(crate) items: Vec<AdviceItem>,
    pub(crate) advice: Advice,
    /// The saving on storage in the year to come. `lost` is the compute lost in the last year.
    /// Neither counts an overlap twice.
    pub(crate) saving: Money,
    pub(crate) lost: Money,
}

impl Advised {
    /// The advice for what some accounts pay for, or for the whole pool.
    pub(crate) fn of(
        books: &Books<'_>,
        unread_for: SignedDuration,
        payers: Option<&BTreeSet<u32>>,
    ) -> tender_pool::Result<Self> {
        let usage = &books.ledger.usage;
        let accounts = || payers.into_iter().flatten().map(|at| &usage.accounts[*at as usize]);
        let names = BTreeSet::from_iter(accounts().map(|account| usage.payer_name(account)));
        let is_chosen =
            |version: &Version| payers.is_none() || names.contains(version.run_or_name().as_str());
        let (advice, mut losses) =
            (books.advise(unread_for, &is_chosen)?, losses(&books.accounts()));
        losses.retain(|loss| {
            payers.is_none() || names.contains(&*usage.runs[loss.run as usize].name)
        });
        let mut all = Vec::from_iter(
            advice.findings.iter().map(About::Storage).chain(losses.iter().map(About::Time)),
        );
        all.sort_by_key(|about| match about {
            About::Storage(finding) => Reverse((Some(finding.usd), 0)),
            About::Time(loss) => Reverse((loss.usd, loss.seconds as u64)),
        });
        let item = |(at, about): (usize, &About<'_>)| {
            let overlaps = |(other_at, other): &(usize, &About<'_>)| match (about, other) {
                _ if *other_at == at => false,
                (About::Storage(own), About::Storage(other)) => own.overlaps(other),
                (About::Time(own), About::Time(other)) => own.overlaps(other),
                _ => false,
            };
            let worded = match about {
                About::Storage(finding) => wording::of_finding(finding, unread_for),
                About::Time(loss) => {
                    wording::of_loss(loss, &books.ledger.usage.runs[loss.run as usize].name)
                }
            };
            AdviceItem {
                overlaps: all.iter().enumerate().filter(overlaps).map(|(at, _)| at + 1).collect(),
                ..worded
            }
        };
        let items = Vec::from_iter(all.iter().enumerate().map(item));
        let (saving, lost) = (advice.projected_usd - advice.advised_usd, without_overlap(&losses));
        Ok(Self { items, advice, saving, lost })
    }
}
