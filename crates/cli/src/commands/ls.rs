//! `tender ls`: list names and versions.

use anyhow::Result;
use serde_json::json;
use tender_client::{ListResult, main_metrics, version_json};
use tender_lifecycle::kept_until;
use tender_policy::Goal;
use tender_pool::{Freed, Held, History, Metric, Name, Pool, State, Version};

use crate::context::Context;
use crate::terminal::{self, TextTable, say, units};

/// The most metrics that get a column. `tender show` and JSON have them all.
const METRICS_SHOWN: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Ls {
    /// A name or a ref; or the start of some names, ending in '/'
    name: Option<String>,
    /// Best first, by METRIC, METRIC:min or METRIC:max. Several names are ranked by the best version of each
    #[arg(long, value_name = "METRIC")]
    sort: Option<Goal>,
    /// List what is in the trash instead, and until when it is kept
    #[arg(long)]
    trash: bool,
    /// Read whatever it takes to measure what removing each version would free
    #[arg(long)]
    exact: bool,
}

impl Ls {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let text = self.name.as_deref().unwrap_or_default().trim();
        let pool = context.open()?;
        let (state, goal) = (pool.state(), self.sort.as_ref());
        match (tender_client::list(&state, text, self.trash)?, goal) {
            (ListResult::Names(names), None) => {
                list_names(context, &names)?;
                let run = text.strip_suffix('/').and_then(|run| run.parse::<Name>().ok());
                if let Some(run) = run.filter(|run| !context.json && state.history(run).is_ok()) {
                    terminal::note(&format!(
                        "`tender ls {run}` lists the versions of {run} itself"
                    ));
                }
                Ok(())
            }
            (ListResult::Versions(versions), None) => {
                list_versions(context, &pool, &versions, &self)?;
                let run = text.parse().ok().filter(|_| !context.json && !self.trash);
                if let Some(note) = run.and_then(|run| tender_client::other_series(&state, &run)) {
                    terminal::note(&note);
                }
                Ok(())
            }
            (names @ ListResult::Names(_), Some(goal)) => {
                list_ranking(context, &state, &tender_client::rank(&state, names, goal)?, goal)
            }
            (versions, Some(goal)) => {
                list_versions(context, &pool, &tender_client::rank(&state, versions, goal)?, &self)
            }
        }
    }
}

/// Shows a metric as `0.4312`, or as `0.4312 (step 450)` if it was measured before the checkpoint's
/// step.
pub(super) fn metric(Metric { value, earlier_step }: Metric) -> String {
    let step = earlier_step.map(|step| format!(" (step {step})"));
    units::metric(value) + &step.unwrap_or_default()
}

/// What sets a version apart from a plain one of its kind, in brackets.
pub(super) fn remarks(state: &State, version: &Version) -> String {
    let own = match &version.checkpoint {
        _ if version.nans() > 0 => Some("NaN"),
        _ if state.is_unusual_result(version) => Some("less than before"),
        _ if !state.is_closed(version) => Some("incomplete"),
        Some(checkpoint) if checkpoint.stripped => Some("stripped"),
        Some(checkpoint) if !checkpoint.resumable => Some("weights"),
        _ => None,
    };
    let all = own.into_iter().chain(state.is_abandoned(version).then_some("abandoned"));
    all.map(|remark| format!(" ({remark})")).collect()
}

/// The metrics that get a column.
struct MetricColumns<'a>(Vec<&'a str>);

impl<'a> MetricColumns<'a> {
    fn of(versions: &[&'a Held], goal: Option<&'a Goal>) -> Self {
        let first = goal.map(|goal| goal.metric.as_str());
        let others =
            main_metrics(versions.iter().copied()).into_iter().filter(|name| Some(*name) != first);
        Self(first.into_iter().chain(others).take(METRICS_SHOWN).collect())
    }

    fn table(&self, before: &[&str], after: &[&str]) -> TextTable {
        let own = Vec::from_iter(self.0.iter().map(|name| format!(">{name}")));
        TextTable::new(
            before
                .iter()
                .copied()
                .chain(own.iter().map(String::as_str))
                .chain(after.iter().copied()),
        )
    }

    /// The version's ref, kind and step, and then its metrics.
    fn cells(&self, state: &State, held: &Held) -> impl Iterator<Item = String> {
        let version = &held.version;
        let kind = format!("{}{}", version.kind.as_str(), remarks(state, version));
        let step = version.step.map_or("-".into(), |step| step.to_string());
        let metrics = self.0.iter().map(|name| held.metric(name).map_or("-".into(), metric));
        [version.to_string(), kind, step].into_iter().chain(metrics)
    }
}

fn list_ranking(context: &Context, state: &State, best: &[&Held], goal: &Goal) -> Result<()> {
    if context.json {
        let row = |Held { version, .. }: &&Held| {
            let mut row = version_json(state, version);
            row["name"] = version.name.as_str().into();
            row
        };
        return terminal::json(&Vec::from_iter(best.iter().map(row)));
    }
    let columns = MetricColumns::of(best, Some(goal));
    let mut table = columns.table(&["BEST", "KIND", ">STEP"], &[">SIZE", "STORED", "TAGS"]);
    for held @ Held { version, .. } in best {
        let rest = [
            units::bytes(version.bytes),
            units::time(version.time),
            state.tags_of(version).join(","),
        ];
        table.row(columns.cells(state, held).chain(rest));
    }
    terminal::print(&table.to_string())
}

fn list_names(context: &Context, names: &[&History]) -> Result<()> {
    let names = names.iter().filter_map(|history| {
        let newest = history.live().next_back()?;
        Some((&newest.name, newest, history.live().count()))
    });
    if context.json {
        let row = |(name, newest, versions): (_, &std::sync::Arc<Version>, usize)| json!({"name": name, "ref": newest.to_string(), "kind": newest.kind, "versions": versions, "bytes": newest.bytes, "time": newest.time});
        return terminal::json(&names.map(row).collect::<Vec<_>>());
    }
    let mut table = TextTable::new(["NAME", "KIND", ">VERSIONS", ">NEWEST SIZE", "STORED"]);
    for (name, newest, versions) in names {
        table.row([
            name.to_string(),
            newest.kind.as_str().into(),
            versions.to_string(),
            units::bytes(newest.bytes),
            units::time(newest.time),
        ]);
    }
    terminal::print(&table.to_string())
}

fn list_versions(
    context: &Context,
    pool: &Pool,
    held: &[&Held],
    &Ls { exact: is_exact, trash, ref sort, .. }: &Ls,
) -> Result<()> {
    let versions = &Vec::from_iter(held.iter().map(|held| &*held.version))[..];
    let (state, freed) = (&pool.state(), pool.freed_by(versions, is_exact)?);
    let mut tiers = Vec::new();
    pool.for_each(
        versions,
        |version| Ok(pool.tiers_of(version).ok()),
        |own| {
            tiers.push(own);
            Ok(())
        },
    )?;
    let rows = versions.iter().zip(&freed).zip(tiers).zip(kept_until(pool, versions)?);
    if context.json {
        let row = |(((version, freed), tiers), until): (((&&Version, &Freed), _), _)| {
            let mut row = version_json(state, version);
            row["tiers"] = json!(tiers);
            row["kept_until"] = json!(until);
            row["frees"] = match freed {
                Freed::Measured(bytes) => json!({"bytes": bytes, "basis": "measured"}),
                Freed::Estimated(bytes) => json!({"bytes": bytes, "basis": "estimated"}),
                Freed::Unknown => json!({"bytes": null, "basis": "unknown"}),
            };
            row
        };
        return terminal::json(&rows.map(row).collect::<Vec<_>>());
    }
    if !is_exact && !freed.iter().all(|freed| matches!(freed, Freed::Measured(_))) {
        terminal::note("a size after ~ is estimated; --exact measures them all");
    }
    let columns = MetricColumns::of(held, sort.as_ref());
    let after = [">FILES", ">SIZE", ">ADDED", ">FREES", "STORED", "TIER", "TAGS", "KEPT UNTIL"];
    let mut table =
        columns.table(&["REF", "KIND", ">STEP"], &after[..after.len() - usize::from(!trash)]);
    for ((((version, freed), tiers), until), held) in rows.zip(held) {
        table.row(columns.cells(state, held).chain([
            version.files.to_string(),
            units::bytes(version.bytes),
            units::bytes(version.added_bytes),
            match *freed {
                Freed::Measured(bytes) => units::bytes(bytes),
                Freed::Estimated(bytes) => format!("~{}", units::bytes(bytes)),
                Freed::Unknown => "unknown".into(),
            },
            units::time(version.time),
            tiers.map_or("unknown".into(), |tiers| Vec::from_iter(tiers).join("+")),
            state.tags_of(version).join(","),
            until.map_or("unknown".into(), units::time),
        ]));
    }
    terminal::print(&table.to_string())
}

/// A line such as `stored NAME@3 (step 500): 7 files, 1.61 GB, adding 1.34 GB`.
pub(super) fn stored_line(version: &Version) -> String {
    let step = version.step.map(|step| format!(" (step {step})")).unwrap_or_default();
    let (files, size, added) = (
        units::count(version.files, "file"),
        units::bytes(version.bytes),
        units::bytes(version.added_bytes),
    );
    let remark = match version.nonfinite.map(|count| count.total()) {
        Some(count @ 1..) => {
            format!("; its weights have {}", units::count(count, "NaN or infinite value"))
        }
        _ => String::new(),
    };
    format!("stored {version}{step}: {files}, {size}, adding {added}{remark}")
}

/// The result of a command that stores one version.
pub(super) fn report_stored(context: &Context, pool: &Pool, version: &Version) -> Result<()> {
    if !context.json {
        return say!("{}", stored_line(version));
    }
    let mut result = version_json(&pool.state(), version);
    result["requests"] = pool.requests().total().into();
    terminal::json(&result)
}
