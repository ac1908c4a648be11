use anyhow::Result;
use serde_json::json;
use tender_client::version_json;
use tender_lifecycle::kept_until;
use tender_pool::{Freed, Held, History, Name, Pool, Ref, Selector, Version};

use super::Usage;
use crate::context::Context;
use crate::terminal::{self, Table, say, units};

#[derive(clap::Args)]
pub(crate) struct Ls {
    /// A name or a ref; or the start of some names, ending in '/'
    name: Option<String>,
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
        let reference =
            (!text.is_empty() && !text.ends_with('/')).then(|| text.parse::<Ref>()).transpose();
        let reference = reference.map_err(|error| Usage(error.to_string()))?;
        let pool = context.open()?;
        let state = pool.state();
        let shown = |held: &&Held| held.trashed_in.is_some() == self.trash;
        let below = state.names_under(text);
        let versions: Vec<&Version> = match &reference {
            None if !self.trash => return list_names(context, below),
            None => below
                .flat_map(|(_, history)| history.in_order())
                .filter(shown)
                .map(|held| &*held.version)
                .collect(),
            Some(Ref { name, selector: Selector::Newest }) => match state.history(name) {
                // A run has no version until its first checkpoint is stored.
                Err(_) if state.runs.contains_key(name) || state.names.contains_key(name) => {
                    Vec::new()
                }
                history => history?
                    .in_order()
                    .into_iter()
                    .filter(shown)
                    .map(|held| &*held.version)
                    .collect(),
            },
            Some(reference) => {
                let version = if self.trash {
                    pool.resolve_trashed(reference)
                } else {
                    state.resolve(reference)
                }?;
                return list_versions(context, &pool, &[&version], &self);
            }
        };
        list_versions(context, &pool, &versions, &self)
    }
}

fn list_names<'a>(
    context: &Context,
    names: impl Iterator<Item = (&'a Name, &'a History)>,
) -> Result<()> {
    let names = names.filter_map(|(name, history)| {
        Some((name, history.live().next_back()?, history.live().count()))
    });
    if context.json {
        let row = |(name, newest, versions): (&Name, &std::sync::Arc<Version>, usize)| json!({"name": name, "ref": newest.to_string(), "kind": newest.kind, "versions": versions, "bytes": newest.bytes, "time": newest.time});
        return terminal::json(&names.map(row).collect::<Vec<_>>());
    }
    let mut table = Table::new(["NAME", "KIND", ">VERSIONS", ">NEWEST SIZE", "STORED"]);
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
    versions: &[&Version],
    &Ls { exact: is_exact, trash, .. }: &Ls,
) -> Result<()> {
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
    let headings =
        ["REF", "KIND", ">STEP", ">FILES", ">SIZE", ">ADDED", ">FREES", "STORED", "TIER", "TAGS"];
    let mut table = Table::new(headings.into_iter().chain(trash.then_some("KEPT UNTIL")));
    for (((version, freed), tiers), until) in rows {
        let remark = match &version.checkpoint {
            _ if version.nans() > 0 => " (NaN)",
            _ if state.is_unusual_result(version) => " (less than before)",
            _ if !state.is_closed(version) => " (incomplete)",
            Some(checkpoint) if checkpoint.stripped => " (stripped)",
            Some(checkpoint) if !checkpoint.resumable => " (weights)",
            _ => "",
        };
        table.row([
            version.to_string(),
            format!("{}{remark}", version.kind.as_str()),
            version.step.map_or("-".into(), |step| step.to_string()),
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
        ]);
    }
    terminal::print(&table.to_string())
}

/// `stored NAME@3 (step 500): 7 files, 1.61 GB, adding 1.34 GB`.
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
    super::settings::check_budgets(pool, &version.name);
    if !context.json {
        return say!("{}", stored_line(version));
    }
    let mut result = version_json(&pool.state(), version);
    result["requests"] = pool.requests().total().into();
    terminal::json(&result)
}
