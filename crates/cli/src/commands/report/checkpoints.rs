//! Every checkpoint that a run has stored, and what the rules have made of it.

use std::collections::{BTreeMap, BTreeSet};

use tender_ledger::StoredCheckpoint;
use tender_lifecycle::{Books, Verb, preview};
use tender_pool::Result;
use tender_web::page::{Block, Mark, MarkShape, Strip, StripChart};

use crate::terminal::units;

pub(super) fn title(save: &StoredCheckpoint) -> String {
    let step = save.step.map(|step| format!("step {}", units::grouped(&step.to_string())));
    step.unwrap_or(format!("@{}", save.number))
}

pub(super) fn kept(
    books: &Books<'_>,
    has_links: bool,
    runs: impl Iterator<Item = u32>,
) -> Result<[Block; 1]> {
    let mut strips = Vec::new();
    let (state, plan) = (books.pool.state(), preview(books.pool, books.terms.clone(), books.now)?);
    for run in runs {
        let name = books.name_of(run)?;
        let due = |verb: Verb| {
            let own =
                plan.actions.iter().filter(|action| action.heading.name.as_ref() == Some(&name));
            let own = own
                .filter(|action| action.heading.verb == verb && action.heading.declined.is_none());
            BTreeSet::from_iter(own.flat_map(|action| action.numbers.iter().copied()))
        };
        let (pruned, stripped, mut shapes) = (due(Verb::Prune), due(Verb::Strip), BTreeMap::new());
        for version in state.names.get(&name).into_iter().flat_map(|history| history.live()) {
            let shape = if pruned.contains(&version.number) {
                MarkShape::Due
            } else if version.nans() > 0 {
                MarkShape::Diverged
            } else if version.is_resumable() && !stripped.contains(&version.number) {
                MarkShape::Whole
            } else {
                MarkShape::Weights
            };
            let best = shapes.entry(version.place()).or_insert(shape);
            *best = shape.max(*best);
        }
        let saves = books.ledger.saves_of(run).flat_map(|(_, saves)| saves);
        let marks = Vec::from_iter(saves.map(|save| Mark {
            shape: shapes.get(&save.number).copied().unwrap_or(MarkShape::Gone),
            title: title(save),
        }));
        let Some((first, last)) = marks.first().zip(marks.last()) else { continue };
        let retention = books.retention(&name);
        let rules = [("keep", retention.keep), ("keep_optimizer", retention.keep_optimizer)];
        let rules = rules.into_iter().filter_map(|(key, rule)| Some(format!("{key} {}", rule?)));
        let rules = rules.reduce(|a, b| format!("{a} and {b}"));
        let kept = marks.iter().filter(|mark| mark.shape >= MarkShape::Weights).count();
        strips.push(Strip {
            label: name.to_string(),
            href: has_links.then(|| tender_web::href_of_run(name.as_str())),
            remark: format!(
                "keeps {kept} of {}, {}",
                marks.len(),
                rules.map_or("with no rule".into(), |rules| format!("by {rules}"))
            ),
            ends: [
                first.title.clone(),
                if marks.len() > 1 { last.title.clone() } else { String::new() },
            ],
            marks,
        });
    }
    Ok([Block::Marks(StripChart { strips })])
}
