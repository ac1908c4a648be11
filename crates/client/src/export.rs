//! Writing a checkpoint as a model: its weights as safetensors, with a config and a tokenizer.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::{Map, Value};
use tender_codec::Dtype;
use tender_layouts::ADAPTER_CONFIG;
use tender_pool::{OUTPUT, PathContext, Pool, Progress, Ref, Version};
use tender_weights::Shards;

use crate::{Shown, Tensors};

const CONFIG: &str = "config.json";
/// The size limit for a companion file. A tokenizer has up to about 40 MB.
const COMPANION_BYTES_MAX: u64 = 200_000_000;

/// The files that go with a model's weights, by name.
type Companions = BTreeMap<String, Vec<u8>>;

pub struct Export {
    pub destination: PathBuf,
    pub tensors: Tensors,
    pub shards: Shards,
    /// A `config.json`, a folder that has one, or a ref.
    pub config: Option<String>,
}

pub struct Exported {
    pub tensors: usize,
    pub bytes: u64,
    pub files: Vec<String>,
    /// The bytes fetched, counted after decoding.
    pub fetched_bytes: u64,
    /// Where the config came from.
    pub config: Option<String>,
}

fn is_companion(name: &str) -> bool {
    const STARTS: [&str; 14] = [
        CONFIG,
        ADAPTER_CONFIG,
        "generation_config.",
        "tokenizer",
        "vocab.",
        "merges.",
        "special_tokens_map.",
        "added_tokens.",
        "chat_template.",
        "preprocessor_config.",
        "processor_config.",
        "video_preprocessor_config.",
        "spiece.",
        "sentencepiece.",
    ];
    // A model with code of its own names these files in its config.
    let is_code = name.ends_with(".py")
        && ["modeling_", "configuration_", "tokenization_"]
            .iter()
            .any(|start| name.starts_with(start));
    !name.contains('/') && (is_code || STARTS.iter().any(|start| name.starts_with(start)))
}

fn has_config(found: &Companions) -> bool {
    found.contains_key(CONFIG) || found.contains_key(ADAPTER_CONFIG)
}

impl Export {
    /// Writes the model. The destination appears only once it is whole.
    pub fn execute(&self, pool: &Pool, version: &Version, progress: &Progress) -> Result<Exported> {
        let destination = &std::path::absolute(&self.destination).at(&self.destination)?;
        let is_free = fs::read_dir(destination)
            .map_or(!destination.exists(), |mut inside| inside.next().is_none());
        ensure!(
            is_free,
            "{} is there already; name a new or empty folder",
            self.destination.display()
        );
        let given = self.config.as_deref().map(|text| given(pool, text)).transpose()?;
        let fetched = || {
            [pool.traffic().pool_bytes(), pool.traffic().zone_bytes(), pool.traffic().cache_bytes()]
                .iter()
                .sum::<u64>()
        };
        let before = fetched();
        self.tensors.with(pool, version, |weights| {
            let (config, mut companions) = match given {
                Some(given) => (self.config.clone(), stored_in(pool, version, &weights.folder)?.into_iter().chain(given).collect()),
                None => nearest(pool, version, &weights.folder)?,
            };
            if let Some((config, dtype)) = companions.get_mut(CONFIG).zip(self.shards.dtype) {
                *config = with_dtype(config, dtype)?;
            }
            // An empty folder may be a mount point, so it is filled from inside.
            let existed = destination.exists();
            let above = if existed { destination } else { destination.parent().unwrap_or(destination) };
            fs::create_dir_all(above).at(above)?;
            let mut partial = tempfile::Builder::new();
            let partial = partial.prefix(".tender-export-").permissions(PermissionsExt::from_mode(0o777)).tempdir_in(above).at(above)?;
            let mut written = weights.export(partial.path(), self.shards, progress)?;
            for (name, bytes) in companions {
                fs::write(partial.path().join(&name), bytes).at(destination.join(&name))?;
                written.files.push(name);
            }
            if existed {
                written.files.iter().try_for_each(|name| fs::rename(partial.path().join(name), destination.join(name)))
            } else {
                fs::rename(partial.path(), destination)
            }
            .at(destination)?;
            pool.record_use(version);
            if config.is_none() {
                pool.warn(&format!("no config.json was found for {version}, and from_pretrained needs one; name it with --config"));
            }
            let (tensors, fetched_bytes) = (weights.tensors.len(), fetched() - before);
            Ok(Exported { tensors, bytes: written.bytes, files: written.files, fetched_bytes, config })
        })
    }
}

fn given(pool: &Pool, text: &str) -> Result<Companions> {
    let (path, mut found) = (Path::new(text), Companions::new());
    if path.is_file() {
        found.insert(CONFIG.into(), crate::read_text(path)?.into_bytes());
    } else if path.is_dir() {
        for entry in fs::read_dir(path).at(path)?.flatten().filter(|entry| entry.path().is_file()) {
            if let Some(name) = entry.file_name().to_str().filter(|name| is_companion(name)) {
                found.insert(name.into(), fs::read(entry.path()).at(entry.path())?);
            }
        }
    } else {
        let version = text.parse::<Ref>().and_then(|reference| pool.state().resolve(&reference));
        found = stored_in(
            pool,
            &*version.with_context(|| format!("--config {text} is no file or folder"))?,
            "",
        )?;
    }
    ensure!(has_config(&found), "{text} has no {CONFIG}");
    Ok(found)
}

/// Finds the config and tokenizer beside the weights, or else at the checkpoint's top, in its run's
/// output or in its base model.
fn nearest(pool: &Pool, version: &Version, folder: &str) -> Result<(Option<String>, Companions)> {
    // verl keeps the config and tokenizer in a folder of their own.
    let within = format!("{folder}/huggingface");
    for folder in [folder, within.trim_start_matches('/'), ""] {
        let found = stored_in(pool, version, folder)?;
        if has_config(&found) {
            return Ok((Some(version.to_string()), found));
        }
    }
    let state = pool.state();
    let output = version
        .capture
        .as_ref()
        .and_then(|capture| state.names.get(&capture.run.join(OUTPUT).ok()?));
    // A later attempt may have trained another model.
    let is_of_its_attempt = |own: &&Arc<Version>| {
        own.capture.as_ref().map(|own| own.attempt)
            == version.capture.as_ref().map(|own| own.attempt)
    };
    let output = output
        .and_then(|history| history.live().rfind(is_of_its_attempt).or(history.live().next_back()));
    let base = Shown::of(pool, &state, &Ref::from(&version.id()))?
        .base_model
        .and_then(|base| state.find(&base.name, base.number));
    for other in output.into_iter().chain(base.map(|held| &held.version)) {
        let found = stored_in(pool, other, "")?;
        // A script's own settings are often called config.json too.
        let is_models = |config: &Vec<u8>| {
            serde_json::from_slice::<Value>(config)
                .is_ok_and(|config| config.get("model_type").is_some())
        };
        if found.get(CONFIG).is_some_and(is_models) {
            return Ok((Some(other.to_string()), found));
        }
    }
    Ok((None, stored_in(pool, version, folder)?))
}

fn stored_in(pool: &Pool, version: &Version, folder: &str) -> Result<Companions> {
    let (reader, mut found) = (pool.reading(version), Companions::new());
    let start = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    for entry in reader.entries(version) {
        let entry = reader.naming(version, b"", entry)?;
        let name = str::from_utf8(&entry.path).ok().and_then(|path| path.strip_prefix(&start));
        let Some((name, file)) = name.filter(|name| is_companion(name)).zip(entry.file()) else {
            continue;
        };
        if file.size > COMPANION_BYTES_MAX {
            bail!(
                "{name} in {version} has {} bytes, and the limit is {COMPANION_BYTES_MAX}",
                file.size
            );
        }
        found.insert(name.into(), reader.read_to_vec(version, &entry)?);
    }
    Ok(found)
}

/// Sets a config's dtype, since `from_pretrained` loads weights as the type that the config names.
fn with_dtype(config: &[u8], dtype: Dtype) -> Result<Vec<u8>> {
    fn set(config: &mut Map<String, Value>, dtype: Dtype) {
        for (key, value) in config {
            match value {
                Value::String(name) if key == "dtype" || key == "torch_dtype" => {
                    *name = dtype.torch.into()
                }
                Value::Object(inner) if key.ends_with("_config") => set(inner, dtype),
                _ => {}
            }
        }
    }
    let mut config = serde_json::from_slice(config).context("config.json is not a JSON object")?;
    set(&mut config, dtype);
    Ok(format!("{:#}\n", Value::from(config)).into_bytes())
}
