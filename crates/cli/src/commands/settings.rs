use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use tender_policy::{Deltas as Choice, Settings as Agreed};
use tender_pool::{Deltas, Pool};

use crate::context::{Context, read_text};
use crate::terminal::{self, say};

#[derive(clap::Subcommand)]
pub(crate) enum Settings {
    /// Print the pool's settings, as TOML
    Show,
    /// Check a TOML file and make it the pool's settings
    Apply {
        /// A file, or - for stdin
        file: PathBuf,
    },
}

impl Settings {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = match &self {
            Self::Show => context.open()?,
            Self::Apply { file } => {
                let text = read_text(file)?;
                ensure!(
                    !text.trim().is_empty(),
                    "{} is empty; start from `tender settings show`",
                    file.display()
                );
                Agreed::parse(&text).with_context(|| file.display().to_string())?;
                let pool = context.open()?;
                pool.apply_settings(&text)?;
                pool
            }
        };
        let state = pool.state();
        let text =
            if state.settings.trim().is_empty() { Agreed::DEFAULT_TEXT } else { &state.settings };
        if context.json {
            let Agreed { deltas, trash, tidy } = in_force(&pool)?;
            return terminal::json(&json!({
                "text": text,
            "deltas": deltas,
                "trash": {"keep_seconds": trash.keep.as_secs()},
                "tidy": {"abandoned_after_seconds": tidy.abandoned_after.as_secs(), "compact_above": tidy.compact_above},
            }));
        }
        match self {
            Self::Show => say!("{}", text.trim_end()),
            Self::Apply { .. } => say!("applied the settings"),
        }
    }
}

pub(super) fn in_force(pool: &Pool) -> Result<Agreed> {
    Agreed::parse(&pool.state().settings).context("the pool's settings may be from a newer Tender")
}

#[derive(Clone, Copy, Default, clap::Args)]
pub(super) struct DeltasFlag {
    /// When to store differences from earlier data: where a cold read fetches no more than the files' size, wherever they are smaller, or never [default: the pool's setting, else auto]
    #[arg(long, value_name = "auto|max|off")]
    deltas: Option<Choice>,
}

impl DeltasFlag {
    /// Settings that cannot be read are no reason to leave data unstored.
    pub(super) fn in_force(self, pool: &Pool) -> Deltas {
        let agreed = || {
            let agreed = in_force(pool).inspect_err(|error| terminal::warn(&format!("{error:#}")));
            agreed.unwrap_or_default().deltas
        };
        match self.deltas.unwrap_or_else(agreed) {
            Choice::Auto => Deltas::Auto,
            Choice::Max => Deltas::Max,
            Choice::Off => Deltas::Off,
        }
    }
}
