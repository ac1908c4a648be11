//! Inputs as numbers, with a record of each default that was used.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::Serialize;
use tender_policy::Invalid;

use super::kind::{InputKind, Value};
use super::{InputKey, InputOrigin, Inputs};

/// For each input that is a range, whether its high end is taken. A range that is not here stands
/// at its middle.
pub(crate) type Picks<'a> = BTreeMap<&'a str, bool>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Input {
    pub key: String,
    pub value: String,
    /// Where the value came from: `default`, `flag`, `file` or `measured`.
    pub source: &'static str,
    pub file: Option<String>,
}

pub(crate) struct InputReader<'a> {
    pub(crate) inputs: &'a Inputs,
    picks: &'a Picks<'a>,
    defaults: RefCell<BTreeMap<String, String>>,
}

impl<'a> InputReader<'a> {
    pub(crate) fn new(inputs: &'a Inputs, picks: &'a Picks<'a>) -> Self {
        Self { inputs, picks, defaults: RefCell::default() }
    }

    fn kind(path: &str) -> InputKind {
        let key = InputKey::find(path);
        debug_assert!(key.is_ok(), "{path}");
        key.map_or(InputKind::Text, |key| key.kind)
    }

    fn value(&self, path: &str) -> Option<Value> {
        if let Some(given) = self.inputs.given.get(path) {
            return Some(given.value.clone());
        }
        let (kind, default) = (Self::kind(path), InputKey::find(path).ok()?.fixed_default()?);
        self.assume(path, default.into());
        kind.parse(default).ok()
    }

    fn assume(&self, path: &str, shown: String) {
        self.defaults.borrow_mut().entry(path.into()).or_insert(shown);
    }

    /// Records a default that was worked out.
    pub(crate) fn assume_number(&self, path: &str, value: f64) -> f64 {
        self.assume(path, Self::kind(path).show(value));
        value
    }

    pub(crate) fn maybe(&self, path: &str) -> Option<f64> {
        let Value::Number(low, high) = self.value(path)? else { return None };
        Some(match self.picks.get(path) {
            Some(true) => high,
            Some(false) => low,
            None if low < high && matches!(Self::kind(path), InputKind::Count(..)) => {
                low.midpoint(high).round()
            }
            None => low.midpoint(high),
        })
    }

    /// An input's number, or zero if it is absent and has no default.
    pub(crate) fn number(&self, path: &str) -> f64 {
        self.maybe(path).unwrap_or(0.0)
    }

    pub(crate) fn number_or(&self, path: &str, default: impl FnOnce() -> f64) -> f64 {
        self.maybe(path).unwrap_or_else(|| self.assume_number(path, default()))
    }

    pub(crate) fn needed(&self, path: &str) -> Result<f64, Invalid> {
        self.maybe(path).ok_or_else(|| Invalid(format!("{path} is missing")))
    }

    pub(crate) fn text(&self, path: &str) -> Option<String> {
        if let Value::Text(text) = self.value(path)? { Some(text) } else { None }
    }

    pub(crate) fn text_or(&self, path: &str, default: &str) -> String {
        self.text(path).unwrap_or_else(|| {
            self.assume(path, default.into());
            default.into()
        })
    }

    pub(crate) fn is(&self, path: &str) -> bool {
        self.text(path).is_some_and(|text| text == "true")
    }

    /// All that was given, then the defaults that were used.
    pub(crate) fn used(&self) -> Vec<Input> {
        let given = self.inputs.given.iter().map(|(key, given)| {
            let (source, file) = match &given.source {
                InputOrigin::Measured => ("measured", None),
                InputOrigin::File(path) => ("file", Some(path.clone())),
                InputOrigin::Flag => ("flag", None),
            };
            Input { key: key.clone(), value: given.typed.clone(), source, file }
        });
        let default = |(key, value)| Input { key, value, source: "default", file: None };
        given.chain(self.defaults.borrow().clone().into_iter().map(default)).collect()
    }
}
