//! `tender export`: write a checkpoint's weights as safetensors.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use tender_client::{Exported, Tensors};
use tender_codec::Dtype;
use tender_policy::{Pattern, parse_bytes};
use tender_pool::Ref;
use tender_weights::Shards;

use crate::context::Context;
use crate::terminal::{self, Bar, say, units};

#[derive(clap::Args)]
pub(crate) struct Export {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
    /// A new or empty folder
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// Cast the floats to this type
    #[arg(long, value_enum, ignore_case = true)]
    dtype: Option<Cast>,
    /// A config.json, or a folder or a version that has one [default: from the checkpoint, its run's output or its base model]
    #[arg(long, value_name = "PATH|REF")]
    config: Option<String>,
    /// The most in one file
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, default_value = "5GB")]
    shard_size: u64,
    /// Only the tensors whose names match, such as 'model.layers.0.*'; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// The file or folder with the weights, if the version has several
    #[arg(long, value_name = "PATH")]
    from: Option<String>,
    /// The key that the weights were saved under, such as ema or app.model
    #[arg(long)]
    key: Option<String>,
    /// Take this off the start of the tensors' names
    #[arg(long, value_name = "TEXT")]
    strip_prefix: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Cast {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    Fp16,
    #[value(alias = "float32")]
    Fp32,
}

impl Export {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let Self {
            reference,
            destination,
            dtype,
            config,
            shard_size,
            only,
            from,
            key,
            strip_prefix,
        } = self;
        let pool = context.open_to_read()?;
        let version = pool.state().resolve(&reference)?;
        let dtype = dtype.map(|cast| [Dtype::BF16, Dtype::F16, Dtype::F32][cast as usize]);
        let (tensors, shards) =
            (Tensors { from, key, strip_prefix, only }, Shards { bytes: shard_size, dtype });
        let bar = Bar::new(&format!("exporting {version}"));
        let export = tender_client::Export { destination, tensors, shards, config };
        let Exported { tensors, bytes, files, fetched_bytes, config } =
            export.execute(&pool, &version, &bar.progress)?;
        drop(bar);
        if context.json {
            return terminal::json(&json!({
                "ref": version.to_string(),
                "tensors": tensors,
                "bytes": bytes,
                "files": files,
                "fetched_bytes": fetched_bytes,
                "config_from": config,
            }));
        }
        let other = config.filter(|config| *config != version.to_string());
        let other =
            other.map(|config| format!(", with the config of {config}")).unwrap_or_default();
        say!(
            "exported {version}: {}, {}{other}",
            units::count(tensors, "tensor"),
            units::bytes(bytes)
        )
    }
}
