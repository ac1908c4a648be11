//! What is kept besides checkpoints: models, adapters, datasets, artifacts and indexes.

use serde::Serialize;
use tender_cost::Stuff;
use tender_policy::{Invalid, did_you_mean};

use super::PlannedTier;
use crate::input::{InputReader, PRECISIONS};
use crate::{UNNAMED, whole};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Model {
    pub name: String,
    pub parameters: u64,
    /// `None` for a mixture of experts whose files do not give the count.
    pub active_parameters: Option<u64>,
    pub kv_bytes_per_token: Option<u64>,
    pub precision: String,
    /// The size of the model's weights.
    pub bytes: u64,
    #[serde(skip)]
    pub(crate) vocabulary: Option<f64>,
}

#[derive(Debug, Clone)]
pub(crate) struct StockItem {
    pub(crate) table: &'static str,
    pub(crate) name: String,
    pub(crate) stuff: Stuff,
    pub(crate) tier: usize,
    /// The size of all the item's copies and versions as plain files. `pooled` is their size in a
    /// pool.
    pub(crate) plain: f64,
    pub(crate) pooled: f64,
    pub(crate) is_growing: bool,
    /// The bytes that come over the internet.
    pub(crate) pull: f64,
    pub(crate) read: Option<Epoch>,
}

/// One pass over a dataset.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Epoch {
    pub(crate) bytes: f64,
    pub(crate) files: f64,
    pub(crate) stored_as: f64,
}

pub(crate) fn bytes_per_value(precision: &str) -> f64 {
    PRECISIONS.iter().find(|(name, _)| *name == precision).map_or(2.0, |(_, bytes)| *bytes)
}

/// What the codec leaves of trained weights with no base, as the benchmark measures it.
pub(super) fn stored_as(precision: &str) -> f64 {
    match precision {
        "bf16" => 0.67,
        "fp16" => 0.84,
        "int8" | "int4" => 0.9,
        _ => 0.83,
    }
}

impl Model {
    fn read(reader: &InputReader<'_>, name: &str) -> Result<Self, Invalid> {
        let key = |field: &str| format!("model.{name}.{field}");
        let parameters = reader.needed(&key("parameters"))?;
        let precision = reader.text(&key("precision")).unwrap_or_default();
        let active = if reader.text(&key("active_parameters")).is_some() {
            None
        } else {
            Some(reader.number_or(&key("active_parameters"), || parameters))
        };
        if active.is_some_and(|active| active > parameters) {
            return Err(Invalid(format!(
                "{} is more than its parameters",
                key("active_parameters")
            )));
        }
        Ok(Self {
            name: name.into(),
            parameters: whole(parameters),
            active_parameters: active.map(whole),
            kv_bytes_per_token: reader.maybe(&key("kv_per_token")).map(whole),
            bytes: whole(
                reader.maybe(&key("size")).unwrap_or(parameters * bytes_per_value(&precision)),
            ),
            vocabulary: reader.maybe(&key("vocabulary")),
            precision,
        })
    }

    /// What to tell the user if the active parameters are unknown.
    pub(crate) fn unknown_active(&self) -> Option<String> {
        if self.active_parameters.is_some() {
            return None;
        }
        let name = if self.name == UNNAMED { String::new() } else { format!("{}.", self.name) };
        Some(format!(
            "the model has experts, and its files do not say how many parameters are active; give the count, as in --set model.{name}active_parameters=3B"
        ))
    }

    /// The model that a key names, or else the only one.
    pub(crate) fn chosen(reader: &InputReader<'_>, key: &str) -> Result<Option<Self>, Invalid> {
        let names = reader.inputs.names("model");
        match (reader.text(key), &names[..]) {
            (Some(name), _) if names.contains(&name.as_str()) => {
                Self::read(reader, &name).map(Some)
            }
            (Some(name), _) => {
                let hint = did_you_mean(&name, names);
                Err(Invalid(format!("{key}: there is no [model.{name}]{hint}")))
            }
            (None, [only]) => Self::read(reader, only).map(Some),
            (None, _) if names.contains(&UNNAMED) => Self::read(reader, UNNAMED).map(Some),
            (None, _) => Ok(None),
        }
    }
}

pub(super) fn read(
    reader: &InputReader<'_>,
    trained: Option<&Model>,
    tiers: &[PlannedTier],
) -> Result<Vec<StockItem>, Invalid> {
    let mut items = Vec::<StockItem>::new();
    for (table, stuff) in [
        ("model", Stuff::Model),
        ("adapter", Stuff::Artifact),
        ("dataset", Stuff::Dataset),
        ("index", Stuff::Derived),
        ("artifact", Stuff::Artifact),
    ] {
        let mut names = reader.inputs.names(table);
        if table == "dataset" && names.is_empty() && reader.inputs.has("run.tokens") {
            names.push(UNNAMED);
        }
        for name in names {
            let key = |field: &str| format!("{table}.{name}.{field}");
            let tier = PlannedTier::named(reader, &key("tier"), tiers)?.unwrap_or(0);
            let item = |plain: f64, stored_as: f64| StockItem {
                table,
                name: name.into(),
                stuff,
                tier,
                plain,
                pooled: plain * stored_as,
                is_growing: false,
                pull: 0.0,
                read: None,
            };
            match table {
                "model" => {
                    let (model, copies) =
                        (Model::read(reader, name)?, reader.number(&key("copies")));
                    let bytes = model.bytes as f64 * copies;
                    items.push(StockItem {
                        pull: bytes,
                        ..item(bytes, stored_as(&model.precision))
                    });
                    for precision in
                        reader.text(&key("quantised")).iter().flat_map(|list| list.split(','))
                    {
                        let bytes = model.parameters as f64 * bytes_per_value(precision);
                        items.push(StockItem {
                            name: format!("{name} {precision}"),
                            ..item(bytes, stored_as(precision))
                        });
                    }
                }
                "adapter" => items
                    .push(item(reader.needed(&key("size"))? * reader.number(&key("count")), 1.0)),
                "dataset" => items.push(dataset(reader, item(0.0, 0.0), trained)?),
                "index" => {
                    let values =
                        reader.needed(&key("vectors"))? * reader.needed(&key("dimensions"))?;
                    let each = bytes_per_value(&reader.text(&key("precision")).unwrap_or_default());
                    items.push(item(values * each * (1.0 + reader.number(&key("overhead"))), 1.0));
                }
                _ => {
                    let data: f64 = items
                        .iter()
                        .filter(|item| item.table == "dataset")
                        .map(|item| item.plain)
                        .sum();
                    let [size, times, per_run] =
                        ["size", "times_data", "per_run"].map(|field| reader.maybe(&key(field)));
                    if size.or(times).or(per_run).is_none() {
                        return Err(Invalid(format!(
                            "artifact.{name} needs size, times_data or per_run"
                        )));
                    }
                    items.extend(
                        size.or(times)
                            .map(|_| item(size.unwrap_or(0.0) + times.unwrap_or(0.0) * data, 1.0)),
                    );
                    items.extend(per_run.map(|bytes| StockItem {
                        is_growing: true,
                        ..item(bytes * reader.number("run.sweep"), 1.0)
                    }));
                }
            }
        }
    }
    Ok(items)
}

fn dataset(
    reader: &InputReader<'_>,
    blank: StockItem,
    trained: Option<&Model>,
) -> Result<StockItem, Invalid> {
    let key = |field: &str| format!("dataset.{}.{field}", blank.name);
    let (size, usual) = match reader.maybe(&key("size")) {
        Some(size) => (size, 1.0),
        None => {
            let of_run = || {
                Some(reader.assume_number(
                    &key("tokens"),
                    reader.maybe("run.tokens")? / reader.number("run.epochs"),
                ))
            };
            let tokens = reader.maybe(&key("tokens")).or_else(of_run);
            let tokens = tokens
                .ok_or_else(|| Invalid(format!("dataset.{} needs size or tokens", blank.name)))?;
            let is_wide =
                trained.and_then(|model| model.vocabulary).is_some_and(|words| words > 65_536.0);
            let each =
                reader.number_or(&key("bytes_per_token"), || if is_wide { 4.0 } else { 2.0 });
            // The benchmark's tokens are of source code. Prose shrinks less, so this assumes 13 bits a token.
            (tokens * each, (13.0 / 8.0 / each).min(1.0))
        }
    };
    let stored_as = reader.number_or(&key("stored_as"), || usual);
    let (copies, versions) = (reader.number(&key("copies")), reader.number(&key("versions")));
    let later =
        if versions > 1.0 { (versions - 1.0) * reader.number(&key("changed")) } else { 0.0 };
    Ok(StockItem {
        plain: size * copies * versions,
        pooled: size * copies * (1.0 + later) * stored_as,
        pull: size,
        read: reader.is(&key("read")).then(|| Epoch {
            bytes: size,
            files: reader.number(&key("files")),
            stored_as,
        }),
        ..blank.clone()
    })
}
