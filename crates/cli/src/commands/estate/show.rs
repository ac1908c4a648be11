//! An estate as a table, as JSON, as CSV and as a page.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use tender_client::bills::number;
use tender_cost::Money;
use tender_pool::show_path;
use tender_web::page::{Bar, Bars, Block, Figure, Page};

use super::{Holding, Statement};
use crate::commands::cost::word;
use crate::terminal::{Cell, Sheet, TextTable, units};

const NO_TEAM: &str = "(no team)";
const MEANING: &str = "A month is at today's size. Only a pool has records of what it has spent. `tender advise` and `tender audit` say how to save what is avoidable.";

impl Statement {
    fn total(&self, of: fn(&Holding) -> Option<Money>) -> Money {
        self.holdings.iter().filter_map(of).sum()
    }

    fn bytes(&self) -> u64 {
        self.holdings.iter().map(|own| own.bytes).fold(0, u64::saturating_add)
    }

    /// Each team's monthly cost, most expensive first. Empty if there are no teams.
    fn teams(&self) -> Vec<(Option<&str>, Money)> {
        let mut teams = BTreeMap::<_, Money>::new();
        for (team, usd) in self.holdings.iter().flat_map(|own| &own.teams) {
            *teams.entry(team.as_deref()).or_default() += *usd;
        }
        if teams.keys().all(Option::is_none) {
            return Vec::new();
        }
        let mut teams = Vec::from_iter(teams);
        teams.sort_by_key(|(_, usd)| Reverse(*usd));
        teams
    }

    fn table(&self) -> TextTable {
        let spent = format!(">SPENT IN {}", self.period);
        let mut table =
            TextTable::new(["PLACE", "", ">SIZE", ">A MONTH", "", ">AVOIDABLE", &*spent]);
        let known = |usd: Option<Money>| usd.map_or("-".into(), units::money);
        for Holding { place, kind, bytes, per_month, avoidable, spent, basis, .. } in &self.holdings
        {
            table.row([
                place.clone(),
                kind.to_string(),
                units::bytes(*bytes),
                known(*per_month),
                word(*basis).into(),
                units::money(*avoidable),
                known(*spent),
            ]);
        }
        let [month, avoidable] =
            [self.total(|own| own.per_month), self.total(|own| Some(own.avoidable))]
                .map(units::money);
        let spent = known(self.holdings.iter().filter_map(|own| own.spent).reduce(|a, b| a + b));
        table.row([
            "Total".into(),
            String::new(),
            units::bytes(self.bytes()),
            month,
            String::new(),
            avoidable,
            spent,
        ]);
        table
    }
}

pub(super) fn text(statement: &Statement) -> String {
    let mut teams = TextTable::new(["TEAM", ">A MONTH"]);
    for (team, usd) in statement.teams() {
        teams.row([team.unwrap_or(NO_TEAM).into(), units::money(usd)]);
    }
    let teams = if teams.is_empty() { String::new() } else { format!("{teams}\n") };
    let notes =
        statement.notes.iter().map(|note| format!("note: {}\n", show_path(note.as_bytes())));
    format!("{}\n{teams}{MEANING}\n{}", statement.table(), String::from_iter(notes))
}

pub(super) fn json(statement: &Statement) -> Value {
    let team =
        |(team, usd): (Option<&str>, Money)| json!({"team": team, "usd_per_month": usd.as_f64()});
    let place = |own: &Holding| {
        json!({
            "place": own.place,
            "kind": own.kind,
            "bytes": own.bytes,
            "usd_per_month": number(own.per_month),
            "basis": own.basis,
            "avoidable_usd_per_month": own.avoidable.as_f64(),
            "spent_usd": number(own.spent),
            "teams": Vec::from_iter(own.teams.iter().map(|(name, usd)| team((name.as_deref(), *usd)))),
        })
    };
    json!({
        "period": statement.period.to_string(),
        "bytes": statement.bytes(),
        "usd_per_month": statement.total(|own| own.per_month).as_f64(),
        "avoidable_usd_per_month": statement.total(|own| Some(own.avoidable)).as_f64(),
        "places": Vec::from_iter(statement.holdings.iter().map(place)),
        "teams": Vec::from_iter(statement.teams().into_iter().map(team)),
        "notes": statement.notes,
    })
}

pub(super) fn csv(statement: &Statement) -> Result<String> {
    let mut sheet = Sheet::new(["place", "kind", "team", "usd_per_month", "basis"])?;
    for own in &statement.holdings {
        for (team, usd) in &own.teams {
            let usd = Cell::of(own.per_month.map(|_| usd.as_decimal()));
            sheet.row([
                Cell::Name(&own.place),
                Cell::of(Some(own.kind)),
                Cell::named(team.as_deref()),
                usd,
                Cell::of(Some(word(own.basis))),
            ])?;
        }
    }
    sheet.finish()
}

pub(super) fn page(statement: &Statement) -> Page {
    let figure = |label, value, remark: &str| Figure { label, value, remark: remark.into() };
    let mut page = Page {
        kind: "Estate report",
        subject: format!("Storage in {}", units::count(statement.holdings.len(), "place")),
        dateline: units::dateline("Nothing was changed."),
        figures: vec![
            figure(
                "Costs a month",
                units::headline(statement.total(|own| own.per_month)),
                "at today's size",
            ),
            figure(
                "Avoidable",
                units::headline(statement.total(|own| Some(own.avoidable))),
                "a month, estimated",
            ),
            figure("Size", units::bytes(statement.bytes()), "as stored"),
        ],
        notes: statement.notes.iter().map(|note| show_path(note.as_bytes()) + ".").collect(),
        ..Page::default()
    };
    let bars = |rows: Vec<(&str, Money)>| {
        let bar = |(label, usd): (&str, Money)| Bar {
            label: show_path(label.as_bytes()),
            href: None,
            values: vec![usd.as_f64()],
            shown: format!("{} a month", units::money(usd)),
        };
        Block::Bars(Bars { bars: rows.into_iter().map(bar).collect(), ..Bars::default() })
    };
    let places = statement.holdings.iter().filter_map(|own| Some((&*own.place, own.per_month?)));
    page.add(
        "By place",
        [
            bars(places.collect()),
            Block::Table(statement.table().into()),
            Block::Text(vec![MEANING.into()]),
        ],
    );
    page.add(
        "By team",
        [bars(
            statement
                .teams()
                .into_iter()
                .map(|(team, usd)| (team.unwrap_or(NO_TEAM), usd))
                .collect(),
        )],
    );
    page
}
