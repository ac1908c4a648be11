//! Reading a model's own files. No weights are read.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tender_client::read_text;
use tender_plan::{InputOrigin, Inputs, ModelSize};
use tender_pool::PathContext;

/// The safetensors format's own limit on a header's size.
const HEADER_MAX: u64 = 100_000_000;
const INDEX: &str = "model.safetensors.index.json";

/// Reads the models that are given as files. A path in a plan file starts from that file's folder.
pub(super) fn learn_models(inputs: &mut Inputs) -> Result<()> {
    for (name, typed, source) in inputs.model_files() {
        let base =
            if let InputOrigin::File(plan) = &source { Path::new(plan).parent() } else { None };
        let path = base.unwrap_or(Path::new("")).join(tender_storage::from_home(typed.as_ref()));
        if !path.exists() {
            bail!(
                "{}: there is no such file; a model is a count such as 70B, a config.json, or safetensors files",
                path.display()
            );
        }
        inputs.learn(&name, &shape_of(&path)?, &InputOrigin::File(path.display().to_string()));
    }
    Ok(())
}

fn shape_of(path: &Path) -> Result<ModelSize> {
    let config = |path: &Path| {
        ModelSize::of_config(&read_text(path)?).with_context(|| path.display().to_string())
    };
    let described =
        if path.is_dir() { path.join("config.json") } else { path.with_file_name("config.json") };
    let headers = |files: &[PathBuf]| {
        let headers = files.iter().map(|file| header_of(file)).collect::<Result<Vec<_>>>()?;
        let text = if described.is_file() { read_text(&described).ok() } else { None };
        ModelSize::of_headers(&headers, text.as_deref()).with_context(|| path.display().to_string())
    };
    if !path.is_dir() {
        return match path.to_string_lossy().to_lowercase() {
            name if name.ends_with(".safetensors") => headers(&[path.into()]),
            name if name.ends_with(".index.json") => headers(&shards_in(path)?),
            _ => config(path),
        };
    }
    let files = if path.join(INDEX).exists() {
        shards_in(&path.join(INDEX))?
    } else if path.join("model.safetensors").exists() {
        vec![path.join("model.safetensors")]
    } else {
        let names = std::fs::read_dir(path).at(path)?.flatten().map(|entry| entry.path());
        let is_hidden = |file: &PathBuf| {
            file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        names
            .filter(|file| {
                file.extension().is_some_and(|end| end == "safetensors") && !is_hidden(file)
            })
            .collect()
    };
    match (described.exists().then(|| config(&described)), files.is_empty()) {
        (None, true) => bail!("{} has no config.json and no safetensors file", path.display()),
        (Some(shape), true) => shape,
        (Some(Ok(shape)), false) => {
            let stored = headers(&files).unwrap_or_default();
            Ok(ModelSize {
                bytes: stored.bytes,
                precision: stored.precision.or(shape.precision),
                ..shape
            })
        }
        (_, false) => headers(&files),
    }
}

fn shards_in(index: &Path) -> Result<Vec<PathBuf>> {
    let mut bytes = Vec::new();
    File::open(index).and_then(|file| file.take(HEADER_MAX).read_to_end(&mut bytes)).at(index)?;
    let value: Value = serde_json::from_slice(&bytes)
        .with_context(|| format!("{} is not JSON", index.display()))?;
    let names =
        value["weight_map"].as_object().into_iter().flatten().filter_map(|(_, name)| name.as_str());
    Ok(std::collections::BTreeSet::from_iter(names)
        .into_iter()
        .map(|name| index.with_file_name(name))
        .collect())
}

fn header_of(path: &Path) -> Result<Vec<u8>> {
    let (mut file, mut length, mut header) = (File::open(path).at(path)?, [0; 8], Vec::new());
    let length = file.read_exact(&mut length).map_or(u64::MAX, |()| u64::from_le_bytes(length));
    if length > HEADER_MAX || file.take(length).read_to_end(&mut header).at(path)? as u64 != length
    {
        bail!(
            "{} is not a safetensors file; it may be cut short, or a Git LFS pointer",
            path.display()
        );
    }
    Ok(header)
}
