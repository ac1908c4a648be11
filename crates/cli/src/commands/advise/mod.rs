//! `tender advise`: list what would cost less.

mod items;
mod ranking;
mod wording;

use anyhow::Result;
pub(super) use items::AdviceItem;
use jiff::SignedDuration;
pub(super) use ranking::Advised;
use serde_json::{Value, json};
use tender_cost::Money;
use tender_lifecycle::Books;
use tender_policy::parse_age;
use tender_pool::show_path;
pub(super) use wording::of_loss;

use super::Sheets;
use crate::context::Context;
use crate::terminal::{self, Cell, Sheet, units};

const UNREAD_FOR: &str = "30d";
pub(super) const TO_ADD_A_RULE: &str = "To add a rule: `tender settings show > settings.toml`, put it at the end, `tender settings apply settings.toml`.";

#[derive(clap::Args)]
pub(crate) struct Advise {
    /// Take data for unread after this long without a recorded read
    #[arg(long, value_name = "DURATION", value_parser = parse_age, default_value = UNREAD_FOR)]
    unread_for: SignedDuration,
    /// How many findings a table shows
    #[arg(long, value_name = "N", default_value = "10")]
    top: usize,
    /// How to print the findings
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "json", default_value = "table")]
    format: Sheets,
}

pub(super) fn unread_for() -> SignedDuration {
    parse_age(UNREAD_FOR).unwrap_or_default()
}

impl Advise {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let books = Books::open(&pool)?;
        let Advised { items, advice, saving, lost } = Advised::of(&books, self.unread_for, None)?;
        let floor = books.terms.tariff.home().price.floor_bytes();
        let is_below_floor = books.accounts().held().first().is_some_and(|home| home.bytes < floor);
        match if context.json { Sheets::Json } else { self.format } {
            Sheets::Json => terminal::json(&json!({
                "projected_usd": advice.projected_usd.as_f64(),
                "due_usd": advice.due_usd.as_f64(),
                "storage_saving_usd": saving.as_f64(),
                "idle_saving_usd": lost.as_f64(),
                "findings": Value::from_iter(items.iter().enumerate().map(to_json)),
            })),
            Sheets::Csv => terminal::print(&to_csv(&items)?),
            Sheets::Table => {
                let mut text =
                    String::from_iter(items.iter().take(self.top).enumerate().map(to_text));
                let has = |is_time| {
                    items.iter().any(|item| item.run.is_some() == is_time && item.usd.is_some())
                };
                let closing = [
                    items.is_empty().then(|| "Nothing to advise.".into()),
                    is_below_floor.then(|| {
                        format!(
                            "The pool's price is the same up to {}, so deleting saves nothing yet.",
                            units::bytes(floor)
                        )
                    }),
                    (items.len() > self.top).then(|| {
                        format!(
                            "{} more; --top {} shows them.",
                            items.len() - self.top,
                            items.len()
                        )
                    }),
                    Some(format!(
                        "As it stands, the pool will cost {} over the next 12 months.",
                        units::money(advice.projected_usd)
                    )),
                    (advice.due_usd > Money::ZERO).then(|| {
                        format!(
                            "That counts on `tender tidy --apply`, without which it is {} more.",
                            units::money(advice.due_usd)
                        )
                    }),
                    has(false).then(|| {
                        format!(
                            "Together, the findings on storage save {} of it.",
                            units::money(saving)
                        )
                    }),
                    has(true).then(|| {
                        format!(
                            "Those on runs would have saved at most {} of compute.",
                            units::money(lost)
                        )
                    }),
                    items
                        .iter()
                        .take(self.top)
                        .any(|item| item.rule.is_some())
                        .then(|| TO_ADD_A_RULE.into()),
                ];
                text.extend(closing.into_iter().flatten().map(|line| line + "\n"));
                terminal::print(&text)
            }
        }
    }
}

fn to_text((at, item): (usize, &AdviceItem)) -> String {
    let worth = item.worth();
    let overlaps = match Vec::from_iter(item.overlaps.iter().map(usize::to_string)).join(", ") {
        none if none.is_empty() => none,
        ranks => format!("; overlaps {ranks}"),
    };
    let lines = [
        format!("{}. {}: {worth} (estimated{overlaps})", at + 1, item.title),
        format!("   {}", item.evidence),
        format!("   {} Effort: {}.", item.remedy, item.effort),
    ];
    let indented = |line: &str| format!("       {line}");
    let rule = item.rule.iter().flat_map(|rule| {
        ["   Add to the settings:".into()].into_iter().chain(rule.lines().map(indented))
    });
    let run = if item.rule.is_some() { "   Then run:" } else { "   Run:" };
    let run = (!item.commands.is_empty()).then(|| run.to_owned());
    let commands = run.into_iter().chain(item.commands.iter().map(|line| indented(line)));
    let lines = lines.into_iter().chain(rule).chain(commands).chain([String::new()]);
    lines.map(|line| show_path(line.trim_end().as_bytes()) + "\n").collect()
}

fn basis(item: &AdviceItem) -> &'static str {
    if item.usd.is_some() { "estimated" } else { "unknown" }
}

fn to_json((at, item): (usize, &AdviceItem)) -> Value {
    json!({
        "rank": at + 1,
        "kind": item.kind,
        "usd": item.usd.map(Money::as_f64),
        "basis": basis(item),
        "period": item.period(),
        "title": item.title,
        "evidence": item.evidence,
        "effort": item.effort,
        "remedy": item.remedy,
        "rule": item.rule,
        "commands": item.commands,
        "run": item.run,
        "refs": item.refs,
        "overlaps": item.overlaps,
    })
}

fn to_csv(items: &[AdviceItem]) -> Result<String> {
    let mut sheet = Sheet::new([
        "rank", "kind", "usd", "basis", "period", "effort", "run", "evidence", "remedy", "rule",
        "commands", "overlaps",
    ])?;
    for (at, item) in items.iter().enumerate() {
        let [kind, period, effort] =
            [item.kind, item.period(), item.effort].map(|word| Cell::Plain(word.into()));
        let overlaps = Vec::from_iter(item.overlaps.iter().map(usize::to_string)).join(" ");
        let texts = [
            item.run.clone(),
            Some(item.evidence.clone()),
            Some(item.remedy.clone()),
            item.rule.clone(),
            Some(item.commands.join("\n")),
        ];
        let figures = [
            Cell::of(Some(at + 1)),
            kind,
            Cell::of(item.usd.map(Money::as_decimal)),
            Cell::Plain(basis(item).into()),
            period,
            effort,
        ];
        sheet.row(
            figures
                .into_iter()
                .chain(texts.iter().map(|text| Cell::named(text.as_deref())))
                .chain([Cell::Plain(overlaps.into())]),
        )?;
    }
    sheet.finish()
}
