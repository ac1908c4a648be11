//! `tender diff`: list what differs between two versions.

use anyhow::Result;
use serde_json::{Value, json};
use tender_client::{Details, ValueChange};
use tender_pool::{Change, Difference, Error, Ref, show_path};

use crate::context::Context;
use crate::terminal::{self, Bar, StreamPrinter, say, units, with_path};

/// The most changed tensors listed by default. After a step of training, every tensor has changed.
const TENSORS_SHOWN: usize = 12;

#[derive(clap::Args)]
pub(crate) struct Diff {
    #[arg(help = super::REF_HELP)]
    old: Ref,
    /// Another, of any name
    new: Ref,
    /// Only the files
    #[arg(long)]
    files: bool,
    /// Name every tensor that differs. JSON is then an object with files, metrics, config and tensors, and not a list of files
    #[arg(long, conflicts_with = "files")]
    details: bool,
}

impl Diff {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let (old, new) = (pool.state().resolve(&self.old)?, pool.state().resolve(&self.new)?);
        let (mut stream, mut written) = (StreamPrinter::new(context.json), Ok(()));
        let (is_one_object, mut files, mut configs) =
            (context.json && self.details, Vec::new(), Vec::new());
        let compared = pool.diff(&old, &new, |difference| {
            let path = str::from_utf8(&difference.path)
                .ok()
                .filter(|_| difference.change == Change::Modified);
            configs.extend(path.filter(|path| Details::is_config(path)).map(String::from));
            if is_one_object {
                files.push(to_json(&difference));
            } else {
                written = stream.row(|| line(&difference), || to_json(&difference));
            }
            written.as_ref().copied().map_err(|_| Error::Cancelled)
        });
        written?;
        compared?;
        if !is_one_object {
            stream.finish()?;
        }
        if self.files || context.json && !self.details {
            return Ok(());
        }
        let details =
            Details::of(&pool, [&old, &new], &configs, &Bar::new("comparing tensors").progress)?;
        if !is_one_object {
            return print(&details, if self.details { usize::MAX } else { TENSORS_SHOWN });
        }
        let mut all = json!(details);
        all["files"] = files.into();
        terminal::json(&all)
    }
}

fn print(details: &Details, tensors_max: usize) -> Result<()> {
    let row = |word: &str,
               ValueChange { path, name, old, new }: &ValueChange,
               show: fn(&Value) -> String| {
        let [before, after] =
            [old, new].map(|value| if value.is_null() { "none".into() } else { show(value) });
        let path = path.as_ref().map(|path| format!("{path}: ")).unwrap_or_default();
        let change =
            if old == new { "other values".into() } else { format!("{before} -> {after}") };
        say!("{}", show_path(format!("{word:8}  {path}{name} ({change})").as_bytes()))
    };
    let is_timing = |name: &str| name.ends_with("_runtime") || name.ends_with("_per_second");
    details.metrics.iter().filter(|own| !is_timing(&own.name)).try_for_each(|own| {
        row("metric", own, |value| units::metric(value.as_f64().unwrap_or(f64::NAN)))
    })?;
    details.config.iter().try_for_each(|own| row("config", own, Value::to_string))?;
    let tensor = |value: &Value| {
        format!("{} {}", value["dtype"].as_str().unwrap_or_default(), value["shape"])
    };
    let (same_shape, others): (Vec<_>, Vec<_>) =
        details.tensors.iter().partition(|own| own.old == own.new);
    others
        .into_iter()
        .chain(same_shape)
        .take(tensors_max)
        .try_for_each(|own| row("tensor", own, tensor))?;
    match (details.tensors.len(), details.same_tensors) {
        (changed @ 1.., Some(same)) => {
            let more = if changed > tensors_max { "; --details names them all" } else { "" };
            say!("{:8}  {changed} differ, and {same} are the same{more}", "tensors")
        }
        _ => Ok(()),
    }
}

fn to_json(Difference { change, path, sizes: [before, after] }: &Difference) -> Value {
    with_path(json!({"change": change, "old_bytes": before, "new_bytes": after}), "path", path)
}

fn line(Difference { change, path, sizes }: &Difference) -> String {
    let word = match change {
        Change::Added => "added",
        Change::Removed => "removed",
        Change::Modified => "modified",
        Change::Mode => "mode",
    };
    let mut sizes: Vec<_> = sizes.iter().flatten().copied().map(units::bytes).collect();
    sizes.dedup();
    let sizes = if sizes.is_empty() { String::new() } else { format!(" ({})", sizes.join(" -> ")) };
    format!("{word:8}  {}{sizes}", show_path(path))
}
