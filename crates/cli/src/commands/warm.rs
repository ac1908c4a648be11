//! `tender warm`: fill this machine's cache with a version.

use anyhow::Result;
use serde_json::json;
use tender_pool::Ref;

use crate::context::Context;
use crate::terminal::{self, Bar, say, units};

#[derive(clap::Args)]
pub(crate) struct Warm {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
}

impl Warm {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open_to_read()?;
        let version = pool.state().resolve(&self.reference)?;
        let bar = Bar::new(&format!("warming {version}"));
        let warm = || Ok(pool.feed(version.clone())?.warm(&bar.progress)?);
        let warmed = tender_client::reading(&pool, &version, true, warm)?;
        drop(bar);
        let fetched = pool.traffic().zone_bytes() + pool.traffic().pool_bytes();
        let (cached, all) = (warmed.cached_bytes, warmed.cached_bytes + warmed.uncached_bytes);
        if cached < all {
            let cache = pool.options().cache.clone().unwrap_or("the cache".into());
            let message = format!(
                "{} has no room for the other {}, or cannot be written; TENDER_CACHE and TENDER_CACHE_SIZE set its place and size",
                cache.display(),
                units::bytes(warmed.uncached_bytes)
            );
            anyhow::ensure!(cached > 0, message);
            terminal::warn(&message);
        }
        if context.json {
            return terminal::json(&json!({
                "ref": version.to_string(),
                "cached_bytes": cached,
                "uncached_bytes": warmed.uncached_bytes,
                "fetched_bytes": fetched,
            }));
        }
        let part = if cached < all { format!(" of {}", units::bytes(all)) } else { String::new() };
        say!("cached {version}: {}{part}, fetching {}", units::bytes(cached), units::bytes(fetched))
    }
}
