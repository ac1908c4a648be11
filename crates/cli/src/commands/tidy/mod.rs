//! `tender tidy`: apply the rules, and free the space that nothing needs.

pub(super) mod json;
pub(super) mod text;

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tender_lifecycle::{Terms, overruns};
use tender_policy::parse_age;
use tender_pool::Name;

use crate::context::Context;
use crate::terminal::{self, Bar, say, units};

#[derive(clap::Args)]
pub(crate) struct Tidy {
    /// Only this name and those below it, such as sweep/ [default: the whole pool]
    #[arg(value_name = "PREFIX", value_parser = super::name_or_prefix)]
    prefix: Option<Name>,
    /// Carry the plan out. Without this, it is only printed
    #[arg(long)]
    apply: bool,
    /// Only print the plan, as without --apply
    #[arg(long, conflicts_with = "apply")]
    dry_run: bool,
    /// Expire everything in the trash, however recent, and what this tidy prunes
    #[arg(long)]
    empty_trash: bool,
    /// Take a writer for dead after this long a silence [default: from the settings]
    #[arg(long, value_name = "DURATION", value_parser = parse_age)]
    abandoned_after: Option<SignedDuration>,
}

impl Tidy {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        if let Some(name) = &self.prefix
            && !pool.state().is_taken(name)
            && pool.state().removed_as(name).is_none()
        {
            bail!("nothing is stored as {name} or below it; `tender ls` lists the names");
        }
        let start = self.prefix.as_ref().map(|name| format!("{name}/"));
        let mut terms = Terms::in_force(&pool)?;
        let settings = &mut terms.settings;
        settings.tidy.abandoned_after =
            self.abandoned_after.unwrap_or(settings.tidy.abandoned_after);
        if self.empty_trash {
            settings.trash.keep_nothing();
        }
        let buckets = pool.look_at_buckets();
        buckets.dangers.iter().for_each(|danger| terminal::warn(danger));
        terms.after_delete = buckets.after_delete.clone();
        let plan = if self.apply {
            pool.record_buckets(&buckets);
            tender_lifecycle::plan_to_apply(&pool, terms, start.as_deref())?
        } else {
            tender_lifecycle::plan_below(&pool, terms, Timestamp::now(), start.as_deref())?
        };
        if !context.json {
            terminal::print(&text::plan(&plan))?;
        }
        let apply = || tender_lifecycle::apply(&pool, &plan, &Bar::new("tidying").progress);
        let done = self.apply.then(apply).transpose()?;
        if done.is_some() && !plan.is_empty() && pool.location().folder().is_none() {
            pool.record_rest();
        }
        let warnings = plan.warnings.iter().chain(done.iter().flat_map(|done| &done.warnings));
        warnings.for_each(|warning| terminal::warn(warning));
        let overruns = overruns(&pool, &plan.terms.settings, None)?;
        tender_client::warn_of_budgets(&pool, &overruns);
        let waiting = pool.state().held().filter(|held| held.trashed_in.is_some()).count();
        if plan.is_empty() && waiting > 0 && start.is_none() {
            terminal::note(&format!(
                "the trash holds {}; `tender tidy --empty-trash` shows what that would free",
                units::count(waiting, "version")
            ));
        }
        let total = plan.total();
        match &done {
            _ if context.json => terminal::json(
                &json!({"plan": json::plan(&plan), "done": done, "over_budget": overruns, "bucket_dangers": buckets.dangers}),
            ),
            _ if plan.is_empty() => say!("nothing to tidy"),
            Some(done) => {
                done.replaced.iter().try_for_each(|replaced| say!("{replaced}"))?;
                // The plan's saving holds only if all of the plan was done.
                if done.failures.is_empty() && done.has_left_moves {
                    let freed = units::bytes(done.freed_bytes);
                    say!("freed {freed}; some moves are left for the next tidy")
                } else if done.failures.is_empty() && !done.has_lacked_room {
                    say!("{}", text::total(&total, Some(done.freed_bytes)))
                } else {
                    say!("freed {}", units::bytes(done.freed_bytes))
                }
            }
            None => say!("{}; add --apply to do it", text::total(&total, None)),
        }?;
        match done.iter().flat_map(|done| &done.failures).next() {
            Some(failure) => bail!("a tier failed, and the rest of the plan is done: {failure}"),
            None => Ok(()),
        }
    }
}
