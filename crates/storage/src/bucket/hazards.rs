//! A bucket's own rules and settings that would harm a pool in it.

use serde_json::Value;

/// Classes whose objects must be restored before they are read.
const ARCHIVES: [&str; 3] = ["GLACIER", "DEEP_ARCHIVE", "ARCHIVE"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hazard {
    /// It loses data or locks it away. Otherwise it only costs money.
    pub is_destructive: bool,
    pub message: String,
}

fn deletes(rule: &str) -> Hazard {
    let message = format!(
        "the lifecycle rule {rule} deletes by age, which destroys data that newer versions need; remove it, or keep it off this prefix"
    );
    Hazard { is_destructive: true, message }
}

fn moves(rule: &str, class: &str, is_archive: bool) -> Hazard {
    let harm = if is_archive {
        "where Tender cannot read it"
    } else {
        "where pruning and reads pay fees that no bill shows"
    };
    let message = format!(
        "the lifecycle rule {rule} moves data to {class}, {harm}; remove it, and use a tier in the settings"
    );
    Hazard { is_destructive: is_archive, message }
}

fn costly(message: String) -> Hazard {
    Hazard { is_destructive: false, message }
}

fn versioned() -> Hazard {
    costly("versioning keeps all that is pruned, and no rule expires it; `tender audit --lifecycle` writes one".into())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a rule for `filter` reaches any of what is below `prefix`.
fn reaches(filter: &str, prefix: &str) -> bool {
    let is_own = |rest: &str| {
        ["journal/", "objects/", "summary/", "notes/", "tender-tiers/"]
            .iter()
            .any(|own| own.starts_with(rest) || rest.starts_with(own))
    };
    prefix.starts_with(filter) || filter.strip_prefix(prefix).is_some_and(is_own)
}

/// `rules` are as the AWS command spells them.
pub(super) fn of_s3(rules: &Value, is_versioned: bool, prefix: &str) -> Vec<Hazard> {
    let applies = |rule: &&Value| {
        let (filter, and) = (&rule["Filter"], &rule["Filter"]["And"]);
        let start = [rule, filter, and].iter().find_map(|part| part["Prefix"].as_str());
        // Tender tags no object.
        rule["Status"] == "Enabled"
            && filter["Tag"].is_null()
            && list(&and["Tags"]).is_empty()
            && reaches(start.unwrap_or(""), prefix)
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
    let expires = rules.iter().any(|rule| !rule["NoncurrentVersionExpiration"].is_null());
    hazards.extend((is_versioned && !expires).then(versioned));
    hazards
}

/// `bucket` is its resource in the JSON API.
pub(super) fn of_google(bucket: &Value, prefix: &str) -> Vec<Hazard> {
    let (mut hazards, mut expires) = (Vec::new(), false);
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
            (Some("Delete"), _) if is_for_old => expires = true,
            (Some("Delete"), _) => hazards.push(deletes(&name)),
            (_, Some(class)) if !is_for_old => hazards.push(moves(&name, class, false)),
            _ => {}
        }
    }
    hazards.extend((bucket["versioning"]["enabled"] == true && !expires).then(versioned));
    let seconds = &bucket["softDeletePolicy"]["retentionDurationSeconds"];
    let days = seconds.as_u64().or_else(|| seconds.as_str()?.parse().ok()).unwrap_or(0) / 86_400;
    hazards.extend((days > 0).then(|| costly(format!("soft delete bills each pruned checkpoint for {days} more days; a pool has its own trash, so consider turning it off"))));
    hazards
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn kinds(hazards: Vec<Hazard>) -> Vec<bool> {
        hazards.iter().map(|hazard| hazard.is_destructive).collect()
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
