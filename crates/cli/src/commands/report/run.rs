//! The page of one run.

use tender_cost::{Bill, Component};
use tender_pool::Result;
use tender_web::page::{Block, Figure, Hyperlink, Page};

use super::{Subject, checkpoints, history, metrics, timeline};
use crate::commands::cost::{bills, footnotes, word};
use crate::terminal::units::{self, dateline};

pub(super) fn page(subject: &Subject<'_>, run: u32, metric: Option<&str>) -> Result<Page> {
    let (books, usage) = (&subject.books, &subject.books.ledger.usage.runs[run as usize]);
    let bill = books.bills(&[run])?.remove(0);
    let began = usage.attempts.first().map_or(books.now.as_millisecond(), |first| first.from);
    let state = match usage.attempts.last().and_then(|last| last.has_succeeded) {
        Some(true) => "has finished",
        Some(false) => "stopped before its end",
        None => "is running, or died unseen",
    };
    let mut page = Page {
        kind: "Run report",
        subject: usage.name.clone(),
        dateline: dateline(&if usage.attempts.is_empty() {
            "It has not started.".into()
        } else {
            format!("It began on {}, and {state}.", history::day(began))
        }),
        up: subject.is_live.then(|| Hyperlink { text: "The whole pool".into(), href: "./".into() }),
        figures: figures(&bill).into_iter().chain([subject.avoidable()]).collect(),
        summary: bills::remarks(books, usage, &bill),
        notes: footnotes(books, &bill.tiers).lines().map(Into::into).collect(),
        ..Page::default()
    };
    let (catalogue, name) = (books.pool.state(), [books.name_of(run)?]);
    page.add(
        "How it trained",
        metrics::charts(books, &name, &metrics::chosen(&catalogue, &name, metric)?),
    );
    page.add("What to do", subject.what_to_do());
    page.add("Where its time went", timeline::of(books, run));
    page.add("Which checkpoints are kept", checkpoints::kept(books, false, [run].into_iter())?);
    page.add("Its bill", [Block::Table(bills::table("LINE", &bill).into())]);
    page.add("Cost by month", history::cost_by_month(subject));
    page.add("Bytes by tier", history::bytes_by_tier(subject, began)?);
    Ok(page)
}

fn figures(bill: &Bill) -> [Figure; 3] {
    let so_far = bill.lines.iter().filter(|line| line.component < Component::IdleAccelerators);
    let basis = so_far.filter(|line| line.usd.is_some()).map(|line| line.basis).max();
    let line = |label, component, remark: &str| match bill.usd_of(component) {
        Some(usd) => Figure { label, value: units::headline(usd), remark: remark.into() },
        None => {
            Figure { label, value: "unknown".into(), remark: "not seen, or with no price".into() }
        }
    };
    [
        Figure {
            label: "Storage so far",
            value: units::headline(bill.storage_usd()),
            remark: basis.map_or("", word).into(),
        },
        line("Idle GPUs", Component::IdleAccelerators, "at most, and a part of compute"),
        line("Next 12 months", Component::Retention, "forecast, to keep what it stored"),
    ]
}
