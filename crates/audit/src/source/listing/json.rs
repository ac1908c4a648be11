//! The JSON of `rclone lsjson`, `aws s3api`, `gcloud`, `az`, `s5cmd` and `mc`, an item at a time, and manifests.

use std::fmt;

use anyhow::{Result, anyhow, bail};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::columns::Columns;
use super::manifest::Manifest;
use super::reading::ListingReader;
use crate::saved::Text;

/// The fields of a reply that list objects.
const LISTS: [&str; 3] = ["Contents", "Versions", "items"];
/// The fields that show a reply to be one page of several.
const MORE: [&str; 4] = ["NextToken", "NextContinuationToken", "NextKeyMarker", "nextPageToken"];
/// The objects inside an item whose fields are the item's own.
const NESTED: [&str; 5] = ["properties", "contentSettings", "Hashes", "Owner", "metadata"];

pub(super) fn may_start(line: &[u8]) -> bool {
    match line.trim_ascii() {
        [b'[', rest @ ..] => matches!(rest.trim_ascii(), [] | [b'{' | b']', ..]),
        line => line.starts_with(b"{"),
    }
}

pub(super) fn read(
    reading: &mut ListingReader<'_, '_>,
    text: Text,
    above: usize,
) -> Result<Option<Manifest>> {
    let mut json = serde_json::Deserializer::from_reader(text.below(above, false)?);
    let mut items = Items { reading, names: Vec::new(), columns: Columns::default() };
    let (mut is_cut_short, mut manifest) = (false, None);
    // Several JSON values may follow one another: pages, or an item on each line.
    while json.end().is_err() {
        let rest = (&mut items).deserialize(&mut json).map_err(|error| {
            let said = error.to_string();
            let cause = if error.is_eof() {
                "it is cut short"
            } else {
                said.rsplit_once(" at line ").map_or(&said[..], |(cause, _)| cause)
            };
            anyhow!("line {}: {cause}", above + error.line())
        })?;
        is_cut_short = MORE
            .iter()
            .any(|name| rest.get(*name).is_some_and(|next| !next.is_null() && next != ""));
        if rest.contains_key("CommonPrefixes") || rest.contains_key("prefixes") {
            bail!("it has folders without their contents; list them with no delimiter");
        } else if let Some(found) = Manifest::of(&rest)? {
            manifest = Some(found);
        } else if Columns::named(rest.keys()).check().is_ok() || rest.contains_key("type") {
            items.take(&rest)?;
        } else if items.reading.counts.rows == 0
            && !rest.keys().all(|key| ["RequestCharged", "Prefix", "kind"].contains(&&**key))
        {
            bail!("it is JSON, and neither a list of objects nor an inventory's manifest");
        }
    }
    if is_cut_short {
        bail!("it is one page of a longer listing; list again with no limit on the items");
    }
    Ok(manifest)
}

struct Items<'r, 'a, 'b> {
    reading: &'r mut ListingReader<'a, 'b>,
    /// The field names of the previous item, which the next is likely to share.
    names: Vec<String>,
    columns: Columns,
}

impl Items<'_, '_, '_> {
    fn take(&mut self, item: &Map<String, Value>) -> Result<()> {
        let mut fields = Vec::from_iter(item);
        let mut at = 0;
        while let Some((name, value)) = fields.get(at) {
            // Only `gcloud storage ls` keeps the object itself in `metadata`. Elsewhere that is the user's.
            let is_own = NESTED.contains(&name.as_str())
                && (*name != "metadata" || item.contains_key("url"));
            fields.extend(value.as_object().filter(|_| is_own).into_iter().flatten());
            at += 1;
        }
        fields.retain(|(_, value)| !value.is_object());
        if !fields.iter().map(|(name, _)| *name).eq(&self.names) {
            self.names = fields.iter().map(|(name, _)| name.to_string()).collect();
            self.columns = Columns::named(&self.names);
            // s5cmd gives a folder and an empty file no size.
            if !item.contains_key("type") {
                self.columns.check()?;
            }
        }
        let cells = Vec::from_iter(fields.iter().map(|(_, value)| match value {
            Value::String(text) => text.into(),
            Value::Null => "".into(),
            other => std::borrow::Cow::from(other.to_string()),
        }));
        self.columns.take(self.reading, |at| cells[at].as_bytes())
    }
}

/// Takes the items in a list or a reply, and gives the reply's other fields.
impl<'de> DeserializeSeed<'de> for &mut Items<'_, '_, '_> {
    type Value = Map<String, Value>;

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Items<'_, '_, '_> {
    type Value = Map<String, Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Map::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        while let Some(item) = list.next_element()? {
            self.take(&item).map_err(de::Error::custom)?;
        }
        Ok(Map::new())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut reply: A) -> Result<Self::Value, A::Error> {
        let mut rest = Map::new();
        while let Some(name) = reply.next_key::<String>()? {
            match &name[..] {
                "DeleteMarkers" => _ = reply.next_value::<IgnoredAny>()?,
                list if LISTS.contains(&list) => _ = reply.next_value_seed(&mut *self)?,
                _ => _ = rest.insert(name, reply.next_value()?),
            }
        }
        Ok(rest)
    }
}
