//! A bucket's own rules and settings that would harm a pool in it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Classes whose objects must be restored before they are read.
const ARCHIVES: [&str; 3] = ["GLACIER", "DEEP_ARCHIVE", "ARCHIVE"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct BucketRules {
    pub hazards: Vec<Hazard>,
    pub after_delete: AfterDelete,
    /// Why the bucket's settings could not be read, if the rest is only what one object shows of them.
    pub unread: Option<String>,
    /// Set if `after_delete` goes by that one object alone, which does not show for how long.
    pub is_after_delete_guessed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hazard {
    pub harm: Harm,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Harm {
    LosesData,
    /// Data must be thawed before it can be read.
    Archives,
    Costs,
}

/// What versioning and soft delete make of an object that is deleted. What is kept is billed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AfterDelete {
    #[default]
    Gone,
    KeptDays(u32),
    KeptForGood,
}

impl AfterDelete {
    /// This outcome, followed by a soft delete of `more` days.
    pub(super) fn and_days(self, more: u32) -> Self {
        match self {
            Self::Gone if more > 0 => Self::KeptDays(more),
            Self::KeptDays(days) => Self::KeptDays(days.saturating_add(more)),
            same => same,
        }
    }
}

pub(super) fn deletes(rule: &str) -> Hazard {
    let message = format!(
        "the lifecycle rule {rule} deletes by age, which destroys data that newer versions need; remove it, or keep it off this prefix"
    );
    Hazard { harm: Harm::LosesData, message }
}

fn moves(rule: &str, class: &str, is_archive: bool) -> Hazard {
    let (harm, effect) = if is_archive {
        (Harm::Archives, "where it cannot be read without a thaw")
    } else {
        (Harm::Costs, "where pruning and reads pay fees that no bill shows")
    };
    let message = format!(
        "the lifecycle rule {rule} moves data to {class}, {effect}; remove it, and use a tier in the settings"
    );
    Hazard { harm, message }
}

pub(super) fn unexpired_versions() -> Hazard {
    let message = "versioning keeps all that is pruned, and no rule expires it; `tender audit --lifecycle` writes one";
    Hazard { harm: Harm::Costs, message: message.into() }
}

pub(super) fn soft_delete(days: u32) -> Option<Hazard> {
    let message = format!(
        "soft delete bills each pruned checkpoint for {days} more days; a pool has its own trash, so consider turning it off"
    );
    (days > 0).then_some(Hazard { harm: Harm::Costs, message })
}

/// The rules of a bucket, allowing for its versioning. `expiry` is the least number of days after
/// which a rule ends an older version.
fn with_versioning(
    mut hazards: Vec<Hazard>,
    is_versioned: bool,
    expiry: Option<u64>,
) -> BucketRules {
    let after_delete = match expiry {
        _ if !is_versioned => AfterDelete::Gone,
        Some(days) => AfterDelete::KeptDays(days.clamp(1, u32::MAX.into()) as u32),
        None => {
            hazards.push(unexpired_versions());
            AfterDelete::KeptForGood
        }
    };
    BucketRules { hazards, after_delete, ..BucketRules::default() }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a rule for `filter` reaches any of what is below `prefix`.
fn reaches(filter: &str, prefix: &str) -> bool {
    let is_own = |rest: &str| {
        ["journal/", "objects/", "summary/", "marker/", "tender-tiers/"]
            .iter()
            .any(|own| own.starts_with(rest) || rest.starts_with(own))
    };
    prefix.starts_with(filter) || filter.strip_prefix(prefix).is_some_and(is_own)
}

/// Whether a rule for `filter` reaches all the packs below `prefix`.
fn covers(filter: &str, prefix: &str) -> bool {
    format!("{prefix}objects/").starts_with(filter)
}

fn start_of(rule: &Value) -> &str {
    let parts = [rule, &rule["Filter"], &rule["Filter"]["And"]];
    parts.iter().find_map(|part| part["Prefix"].as_str()).unwrap_or("")
}

/// Reads an S3 bucket's rules. `rules` are as the AWS command spells them.
pub(super) fn of_s3(rules: &Value, is_versioned: bool, prefix: &str) -> BucketRules {
    let applies = |rule: &&Value| {
        let (filter, and) = (&rule["Filter"], &rule["Filter"]["And"]);

        // Tender tags no object.
        rule["Status"] == "Enabled"
            && filter["Tag"].is_null()
            && list(&and["Tags"]).is_empty()
            && reaches(start_of(rule), prefix)
    };
    let (rules, mut hazards) =
        (Vec::from_iter(list(&rules["Rules"]).iter().filter(applies)), Vec::new());
    for rule in &rules {
        let name = rule.get("ID").map_or("with no name".into(), Value::to_string);
        hazards.extend(
            ["Days", "Date"]
                .iter()
                .find_map(|key| rule["Expiration"].get(key))
                .map(|_| deletes(&name)),
        );
        let classes =
            list(&rule["Transitions"]).iter().filter_map(|each| each["StorageClass"].as_str());
        hazards.extend(classes.map(|class| moves(&name, class, ARCHIVES.contains(&class))));
    }
    // A pack has only one version, which a rule that spares the newest few never ends.
    let expiry = |rule: &&Value| {
        let expiry = &rule["NoncurrentVersionExpiration"];
        let spares = expiry["NewerNoncurrentVersions"].as_u64().is_some_and(|count| count > 0);
        expiry["NoncurrentDays"].as_u64().filter(|_| !spares && covers(start_of(rule), prefix))
    };
    with_versioning(hazards, is_versioned, rules.iter().filter_map(expiry).min())
}

/// Reads a Google bucket's rules. `bucket` is its resource in the JSON API.
pub(super) fn of_google(bucket: &Value, prefix: &str) -> BucketRules {
    let (mut hazards, mut expiries) = (Vec::new(), Vec::new());
    for (at, rule) in list(&bucket["lifecycle"]["rule"]).iter().enumerate() {
        let (name, condition, action) =
            (format!("number {}", at + 1), &rule["condition"], &rule["action"]);
        let starts = list(&condition["matchesPrefix"]);
        let applies = starts.is_empty()
            || starts.iter().filter_map(Value::as_str).any(|start| reaches(start, prefix));
        let is_for_old = condition["isLive"] == false
            || ["numNewerVersions", "daysSinceNoncurrentTime", "noncurrentTimeBefore"]
                .iter()
                .any(|key| condition.get(key).is_some_and(|value| *value != 0));
        // Tender sets no custom time.
        let needs_custom_time = ["daysSinceCustomTime", "customTimeBefore"]
            .iter()
            .any(|key| condition.get(key).is_some());
        match (action["type"].as_str(), action["storageClass"].as_str()) {
            _ if !applies || needs_custom_time => {}
            (Some("Delete"), _) if is_for_old => {
                // A pack is written once, so it never has more than one newer version: its deletion.
                let spares = condition["numNewerVersions"].as_u64().is_some_and(|count| count > 1);
                let days = ["daysSinceNoncurrentTime", "age"].map(|key| condition[key].as_u64());
                expiries.extend((!spares).then(|| days.into_iter().flatten().max().unwrap_or(0)));
            }
            (Some("Delete"), _) => hazards.push(deletes(&name)),
            (_, Some(class)) if !is_for_old => hazards.push(moves(&name, class, false)),
            _ => {}
        }
    }
    let is_versioned = bucket["versioning"]["enabled"] == true;
    let mut rules = with_versioning(hazards, is_versioned, expiries.into_iter().min());
    let seconds = &bucket["softDeletePolicy"]["retentionDurationSeconds"];
    let days = seconds.as_u64().or_else(|| seconds.as_str()?.parse().ok()).unwrap_or(0) / 86_400;
    let days = days.try_into().unwrap_or(u32::MAX);
    rules.hazards.extend(soft_delete(days));
    BucketRules { after_delete: rules.after_delete.and_days(days), ..rules }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn kinds(rules: BucketRules) -> Vec<bool> {
        rules.hazards.iter().map(|hazard| hazard.harm != Harm::Costs).collect()
    }

    #[test]
    fn deleted_packs_are_kept_until_a_rule_that_covers_them_ends_them() {
        let kept = |start: &str, expiry: Value| {
            let rule = json!({"Status": "Enabled", "Prefix": start, "NoncurrentVersionExpiration": expiry});
            of_s3(&json!({"Rules": [rule]}), true, "team/").after_delete
        };
        let week = json!({"NoncurrentDays": 7});
        assert_eq!(kept("team/", week.clone()), AfterDelete::KeptDays(7));
        assert_eq!(kept("team/journal/", week), AfterDelete::KeptForGood);
        let sparing = json!({"NoncurrentDays": 7, "NewerNoncurrentVersions": 3});
        assert_eq!(kept("", sparing), AfterDelete::KeptForGood);
        let google = json!({
            "versioning": {"enabled": true},
            "softDeletePolicy": {"retentionDurationSeconds": "604800"},
            "lifecycle": {"rule": [{"action": {"type": "Delete"}, "condition": {"daysSinceNoncurrentTime": 3}}]},
        });
        assert_eq!(of_google(&google, "").after_delete, AfterDelete::KeptDays(10));
    }

    #[test]
    fn only_rules_that_reach_the_pool_count() {
        let rule = |filter: &Value, class| json!({"Rules": [{"Status": "Enabled", "Filter": filter, "Transitions": [{"StorageClass": class}]}]});
        for (filter, class, expected) in [
            (json!({}), "GLACIER", &[true][..]),
            (json!({"Prefix": "te"}), "GLACIER_IR", &[false]),
            (json!({"And": {"Prefix": "team/objects/ab"}}), "DEEP_ARCHIVE", &[true]),
            (json!({"Prefix": "team/logs/"}), "GLACIER", &[]),
            (json!({"Prefix": "teams/"}), "GLACIER", &[]),
            (json!({"Tag": {"Key": "old"}}), "GLACIER", &[]),
        ] {
            assert_eq!(kinds(of_s3(&rule(&filter, class), false, "team/")), expected, "{filter}");
        }
    }

    #[test]
    fn on_google_a_rule_for_old_versions_is_harmless() {
        let bucket = |condition| json!({"versioning": {"enabled": true}, "lifecycle": {"rule": [{"action": {"type": "Delete"}, "condition": condition}]}});
        assert_eq!(kinds(of_google(&bucket(json!({"isLive": false})), "team/")), [false; 0]);
        assert_eq!(kinds(of_google(&bucket(json!({"age": 30})), "team/")), [true, false]);
        assert_eq!(
            kinds(of_google(
                &json!({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}),
                ""
            )),
            [false]
        );
    }
}
