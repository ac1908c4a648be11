//! Asking a bucket what it does to objects by itself.

use http::Request;
use serde::Deserialize;

use super::census::google;
use super::hazards::{self, AfterDelete, BucketRules, Harm, Hazard};
use super::signed::{Signed, Signer};
use super::{Bucket, lifecycle};
use crate::{Location, Provider, Result};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct AzureProperties {
    delete_retention_policy: AzureSoftDelete,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct AzureSoftDelete {
    enabled: bool,
    days: u32,
}

impl Bucket {
    pub(super) fn ask_rules(&self, sample: &str) -> Result<BucketRules> {
        let signed = &self.client.signed;
        let read = match signed.signer {
            Signer::S3 => self.run("", self.rules_of_s3()),
            Signer::Google { .. } => self
                .run("", google::bucket(signed))
                .map(|bucket| hazards::of_google(&bucket, &self.prefix)),
            Signer::Azure { .. } => return self.rules_of_azure(sample),
        };
        match read {
            // A job's keys are often good for objects alone, and some stores have no such settings.
            Err(error) if error.is_refusal() => self.rules_shown_by(sample, error.to_string()),
            read => read,
        }
    }

    async fn rules_of_s3(&self) -> object_store::Result<BucketRules> {
        let signed = &self.client.signed;
        let versioning = signed.fetch(Request::get(format!("{}?versioning=", signed.bucket_url)));
        let (rules, versioning) = tokio::join!(lifecycle::of_s3(signed), versioning);
        let is_versioned = match versioning {
            Ok(xml) => String::from_utf8_lossy(&xml).contains("<Status>Enabled<"),
            Err(error) if super::explain::status_of(&error) == Some(403) => return Err(error),
            // Some stores have no versioning to ask about.
            Err(_) => false,
        };
        let mut rules = hazards::of_s3(&rules?, is_versioned, &self.prefix);
        if is_versioned
            && matches!(&self.location, Location::Bucket(url) if url.provider == Provider::Tencent)
        {
            let message = "Tencent COS has no put-if-absent on a versioned bucket, so two writers can replace each other's commits; suspend versioning";
            rules.hazards.push(Hazard { harm: Harm::LosesData, message: message.into() });
        }
        Ok(rules)
    }

    fn rules_of_azure(&self, sample: &str) -> Result<BucketRules> {
        let unread = "its lifecycle rules belong to the storage account".into();
        let mut rules = self.rules_shown_by(sample, unread)?;
        if let Some(days) = self.runtime.block_on(soft_delete_days(&self.client.signed)) {
            rules.hazards.extend(hazards::soft_delete(days));
            (rules.after_delete, rules.is_after_delete_guessed) =
                (rules.after_delete.and_days(days), false);
        }
        Ok(rules)
    }

    /// The rules that one object's headers show: whether it will expire, and whether it has
    /// versions.
    fn rules_shown_by(&self, sample: &str, unread: String) -> Result<BucketRules> {
        let mut rules = BucketRules {
            unread: Some(unread),
            is_after_delete_guessed: true,
            ..BucketRules::default()
        };
        let Some(headers) = self.head(sample)? else { return Ok(rules) };
        let shown = |names: [&str; 3]| {
            names
                .into_iter()
                .map(|name| headers.text(name))
                .find(|text| !matches!(*text, "" | "null"))
        };
        if let Some(expiry) = shown(["x-amz-expiration", "x-goog-expiration", "x-ms-expiry-time"]) {
            let name = expiry.split_once("rule-id=").map_or("on this bucket", |(_, name)| name);
            rules.hazards.push(hazards::deletes(name));
        }
        if shown(["x-amz-version-id", "x-cos-version-id", "x-ms-version-id"]).is_some() {
            rules.after_delete = AfterDelete::KeptForGood;
        }
        Ok(rules)
    }
}

/// The days of Azure's soft delete. `None` if these keys may not ask the account.
async fn soft_delete_days(signed: &Signed) -> Option<u32> {
    let (account, _) = signed.bucket_url.rsplit_once('/')?;
    let request = Request::get(format!("{account}/?restype=service&comp=properties"));
    let xml = signed.fetch(request).await.ok()?;
    let policy =
        quick_xml::de::from_reader::<_, AzureProperties>(&xml[..]).ok()?.delete_retention_policy;
    Some(if policy.enabled { policy.days } else { 0 })
}
