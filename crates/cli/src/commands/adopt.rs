//! `tender adopt`: store the runs, models and datasets already in a folder or a bucket.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde_json::{Value, json};
use tender_adopt::{AdoptChoice, Adoption, Planned};
use tender_audit::{GivenSource, Options, Survey, What};
use tender_client::{deltas_in_force, locate};
use tender_lifecycle::Terms;
use tender_policy::Pattern;
use tender_pool::{Name, Pool, show_path};

use super::Usage;
use super::audit::survey;
use super::settings::DeltasFlag;
use crate::context::Context;
use crate::terminal::{self, Bar, say, units, with_path};

#[derive(clap::Args)]
pub(crate) struct Adopt {
    /// A folder or a bucket URL
    #[arg(value_name = "PATH")]
    source: OsString,
    /// Put this before each name, which is otherwise the path below PATH
    #[arg(long, value_name = "NAME", value_parser = |text: &str| text.trim().trim_end_matches('/').parse::<Name>())]
    prefix: Option<Name>,
    /// Only what is at or below a path that matches; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// Delete each original that reads back from the pool and has not changed
    #[arg(long)]
    remove: bool,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    deltas: DeltasFlag,
}

/// What happened, item by item.
#[derive(Default)]
struct Log {
    as_json: bool,
    rows: Vec<Value>,
    removals: Vec<Value>,
    stored: u64,
    bytes: u64,
    added_bytes: u64,
    removed_bytes: u64,
    failures: u64,
}

fn note_secrets(survey: &Survey) {
    const NAMED_MAX: usize = 10;
    let files = survey.items.iter().flat_map(|item| &item.files);
    let mut secrets = files.filter(|&&id| survey.secrets.contains(&id));
    let named = secrets.by_ref().take(NAMED_MAX).map(|&id| show_path(&survey.tree.full_path(id)));
    let named = Vec::from_iter(named).join(", ");
    let more = if secrets.next().is_some() { " and more" } else { "" };
    if !named.is_empty() {
        terminal::note(&format!("skipping files that may hold keys: {named}{more}"));
    }
}

impl Adopt {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        if self.remove && context.named()?.is_none() {
            let cause = "--remove needs a pool that you have named, with --pool, TENDER_POOL or tender.toml; the default one is a folder on this machine";
            return Err(Usage(cause.into()).into());
        }
        let options = Options {
            layouts: context.layouts()?,
            book: tender_cost::Book::of(&Default::default())?,
            hints: Default::default(),
            left_out: Vec::new(),
            class_prices: Vec::new(),
            read_bytes: u64::MAX,
            may_warm: true,
            now: Timestamp::now(),
        };
        let pool = if self.dry_run { context.open_to_look()? } else { context.open()? };
        let survey = survey(
            vec![GivenSource { location: Some(locate(&self.source)?), price: None }],
            &options,
        )?;
        survey.notes.iter().for_each(|note| terminal::warn(note));
        let is_chosen = |path: &[u8]| {
            self.only.is_empty()
                || Pattern::any_matches(&self.only, Path::new(OsStr::from_bytes(path)))
        };
        let (adoption, mut log) = (
            Adoption::new(&pool, &survey, &options.layouts)?,
            Log { as_json: context.json, ..Log::default() },
        );
        let plan = adoption.plan(self.prefix.as_ref(), &is_chosen)?;
        adoption.doubts(&plan).iter().for_each(|doubt| terminal::warn(doubt));
        note_secrets(&survey);
        self.store(&pool, &survey, &adoption, &plan, &mut log)?;
        if self.remove {
            self.remove(&survey, &adoption, &plan, &is_chosen, &mut log)?;
        }
        let held = |item: &tender_audit::FileGroup| survey.sum_of(&item.files).bytes;
        let left = survey
            .items
            .iter()
            .filter(|item| !matches!(item.what, What::Pool))
            .map(held)
            .sum::<u64>()
            - plan.iter().map(|planned| held(planned.item)).sum::<u64>();
        if context.json {
            terminal::json(&json!({
                "dry_run": self.dry_run,
                "items": log.rows,
                "removals": log.removals,
                "bytes": log.bytes,
                "added_bytes": (!self.dry_run).then_some(log.added_bytes),
                "removed_bytes": log.removed_bytes,
                "other_bytes": left,
            }))?;
        } else {
            let (count, bytes) = (units::count(log.stored, "version"), units::bytes(log.bytes));
            if self.dry_run {
                say!("would store {count} of {bytes}")
            } else {
                say!(
                    "stored {count} of {bytes}, adding {} to the pool",
                    units::bytes(log.added_bytes)
                )
            }?;
            if self.remove && !self.dry_run {
                say!("removed {} of originals", units::bytes(log.removed_bytes))?;
            }
            if log.stored > 0
                && Terms::in_force(&pool).is_ok_and(|terms| !terms.settings.rules.is_empty())
            {
                say!(
                    "the pool's rules apply to these too; `tender tidy` shows what they would prune"
                )?;
            }
            if left > 0 && self.only.is_empty() {
                say!(
                    "left alone: {} that is no run, model or dataset; `tender put` stores any folder",
                    units::bytes(left)
                )?;
            }
        }
        match log.failures {
            0 if plan.is_empty() && log.removals.is_empty() && !self.only.is_empty() => {
                bail!("nothing matches --only; its paths start below {}", self.source.display())
            }
            0 => Ok(()),
            count => bail!(
                "{} could not be {}; the rest is done; settle the causes above, and run it again",
                units::count(count, "item"),
                if self.remove { "stored or removed" } else { "stored" }
            ),
        }
    }

    fn store(
        &self,
        pool: &Pool,
        survey: &Survey,
        adoption: &Adoption<'_>,
        plan: &[Planned<'_>],
        log: &mut Log,
    ) -> Result<()> {
        let (deltas, mut stopped) = (deltas_in_force(pool, self.deltas.deltas), BTreeSet::new());
        for Planned { item, kind, verdict } in plan {
            let (path, bytes) = (item.path(&survey.tree), survey.sum_of(&item.files).bytes);
            let (result, detail) = match verdict {
                AdoptChoice::Stored(reference) => ("already_stored", reference.clone()),
                AdoptChoice::Skip(reason) => ("skipped", reason.clone()),
                AdoptChoice::Refuse(reason) => ("failed", reason.clone()),
                AdoptChoice::Store(name) if stopped.contains(name) => {
                    ("failed", format!("an earlier checkpoint of {name} is not stored"))
                }
                AdoptChoice::Store(name) if self.dry_run => ("would_store", name.to_string()),
                AdoptChoice::Store(name) => match adoption.store(
                    item,
                    name,
                    *kind,
                    deltas,
                    &Bar::new(&format!("storing {name}")).progress,
                ) {
                    Ok(version) => {
                        log.added_bytes += version.added_bytes;
                        ("stored", version.to_string())
                    }
                    Err(error) => {
                        stopped.insert(name);
                        ("failed", format!("{error:#}"))
                    }
                },
            };
            if matches!(result, "stored" | "would_store") {
                (log.stored, log.bytes) = (log.stored + 1, log.bytes + bytes);
            }
            let step = item.checkpoint().and_then(|own| own.facts.step);
            let is_reason = matches!(result, "skipped" | "failed");
            let row = json!({
                "result": result,
                "kind": kind.as_str(),
                "step": step,
                "bytes": bytes,
                "ref": (!is_reason).then_some(&detail),
                "reason": is_reason.then_some(&detail),
            });
            log.rows.push(with_path(row, "path", &path));
            log.tell(result, &path, &format!("{} {detail}", if is_reason { ":" } else { " as" }))?;
        }
        Ok(())
    }

    fn remove(
        &self,
        survey: &Survey,
        adoption: &Adoption<'_>,
        plan: &[Planned<'_>],
        is_chosen: &dyn Fn(&[u8]) -> bool,
        log: &mut Log,
    ) -> Result<()> {
        for removal in adoption.removals(is_chosen)? {
            let (version, bytes) = (removal.version(), survey.sum_of(&removal.files).bytes);
            let (result, reason) = match &removal.obstacle {
                Some(obstacle) => ("kept", Some(obstacle.clone())),
                None if self.dry_run => ("would_remove", None),
                None => match adoption
                    .remove(&removal, &Bar::new(&format!("reading back {version}")).progress)
                {
                    Ok(()) => ("removed", None),
                    Err(error) => ("kept", Some(format!("{error:#}"))),
                },
            };
            log.removed_bytes += if result == "removed" { bytes } else { 0 };
            let row = json!({"result": result, "ref": version.to_string(), "bytes": bytes, "reason": reason});
            log.removals.push(with_path(row, "path", &removal.path));
            log.tell(
                result,
                &removal.path,
                &reason.map(|reason| format!(": {reason}")).unwrap_or_default(),
            )?;
        }
        for Planned { item, verdict, .. } in plan.iter().filter(|_| self.dry_run) {
            if let AdoptChoice::Store(name) = verdict {
                let (path, bytes) = (item.path(&survey.tree), survey.sum_of(&item.files).bytes);
                let row = json!({"result": "would_remove", "ref": name.to_string(), "bytes": bytes, "reason": null});
                log.removals.push(with_path(row, "path", &path));
                log.tell("would_remove", &path, ", once it is stored and if no link leads to it")?;
            }
        }
        Ok(())
    }
}

impl Log {
    fn tell(&mut self, result: &str, path: &[u8], rest: &str) -> Result<()> {
        self.failures += u64::from(matches!(result, "failed" | "kept"));
        if self.as_json {
            Ok(())
        } else {
            say!("{} {}{}", result.replace('_', " "), show_path(path), show_path(rest.as_bytes()))
        }
    }
}
