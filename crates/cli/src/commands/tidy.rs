use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tender_lifecycle::Plan;
use tender_policy::parse_duration;

use super::settings;
use crate::context::Context;
use crate::terminal::units::{self, bytes, count};
use crate::terminal::{self, Bar, say};

#[derive(clap::Args)]
pub(crate) struct Tidy {
    /// Carry the plan out. Without this, it is only printed
    #[arg(long)]
    apply: bool,
    /// Expire everything in the trash, however recent
    #[arg(long)]
    empty_trash: bool,
    /// Take a writer for dead after this long a silence [default: from the settings]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    abandoned_after: Option<SignedDuration>,
}

impl Tidy {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let mut settings = settings::in_force(&pool)?;
        settings.tidy.abandoned_after =
            self.abandoned_after.unwrap_or(settings.tidy.abandoned_after);
        if self.empty_trash {
            settings.trash.keep = SignedDuration::ZERO;
        }
        let plan = tender_lifecycle::plan(&pool, &settings, Timestamp::now())?;
        if !context.json {
            print_plan(&plan)?;
        }
        let done = self
            .apply
            .then(|| tender_lifecycle::apply(&pool, &plan, &Bar::new("compacting").progress))
            .transpose()?;
        plan.warnings
            .iter()
            .chain(done.iter().flat_map(|done| &done.warnings))
            .for_each(|warning| terminal::warn(warning));
        match done {
            _ if context.json => terminal::json(&json!({"plan": to_json(&plan), "done": done})),
            _ if plan.is_empty() => say!("nothing to tidy"),
            Some(done) => say!("freed {}", bytes(done.freed_bytes)),
            None => say!("this would free {}; add --apply to do it", bytes(plan.freed_bytes())),
        }
    }
}

fn print_plan(plan: &Plan) -> Result<()> {
    for stale in &plan.close {
        let purpose = tender_pool::show_path(
            format!("`{}` by {}", stale.lease.purpose, stale.lease.owner).as_bytes(),
        );
        say!("close    the lease of {purpose}, silent since {}", units::time(stale.last_seen))?;
    }
    plan.expire.iter().try_for_each(|held| say!("expire   {} from the trash", held.version))?;
    let (released, compacted) = packs(plan);
    let copied = plan.compact.iter().map(|compaction| compaction.copied_bytes).sum();
    let steps = [
        (
            released,
            format!(
                "release  {} that no version needs: {}",
                count(released, "pack"),
                bytes(plan.released_bytes())
            ),
        ),
        (
            compacted,
            format!(
                "compact  {}, copying {}: {}",
                count(compacted, "pack"),
                bytes(copied),
                bytes(plan.compacted_bytes())
            ),
        ),
        (
            plan.sweep.0,
            format!(
                "sweep    {} that nothing names: {}",
                count(plan.sweep.0, "object"),
                bytes(plan.sweep.1)
            ),
        ),
        (
            plan.abandon.len() as u64,
            format!("abandon  {}", count(plan.abandon.len(), "unfinished upload")),
        ),
    ];
    steps.iter().filter(|(count, _)| *count > 0).try_for_each(|(_, line)| say!("{line}"))
}

/// How many are to be released, and how many compacted.
fn packs(plan: &Plan) -> (u64, u64) {
    let released =
        plan.release.iter().flat_map(|shelf| &shelf.packs).map(|span| u64::from(span.count)).sum();
    (released, plan.compact.iter().map(|compaction| compaction.packs.len() as u64).sum())
}

fn to_json(plan: &Plan) -> Value {
    let (released, compacted) = packs(plan);
    let lease = |stale: &tender_lifecycle::Stale| json!({"purpose": stale.lease.purpose, "owner": stale.lease.owner, "last_seen": stale.last_seen});
    json!({
        "close": plan.close.iter().map(lease).collect::<Vec<_>>(),
        "expire": plan.expire.iter().map(|held| held.version.to_string()).collect::<Vec<_>>(),
        "release": {"packs": released, "bytes": plan.released_bytes()},
        "compact": {"packs": compacted, "bytes": plan.compacted_bytes()},
        "sweep": {"objects": plan.sweep.0, "bytes": plan.sweep.1},
        "unfinished_uploads": plan.abandon.len(),
        "freed_bytes": plan.freed_bytes(),
    })
}
