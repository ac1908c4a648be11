//! A page of `ListObjectVersions`, or of `ListObjectsV2`.

use http::Request;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::{ListedObject, ListingPage, ListingScope, ObjectState};
use crate::bucket::signed::{Signed, failed};

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct S3Page {
    is_truncated: bool,
    encoding_type: String,
    next_key_marker: String,
    next_version_id_marker: String,
    next_continuation_token: String,
    version: Vec<S3Object>,
    contents: Vec<S3Object>,
    common_prefixes: Vec<S3Prefix>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct S3Object {
    key: String,
    size: u64,
    last_modified: Option<Timestamp>,
    storage_class: String,
    e_tag: String,
    is_latest: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Prefix {
    prefix: String,
}

pub(super) async fn page(
    signed: &Signed,
    scope: ListingScope,
    query: &str,
) -> object_store::Result<ListingPage> {
    let call = if scope == ListingScope::Current { "list-type=2" } else { "versions=" };
    // XML cannot hold every character that a key can.
    let url = format!("{}?{call}&encoding-type=url{query}", signed.bucket_url);
    let reply: S3Page =
        quick_xml::de::from_reader(&signed.fetch(Request::get(url)).await?[..]).map_err(failed)?;
    let decode = |key: String| {
        if reply.encoding_type == "url" {
            percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into()
        } else {
            key
        }
    };
    let listed = |object: S3Object| ListedObject {
        key: decode(object.key),
        size: object.size,
        modified: object.last_modified,
        class: object.storage_class,
        digest: object.e_tag,
        standing: if object.is_latest == Some(false) {
            ObjectState::Noncurrent
        } else {
            ObjectState::Current
        },
        ..ListedObject::default()
    };
    let next = match scope {
        ListingScope::Current => vec![("continuation-token", reply.next_continuation_token)],
        _ => vec![
            ("key-marker", decode(reply.next_key_marker)),
            ("version-id-marker", reply.next_version_id_marker),
        ],
    };
    // A server that knows no versions may answer as if it had been asked for a plain listing.
    if reply.is_truncated && next[0].1.is_empty() {
        return Err(failed("the server cut its listing short, and did not say where it goes on"));
    }
    Ok(ListingPage {
        objects: reply.version.into_iter().chain(reply.contents).map(listed).collect(),
        folders: reply.common_prefixes.into_iter().map(|folder| decode(folder.prefix)).collect(),
        next: reply.is_truncated.then_some(next),
    })
}
