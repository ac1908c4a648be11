//! What the user has said, by key. A later source overrides an earlier one.

mod keys;
mod kind;
mod reader;

use std::collections::BTreeMap;

pub use keys::{InputKey, KEYS};
pub(crate) use kind::{InputKind, PRECISIONS};
pub use reader::Input;
pub(crate) use reader::{InputReader, Picks};
use tender_policy::{Invalid, parse_toml};
use toml::de::{DeTable, DeValue};

use self::keys::{RIVALS, is_named, parts};
use self::kind::Value;
use crate::ModelSize;

/// The name of a model, dataset or the like that was given none.
pub const UNNAMED: &str = "main";
const INPUTS_MAX: usize = 2000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InputOrigin {
    /// Measured in a real run.
    Measured,
    File(String),
    Flag,
}

#[derive(Debug, Clone)]
struct Given {
    typed: String,
    value: Value,
    source: InputOrigin,
}

#[derive(Debug, Clone, Default)]
pub struct Inputs {
    given: BTreeMap<String, Given>,
    /// The pool's settings, for its prices.
    pub settings: tender_policy::Settings,
}

impl Inputs {
    /// Sets an input. An error names the key.
    pub fn set(&mut self, path: &str, typed: &str, source: &InputOrigin) -> Result<(), Invalid> {
        let (path, typed) = (self.in_full(path.trim()), typed.trim());
        let lower = typed.to_lowercase();
        if let Some((count, model)) = count_and_model(typed).filter(|_| path == "run.gpus") {
            self.set("run.gpu", model, source)?;
            return self.set("run.gpus", count, source);
        }
        if let Some(steps) = lower.trim_end_matches('s').strip_suffix("step")
            && path == "checkpoint.every"
        {
            ["checkpoint.every", "checkpoint.count"]
                .iter()
                .for_each(|key| _ = self.given.remove(*key));
            return self.set("checkpoint.steps", steps, source);
        }
        let key = InputKey::find(&path)?;
        let value = key.kind.parse(typed).map_err(|cause| Invalid(format!("{path}: {cause}")))?;
        if self.given.len() >= INPUTS_MAX {
            return Err(Invalid(format!("a plan can have {INPUTS_MAX} inputs")));
        }
        let name = parts(&path).1.unwrap_or_default();
        for (_, rival) in RIVALS.iter().filter(|(own, _)| *own == key.name) {
            let rival = rival.replace('*', name);
            self.given.retain(|path, given| *path != rival || given.source == *source);
        }
        // What a run measured of its own model or length says nothing of another.
        let outdated: &[&str] = match key.name {
            "model.*.parameters" | "model.*.file" => {
                &["checkpoint.size", "checkpoint.stall", "checkpoint.every", "checkpoint.steps"]
            }
            "checkpoint.size" | "run.gpus" => &["checkpoint.stall"],
            "run.tokens" => &["run.duration", "run.reads"],
            "run.duration" | "run.epochs" => &["run.reads"],
            _ => &[],
        };
        self.given.retain(|path, given| {
            given.source != InputOrigin::Measured
                || given.source == *source
                || !outdated.contains(&path.as_str())
        });
        self.given.insert(path, Given { typed: typed.into(), value, source: source.clone() });
        Ok(())
    }

    /// A key in full: `dataset.size` is the size of the only dataset, and `tier.size` that of the
    /// home tier.
    fn in_full(&self, path: &str) -> String {
        match parts(path) {
            ("tier", None, field) if !field.is_empty() => format!("tier.home.{field}"),
            (table, None, field) if is_named(table) && !field.is_empty() => {
                let name = if let [only] = self.names(table)[..] { only } else { UNNAMED };
                format!("{table}.{name}.{field}")
            }
            _ => path.into(),
        }
    }

    /// Takes a plan file's text. An error quotes its line.
    pub fn read(&mut self, text: &str, source: &InputOrigin) -> Result<(), Invalid> {
        parse_toml::<toml::Table>(text)?;
        let table = DeTable::parse(text).map_err(|error| Invalid(error.to_string()))?;
        self.read_table("", table.get_ref(), text, source)
    }

    fn read_table(
        &mut self,
        prefix: &str,
        table: &DeTable<'_>,
        text: &str,
        source: &InputOrigin,
    ) -> Result<(), Invalid> {
        for (name, value) in table {
            let path = format!("{prefix}{}", name.get_ref());
            let typed = |value: &toml::Spanned<DeValue<'_>>| match value.get_ref() {
                DeValue::String(text) => text.to_string(),
                _ => text.get(value.span()).unwrap_or_default().into(),
            };
            let kind = InputKey::find(&self.in_full(&path)).map(|key| key.kind);
            let outcome = match (value.get_ref(), kind) {
                (DeValue::Table(inner), _) => {
                    self.read_table(&format!("{path}."), inner, text, source)?;
                    continue;
                }
                (DeValue::Array(items), _)
                    if items.iter().any(|item| item.get_ref().is_table()) =>
                {
                    Err(Invalid(format!("give each its own table, as in [{path}.NAME]")))
                }
                (DeValue::Array(items), Ok(InputKind::Precisions | InputKind::Rule)) => {
                    self.set(&path, &Vec::from_iter(items.iter().map(typed)).join(","), source)
                }
                (DeValue::Array(items), Ok(_)) => match &items[..] {
                    [low, high] => {
                        self.set(&path, &format!("{} to {}", typed(low), typed(high)), source)
                    }
                    _ => Err(Invalid(format!("{path}: a range is [low, high]"))),
                },
                _ => self.set(&path, &typed(value), source),
            };
            outcome.map_err(|cause| Invalid::at(text, name.span(), cause))?;
        }
        Ok(())
    }

    /// The models that are given by a file: the name, the path as typed, and who gave it.
    pub fn model_files(&self) -> Vec<(String, String, InputOrigin)> {
        let file = |name: &str| {
            let given = self.given.get(&format!("model.{name}.file"))?;
            Some((name.into(), given.typed.clone(), given.source.clone()))
        };
        self.names("model").into_iter().filter_map(file).collect()
    }

    /// Fills in what the user has not said of a model.
    pub fn learn(&mut self, name: &str, shape: &ModelSize, source: &InputOrigin) {
        let is_recast = self.given.contains_key(&format!("model.{name}.precision"));
        let count = |count: u64, unit: &str| {
            (format!("{count}{unit}"), Value::Number(count as f64, count as f64))
        };
        let active = match shape.active_parameters {
            Some(active) if active == shape.parameters => None,
            Some(active) => Some(count(active, "")),
            // No user can type a word here, so the scene takes any word to mean unknown.
            None => Some(("unknown".to_owned(), Value::Text("unknown".into()))),
        };
        let fields = [
            ("parameters", Some(count(shape.parameters, ""))),
            ("active_parameters", active),
            ("kv_per_token", shape.kv_bytes_per_token.map(|bytes| count(bytes, " B"))),
            ("vocabulary", shape.vocabulary.map(|words| count(words, ""))),
            ("size", shape.bytes.filter(|_| !is_recast).map(|bytes| count(bytes, " B"))),
            ("precision", shape.precision.map(|word| (word.into(), Value::Text(word.into())))),
        ];
        for (field, known) in fields {
            if let Some((typed, value)) = known {
                let given = Given { typed, value, source: source.clone() };
                self.given.entry(format!("model.{name}.{field}")).or_insert(given);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.given.is_empty()
    }

    pub fn has(&self, path: &str) -> bool {
        self.given.contains_key(path)
    }

    pub(crate) fn has_table(&self, table: &str) -> bool {
        self.given.keys().any(|path| parts(path).0 == table)
    }

    pub(crate) fn names(&self, table: &str) -> Vec<&str> {
        let named = self.given.keys().map(|path| parts(path)).filter(|(own, ..)| *own == table);
        let names = std::collections::BTreeSet::from_iter(named.filter_map(|(_, name, _)| name));
        names.into_iter().collect()
    }

    pub(crate) fn ranges(&self) -> Vec<&str> {
        let is_range =
            |given: &Given| matches!(given.value, Value::Number(low, high) if low < high);
        self.given
            .iter()
            .filter(|(_, given)| is_range(given))
            .map(|(path, _)| path.as_str())
            .collect()
    }
}

/// The count and the GPU model in `64xH100`, `64 × H100`, `8 A100`, `H100:8` or `H100`.
pub fn count_and_model(typed: &str) -> Option<(&str, &str)> {
    let is_model = |text: &str| {
        text.starts_with(char::is_alphabetic)
            && text.contains(char::is_numeric)
            && !text.starts_with("to ")
    };
    match typed
        .rsplit_once([':', 'x', '×'])
        .filter(|(model, count)| is_model(model) && count.trim().parse::<u32>().is_ok())
    {
        Some((model, count)) if typed.contains(':') || model.contains(char::is_numeric) => {
            Some((count, model))
        }
        _ if is_model(typed) => Some(("1", typed)),
        _ => {
            let by_space = || {
                typed
                    .match_indices(' ')
                    .map(|(at, _)| typed.split_at(at))
                    .find(|(_, model)| is_model(model.trim()))
            };
            typed
                .split_once(['x', 'X', '×', '*'])
                .filter(|(count, _)| !count.trim().ends_with(char::is_uppercase))
                .or_else(by_space)
        }
    }
}

#[test]
fn accelerators_read_the_same_however_they_are_typed() {
    for (typed, count, model) in [
        ("64xH100", "64", "H100"),
        ("64 × H100", "64", "H100"),
        ("64 H100", "64", "H100"),
        ("H100:64", "64", "H100"),
        ("H100x64", "64", "H100"),
        ("8 to 64 x A100 40GB", "8 to 64", "A100 40GB"),
        ("2 RTX 4090", "2", "RTX 4090"),
        ("RTX 4090", "1", "RTX 4090"),
    ] {
        let found = count_and_model(typed).map(|(count, model)| (count.trim(), model.trim()));
        assert_eq!(found, Some((count, model)), "{typed}");
    }
    assert_eq!(count_and_model("8 to 64"), None);
}
