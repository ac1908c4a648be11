//! Reading TOML values in the forms that people type them.

use std::fmt;
use std::marker::PhantomData;

use jiff::SignedDuration;
use rust_decimal::Decimal;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::quantity::parse_age;
use crate::{Invalid, parse_bytes, parse_usd};

/// Reads a TOML value as text, with `parse`. A bare number becomes text too, so that it gets the
/// message about units. A list is joined by commas.
pub(crate) fn parsed<'de, D: Deserializer<'de>, T, U: From<T>>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T, Invalid>,
) -> Result<U, D::Error> {
    let text = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(items) => Vec::from_iter(items.iter().map(text)).join(","),
        value => text(&value),
    };
    parse(&text).map(U::from).map_err(de::Error::custom)
}

/// Reads a duration. Like the functions below, it fills a field of its type or an optional one.
pub(crate) fn duration<'de, D: Deserializer<'de>, U: From<SignedDuration>>(
    deserializer: D,
) -> Result<U, D::Error> {
    parsed(deserializer, parse_age)
}

pub(crate) fn bytes<'de, D: Deserializer<'de>, U: From<u64>>(
    deserializer: D,
) -> Result<U, D::Error> {
    parsed(deserializer, parse_bytes)
}

pub(crate) fn usd<'de, D: Deserializer<'de>, U: From<Decimal>>(
    deserializer: D,
) -> Result<U, D::Error> {
    parsed(deserializer, parse_usd)
}

/// Reads a list. A single string or table stands for a list of one.
pub(crate) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_any(List(PhantomData))
}

struct List<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one value in quotes or braces, or a list of them")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        T::deserialize(StrDeserializer::new(text)).map(|one| vec![one])
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(|one| vec![one])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        match Vec::deserialize(SeqAccessDeserializer::new(items))? {
            none if none.is_empty() => {
                Err(de::Error::custom("the list is empty; fill it or remove it"))
            }
            some => Ok(some),
        }
    }
}

/// A list, with the words that say how to write one.
pub(crate) struct Tables<T>(pub(crate) PhantomData<T>, pub(crate) &'static str);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Tables<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.1)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}
