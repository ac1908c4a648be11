//! A plan for the terminal.

use tender_plan::Plan;
use tender_pool::show_path;

use super::tables;
use super::wording::*;
use crate::terminal::TextTable;

const WIDTH: usize = 100;

pub(super) fn render(plan: &Plan) -> String {
    let section = |table: TextTable, remarks: Vec<String>| {
        (if table.is_empty() { String::new() } else { table.to_string() }) + &lines(remarks)
    };
    let sections = [
        lines(plan_summary(plan)),
        lines(plan_warnings(plan)),
        section(tables::capacity(plan, true), capacity_remarks(plan)),
        section(tables::bandwidth(plan), bandwidth_remarks(plan)),
        section(tables::budget(plan), price_remarks(plan)),
        section(tables::options(plan), Vec::new()),
        section(tables::serving(plan), plan.inference.iter().map(serving_remark).collect()),
        lines([hardware_remark(plan)]),
        defaults(plan),
    ];
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n")
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| show_path(line.as_bytes()) + "\n").collect()
}

fn defaults(plan: &Plan) -> String {
    let section = |source: &str, title: &str| {
        let mut lines = Vec::<String>::new();
        for input in plan.inputs.iter().filter(|input| input.source == source) {
            let pair =
                show_path(format!("{}={}", input.key, input.value.replace(' ', "")).as_bytes());
            match lines.last_mut().filter(|line| line.len() + pair.len() + 2 <= WIDTH) {
                Some(line) => *line += &format!("  {pair}"),
                None => lines.push(format!("  {pair}")),
            }
        }
        (!lines.is_empty()).then(|| format!("{title}\n{}\n", lines.join("\n")))
    };
    let sections = [
        section("measured", "Measured:"),
        section("default", "Defaults used; change any with --set KEY=VALUE:"),
    ];
    sections.into_iter().flatten().collect()
}
