//! `tender show`: show a version's metrics, what made it and what was made from it.

use anyhow::Result;
use tender_client::Shown;
use tender_pool::{JobInput, Ref};

use super::REFS_SHOWN;
use super::ls::remarks;
use crate::context::Context;
use crate::terminal::{self, TextTable, for_shell, units};

#[derive(clap::Args)]
pub(crate) struct Show {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
}

impl Show {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let state = pool.state();
        let shown = Shown::of(&pool, &state, &self.reference)?;
        if context.json {
            return terminal::json(&shown.json());
        }
        let (held, version, attempt) = (shown.held, &shown.held.version, shown.attempt);
        let trash = if held.trashed_in.is_some() { ", in the trash" } else { "" };
        let title = format!("{}{}{trash}", version.kind.as_str(), remarks(&state, version));
        let mut table = TextTable::new([version.to_string().as_str(), &title]);
        let mut add = |label: &str, lines: &mut dyn Iterator<Item = String>| {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            labels.zip(lines).for_each(|(label, line)| table.row([label.into(), line]));
        };
        let size =
            format!("{}, {}", units::count(version.files, "file"), units::bytes(version.bytes));
        add("step", &mut version.step.iter().map(ToString::to_string));
        add("stored", &mut [format!("{}: {size}", units::time(version.time))].into_iter());
        add("tags", &mut joined(state.tags_of(version)));
        let metrics = held.metrics().into_iter();
        add(
            "metrics",
            &mut metrics.map(|(name, metric)| format!("{name} = {}", super::ls::metric(metric))),
        );
        let messages = held.notes.iter().filter_map(|note| {
            Some(format!("{} ({}, {})", note.message.as_ref()?, note.by, units::time(note.time)))
        });
        add(
            "messages",
            &mut messages.flat_map(|text| Vec::from_iter(text.lines().map(String::from))),
        );
        add(
            "made by",
            &mut attempt
                .iter()
                .map(|own| format!("attempt {} of {}, by {}", own.number, own.run, own.owner)),
        );
        add(
            "command",
            &mut shown
                .command
                .iter()
                .map(|word| for_shell(word))
                .reduce(|a, b| a + " " + &b)
                .into_iter(),
        );
        let dirty = if attempt.is_some_and(|own| own.git_dirty == Some(true)) {
            " (dirty: it had uncommitted changes)"
        } else {
            ""
        };
        add(
            "commit",
            &mut attempt
                .iter()
                .filter_map(|own| Some(format!("{}{dirty}", own.git_commit.as_ref()?))),
        );
        let foreign = shown.foreign_inputs().map(|(own, path)| format!("{own} at {path}"));
        add("inputs", &mut shown.inputs.iter().map(input).chain(foreign));
        let earlier = shown.earlier_inputs.iter();
        add(
            "earlier inputs",
            &mut earlier
                .map(|(own, by)| format!("{}, in attempt {} of {}", input(own), by.number, by.run)),
        );
        add("base model", &mut shown.base_model.iter().map(ToString::to_string));
        let parents = shown.parent.iter().chain(version.derived_from.iter().skip(1));
        add("parent", &mut parents.map(ToString::to_string));
        add(
            "stripped from",
            &mut version.origin.iter().map(|number| format!("{}@{number}", version.name)),
        );
        add("source", &mut version.source.iter().cloned());
        add("used by runs", &mut joined(&shown.readers));
        add("made from it", &mut joined(shown.children.iter().map(|child| &child.version)));
        add("hub id", &mut [state.hub_id(&version.name)].into_iter());
        terminal::print(&table.to_string())
    }
}

fn input(JobInput { version, path }: &JobInput<'_>) -> String {
    path.map_or(version.to_string(), |path| format!("{version} at {path}"))
}

/// One line that names the first few items, or no line if there are none.
fn joined(all: impl IntoIterator<Item: ToString>) -> impl Iterator<Item = String> {
    Some(tender_pool::first_few(REFS_SHOWN, all)).filter(|line| !line.is_empty()).into_iter()
}
