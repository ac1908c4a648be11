//! `tender settings`: show or change the pool's settings.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tender_client::bills::tier_json;
use tender_client::{read_text, warn_of_budgets};
use tender_lifecycle::{Heading, Terms, TidyPlan, overruns};
use tender_policy::{Deltas as Choice, Settings as Agreed};
use tender_pool::{Deltas, Pool, show_path};

use super::{prices, tidy};
use crate::context::Context;
use crate::terminal::{self, TextTable, say};

#[derive(clap::Subcommand)]
pub(crate) enum Settings {
    /// Print the pool's settings, as TOML
    Show,
    /// Check a TOML file, say what it would prune, and make it the pool's settings
    Apply {
        /// A file, or - for stdin
        file: PathBuf,
        /// Only check it, and say what it would prune
        #[arg(long)]
        dry_run: bool,
        /// Take over the tiers after the pool has moved. Never use this on a copy of a pool
        #[arg(long)]
        rehome: bool,
    },
    /// List the price book, with the settings' changes to it
    Prices,
}

impl Settings {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        match self {
            Self::Apply { file, dry_run, rehome } => apply(context, &file, dry_run, rehome),
            Self::Prices => {
                prices::list(&Terms::in_force(&context.open_to_look()?)?.settings, context.json)
            }
            Self::Show if context.json => {
                terminal::json(&to_json(&Terms::in_force(&context.open()?)?))
            }
            Self::Show => say!("{}", shown(&context.open()?.state().settings).trim_end()),
        }
    }
}

fn shown(text: &str) -> &str {
    if text.trim().is_empty() { Agreed::DEFAULT_TEXT } else { text }
}

fn apply(context: &Context, file: &Path, dry_run: bool, rehome: bool) -> Result<()> {
    let (text, name) = (read_text(file)?, || file.display().to_string());
    ensure!(!text.trim().is_empty(), "{} is empty; start from `tender settings show`", name());
    let (settings, pool) = (Agreed::parse(&text).with_context(name)?, context.open()?);
    let terms = Terms::new(&pool, settings).with_context(name)?;
    let agreement = terms.agreement(&pool, rehome);
    agreement.check(&pool.state())?;
    let plan = tender_lifecycle::preview(&pool, terms, Timestamp::now())?;
    if !dry_run {
        pool.apply_settings(&agreement)?;
    }
    warn_of_budgets(&pool, &overruns(&pool, &plan.terms.settings, None)?);
    if context.json {
        let mut result = to_json(&plan.terms);
        result["applied"] = (!dry_run).into();
        result["actions"] = plan.actions.iter().map(tidy::json::action).collect();
        result["kept_whole"] = tidy::json::kept_whole(&plan).into();
        return terminal::json(&result);
    }
    terminal::print(&consequences(&plan))?;
    match (dry_run, plan.actions.is_empty()) {
        (true, _) => say!("the settings are valid, and are not applied"),
        (false, true) => say!("applied the settings"),
        (false, false) => say!(
            "applied the settings; `tender tidy` prices these actions, and `tender tidy --apply` does them"
        ),
    }
}

fn consequences(plan: &TidyPlan) -> String {
    let mut table = TextTable::new(["THE RULES WOULD", "VERSIONS", "BY"]);
    for action in &plan.actions {
        let Heading { verb, to, rule, .. } = &action.heading;
        // Some versions may be there already, or share their chunks with a warmer version.
        let verb = to.as_ref().map_or(verb.as_str().into(), |tier| format!("assign to {tier}"));
        table.row([verb, action.refs(), rule.to_string()]);
    }
    let table = if !plan.actions.is_empty() {
        table.to_string()
    } else if plan.terms.settings.rules.is_empty() {
        String::new()
    } else {
        "the rules would prune nothing now\n".into()
    };
    table
        + &String::from_iter(
            tidy::text::remarks(plan).iter().map(|remark| show_path(remark.as_bytes()) + "\n"),
        )
}

fn to_json(Terms { settings, tariff, .. }: &Terms) -> Value {
    let Agreed { deltas, trash, tidy, budgets, .. } = settings;
    json!({
        "text": shown(&settings.text),
        "deltas": deltas,
        "trash": {"keep_seconds": trash.keep.as_secs(), "keep_pruned_seconds": trash.for_pruned().as_secs()},
        "tidy": {
            "abandoned_after_seconds": tidy.abandoned_after.as_secs(),
            "compact_above": tidy.compact_above,
            "pay_back_within_seconds": tidy.pay_back_within.as_secs(),
        },
        "tiers": Vec::from_iter(tariff.tiers().iter().map(tier_json)),
        "budget_bytes": budgets,
    })
}

#[derive(Clone, Copy, Default, clap::Args)]
pub(super) struct DeltasFlag {
    /// When to store differences from earlier data: where a cold read fetches no more than the files' size, wherever they are smaller, or never [default: the pool's setting, else auto]
    #[arg(long, value_name = "auto|max|off")]
    pub(super) deltas: Option<Choice>,
}

impl DeltasFlag {
    pub(super) fn in_force(self, pool: &Pool) -> Deltas {
        tender_client::deltas_in_force(pool, self.deltas)
    }
}
