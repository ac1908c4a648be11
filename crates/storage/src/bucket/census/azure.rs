//! A page of `List Blobs`.

use http::Request;
use jiff::fmt::rfc2822::DateTimeParser;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::{ListedObject, ListingPage, ListingScope, ObjectState};
use crate::bucket::signed::{Signed, failed};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct AzurePage {
    blobs: Blobs,
    next_marker: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Blobs {
    blob: Vec<Blob>,
    blob_prefix: Vec<Blob>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Blob {
    name: Name,
    snapshot: String,
    version_id: String,
    is_current_version: bool,
    deleted: bool,
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Name {
    #[serde(rename = "@Encoded")]
    is_encoded: bool,
    #[serde(rename = "$text")]
    text: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Properties {
    #[serde(rename = "Last-Modified")]
    modified: String,
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Content-MD5")]
    md5: String,
    last_access_time: String,
    access_tier: String,
    resource_type: String,
    owner: String,
}

impl Name {
    fn decoded(self) -> String {
        if self.is_encoded {
            percent_decode_str(&self.text).decode_utf8_lossy().into()
        } else {
            self.text
        }
    }
}

pub(super) async fn page(
    signed: &Signed,
    scope: ListingScope,
    query: &str,
) -> object_store::Result<ListingPage> {
    let include = match scope {
        ListingScope::Current => "",
        _ => "&include=deleted%2Csnapshots%2Cversions",
    };
    let url = format!("{}?restype=container&comp=list{include}{query}", signed.bucket_url);
    let AzurePage { blobs, next_marker } =
        quick_xml::de::from_reader(&signed.fetch(Request::get(url)).await?[..]).map_err(failed)?;
    let time = |text: &str| DateTimeParser::new().parse_timestamp(text).ok();
    let listed = |Blob { name, snapshot, version_id, is_current_version, deleted, properties }| {
        let is_older = !snapshot.is_empty() || !version_id.is_empty() && !is_current_version;
        ListedObject {
            key: name.decoded(),
            size: properties.size,
            modified: time(&properties.modified),
            used: time(&properties.last_access_time),
            class: properties.access_tier,
            owner: properties.owner,
            digest: properties.md5,
            standing: if deleted {
                ObjectState::SoftDeleted
            } else if is_older {
                ObjectState::Noncurrent
            } else {
                ObjectState::Current
            },
        }
    };
    let files = blobs.blob.into_iter().filter(|blob| blob.properties.resource_type != "directory");
    Ok(ListingPage {
        objects: files.map(listed).collect(),
        folders: blobs.blob_prefix.into_iter().map(|folder| folder.name.decoded()).collect(),
        next: (!next_marker.is_empty()).then(|| vec![("marker", next_marker)]),
    })
}
