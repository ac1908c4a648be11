//! `tender thaw`: make an archived version readable.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;
use tender_client::thaw::{describe, quote_json};
use tender_storage::{Speed, Warmth};

use crate::context::Context;
use crate::terminal::{self, say, units};

#[derive(clap::Args)]
pub(crate) struct Thaw {
    /// A version; or with --all a name, or the start of some names, ending in '/'
    #[arg(value_name = "REF")]
    reference: String,
    /// Every version of a name and of the names below it, such as a whole run
    #[arg(long)]
    all: bool,
    /// A quicker thaw costs more
    #[arg(long, value_parser = speeds(), default_value = "standard")]
    speed: Speed,
    /// Return only when it can be read
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Only say what each speed would cost and take
    #[arg(long)]
    dry_run: bool,
}

fn speeds() -> impl TypedValueParser<Value = Speed> {
    PossibleValuesParser::new(Speed::ALL.map(Speed::as_str)).try_map(|name| {
        Speed::ALL.into_iter().find(|speed| speed.as_str() == name).ok_or("not a speed")
    })
}

impl Thaw {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let typed = self.reference.trim();
        let mut thaw = tender_client::thaw::Thaw::find(context, typed, self.all)?;
        let (what, again) = match &thaw.versions[..] {
            [version] if !self.all => (version.to_string(), version.to_string()),
            _ => (typed.to_string(), format!("{typed} --all")),
        };
        let quotes = thaw.quotes(Some(self.speed).filter(|_| !self.dry_run))?;
        let asked = thaw.frozen.bytes(Warmth::Frozen);
        if !context.json && asked > 0 {
            let doing = if self.dry_run { "is archived" } else { "is to be thawed" };
            say!("{} of {what} {doing}. {}", units::bytes(asked), describe(&quotes))?;
        }
        let quotes = Vec::from_iter(quotes.iter().map(quote_json));
        if !self.dry_run {
            thaw.start(context, self.speed, self.wait)?;
        }
        let [frozen_bytes, thawing_bytes] =
            [Warmth::Frozen, Warmth::Thawing].map(|warmth| thaw.frozen.bytes(warmth));
        if context.json {
            terminal::json(&json!({
                "refs": Vec::from_iter(thaw.versions.iter().map(ToString::to_string)),
                "readable": thaw.frozen.is_empty(),
                "frozen_bytes": frozen_bytes,
                "thawing_bytes": thawing_bytes,
                "quotes": quotes,
            }))
        } else if thaw.frozen.is_empty() {
            say!("{what} can be read")
        } else if thawing_bytes > 0 {
            say!(
                "{} is thawing; `tender thaw {again} --wait` returns when it is done",
                units::bytes(thawing_bytes)
            )
        } else {
            Ok(())
        }
    }
}
