//! A provider's own lifecycle rules, in the JSON that its command takes.
//!
//! Tender adds rules for unfinished uploads and noncurrent versions only: one that goes by age
//! would delete a paused run's only checkpoint. Each provider replaces the whole document on a
//! write, so the rules that are there are kept.

use bytes::Bytes;
use http::{Request, StatusCode};
use md5::{Digest, Md5};
use quick_xml::events::Event;
use serde_json::{Map, Value, json};

use super::signed::{Signed, failed, refusal};
use crate::Provider;

/// What is to expire.
#[derive(Debug, Clone, Copy)]
pub struct Expiry<'a> {
    /// The prefix that the rules apply to. On Azure it starts with the container.
    pub prefix: &'a str,
    pub days: u32,
}

impl Expiry<'_> {
    /// Adds Tender's rules to `existing`, which is null if there are none, in place of any that it
    /// added before.
    pub fn merged(self, provider: Provider, existing: Value) -> Result<Value, String> {
        let (list, most, name) = match provider {
            Provider::S3 | Provider::Tencent => ("Rules", 1000, "S3"),
            Provider::Google => ("rule", 100, "Google Cloud Storage"),
            Provider::Azure => ("rules", 100, "Azure"),
        };
        // The commands that show rules wrap them in one of these keys.
        let wrapped =
            ["lifecycle", "lifecycle_config", "policy"].iter().find_map(|key| existing.get(key));
        let mut rules = match wrapped.unwrap_or(&existing) {
            Value::Null => Vec::new(),
            Value::Object(document) if document.is_empty() => Vec::new(),
            document => document[list].as_array().cloned().ok_or_else(|| {
                format!("these are not rules of {name}, which are JSON with a list named {list:?}")
            })?,
        };
        for own in self.rules(provider) {
            let is_earlier = |rule: &Value| match provider {
                // Google's rules have no names, so one that is only like Tender's may be the
                // user's.
                Provider::Google => *rule == own,
                _ => ["ID", "name"].iter().any(|key| own[key].is_string() && rule[key] == own[key]),
            };
            match rules.iter_mut().find(|rule| is_earlier(rule)) {
                Some(earlier) => *earlier = own,
                None => rules.push(own),
            }
        }
        if rules.len() <= most {
            Ok(json!({list: rules}))
        } else {
            Err(format!("that would make {} rules, and {name} takes {most}", rules.len()))
        }
    }

    fn rules(self, provider: Provider) -> Vec<Value> {
        let Self { prefix, days } = self;
        let digest = Md5::digest(prefix);
        let name =
            format!("tender{:02x}{:02x}{:02x}{:02x}", digest[0], digest[1], digest[2], digest[3]);
        let within = |mut condition: Value, key: &str| {
            if !prefix.is_empty() {
                condition[key] = json!([prefix]);
            }
            condition
        };
        match provider {
            Provider::S3 | Provider::Tencent => vec![json!({
                "ID": name,
                "Status": "Enabled",
                "Filter": {"Prefix": prefix},
                "NoncurrentVersionExpiration": {"NoncurrentDays": days},
                "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": days},
            })],
            Provider::Google => vec![
                json!({
                    "action": {"type": "AbortIncompleteMultipartUpload"},
                    "condition": within(json!({"age": days}), "matchesPrefix"),
                }),
                json!({
                    "action": {"type": "Delete"},
                    "condition": within(json!({"isLive": false, "daysSinceNoncurrentTime": days}), "matchesPrefix"),
                }),
            ],
            // Azure discards unfinished uploads by itself, after a week.
            Provider::Azure => vec![json!({
                "name": name,
                "enabled": true,
                "type": "Lifecycle",
                "definition": {
                    "filters": within(json!({"blobTypes": ["blockBlob"]}), "prefixMatch"),
                    "actions": {"version": {"delete": {"daysAfterCreationGreaterThan": days}}},
                },
            })],
        }
    }
}

pub(super) async fn of_s3(signed: &Signed) -> object_store::Result<Value> {
    let request = Request::get(format!("{}?lifecycle=", signed.bucket_url));
    let reply = signed.send(request.body(Bytes::new())).await?;
    let body = String::from_utf8_lossy(reply.body());
    match reply.status() {
        StatusCode::OK => from_xml(&body).map_err(failed),
        StatusCode::NO_CONTENT => Ok(Value::Null),
        _ if body.contains("NoSuchLifecycleConfiguration") => Ok(Value::Null),
        _ => Err(refusal(&reply)),
    }
}

/// The API's XML as the AWS command spells it, with whatever fields it has.
fn from_xml(xml: &str) -> Result<Value, quick_xml::Error> {
    let mut reader = quick_xml::Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    // Each open element's name, fields, and where its text starts.
    let mut open = vec![(String::new(), Map::new(), 0)];
    loop {
        let before = reader.buffer_position() as usize;
        match reader.read_event()? {
            Event::Start(element) => {
                let name = String::from_utf8_lossy(element.local_name().as_ref()).into();
                open.push((name, Map::new(), reader.buffer_position() as usize));
            }
            Event::End(_) => {
                let (Some((name, fields, start)), Some((parent, siblings, _))) =
                    (open.pop(), open.last_mut())
                else {
                    break;
                };
                let is_number = name.contains("Days")
                    || name.starts_with("ObjectSize")
                    || name == "NewerNoncurrentVersions";
                let value = if !fields.is_empty() || name == "Filter" || parent.is_empty() {
                    Value::Object(fields)
                } else {
                    let text =
                        quick_xml::escape::unescape(xml.get(start..before).unwrap_or_default())?;
                    let typed = text
                        .parse()
                        .ok()
                        .filter(|_| is_number || name == "ExpiredObjectDeleteMarker");
                    typed.unwrap_or_else(|| text.as_ref().into())
                };
                let is_listed = ["Rule", "Transition", "NoncurrentVersionTransition"]
                    .contains(&&*name)
                    || name == "Tag" && parent == "And";
                if is_listed {
                    let list = siblings.entry(name + "s").or_insert_with(|| json!([]));
                    list.as_array_mut().into_iter().for_each(|list| list.push(value.clone()));
                } else {
                    _ = siblings.insert(name, value);
                }
            }
            Event::Eof => break,
            _ => {}
        }
    }
    let document = open.pop().and_then(|(_, fields, _)| fields.into_values().next());
    Ok(
        json!({"Rules": document.and_then(|document| document.get("Rules").cloned()).unwrap_or(json!([]))}),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_read_as_the_command_spells_them() {
        let xml = "<LifecycleConfiguration xmlns='x'><Rule><ID>30</ID><Filter><And><Prefix>a&amp;b /</Prefix>
            <Tag><Key>k</Key><Value>1</Value></Tag><ObjectSizeLessThan>9</ObjectSizeLessThan></And></Filter>
            <Transition><Days>30</Days><StorageClass>GLACIER</StorageClass></Transition></Rule>
            <Rule><Filter/><Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration></Rule>
            </LifecycleConfiguration>";
        let and = json!({"Prefix": "a&b /", "Tags": [{"Key": "k", "Value": "1"}], "ObjectSizeLessThan": 9});
        let rules = json!([
            {"ID": "30", "Filter": {"And": and}, "Transitions": [{"Days": 30, "StorageClass": "GLACIER"}]},
            {"Filter": {}, "Expiration": {"ExpiredObjectDeleteMarker": true}},
        ]);
        assert_eq!(from_xml(xml).unwrap(), json!({"Rules": rules}));
    }

    #[test]
    fn merging_twice_adds_nothing_more() {
        for provider in [Provider::S3, Provider::Google, Provider::Azure] {
            let expiry = Expiry { prefix: "runs/", days: 7 };
            let once = expiry.merged(provider, Value::Null).unwrap();
            assert_eq!(expiry.merged(provider, once.clone()).unwrap(), once);
            let other = Expiry { prefix: "data/", ..expiry }.merged(provider, once).unwrap();
            assert!(["runs/", "data/"].iter().all(|prefix| other.to_string().contains(prefix)));
        }
    }
}
