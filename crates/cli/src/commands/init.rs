//! `tender init`: make a pool.

use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Write};

use anyhow::{Result, ensure};
use serde_json::json;
use tender_client::{PROJECT_FILE, locate};
use tender_pool::{PathContext, Pool};

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Init {
    /// A folder, or s3://, gs://, az:// or cos://BUCKET/PREFIX [default: the pool in use]
    url: Option<OsString>,
    /// Also name the pool in a new tender.toml here
    #[arg(long)]
    save: bool,
}

impl Init {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let location = self.url.map_or_else(|| context.location(), |url| locate(&url))?;
        context.make_private_if_default(&location)?;
        let (pool, made) = Pool::init(tender_storage::open(&location)?, context.options()?)?;
        let buckets = pool.look_at_buckets();
        buckets.dangers.iter().for_each(|danger| terminal::warn(danger));
        pool.record_buckets(&buckets);
        if self.save {
            let line = format!("pool = {}\n", toml::Value::from(location.to_string()));
            match File::create_new(PROJECT_FILE) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => ensure!(
                    context.saved()? == Some(location.clone()),
                    "the pool is ready, and {PROJECT_FILE} exists already; to use the pool, put this in it: {}",
                    line.trim_end()
                ),
                made => {
                    made.and_then(|mut file| file.write_all(line.as_bytes())).at(PROJECT_FILE)?
                }
            }
        }
        if context.json {
            return terminal::json(
                &json!({"pool": location.to_string(), "id": pool.state().pool, "made": made}),
            );
        }
        say!("{} {location}", if made { "made a pool in" } else { "there is already a pool in" })?;
        if context.location().is_ok_and(|used| used != location) {
            terminal::note(
                "to use it, set TENDER_POOL, pass --pool, or run this again with --save",
            );
        }
        Ok(())
    }
}
