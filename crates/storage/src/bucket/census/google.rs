//! Google's JSON API, since its XML one does not show soft-deleted objects.

use http::Request;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ListedObject, ListingPage, ListingScope, ObjectState};
use crate::bucket::signed::{Signed, failed};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct GooglePage {
    items: Vec<GoogleObject>,
    prefixes: Vec<String>,
    next_page_token: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct GoogleObject {
    name: String,
    size: String,
    /// When the object was created. `updated` would not do, since it also moves when the class
    /// does.
    time_created: Option<Timestamp>,
    time_deleted: Option<Timestamp>,
    storage_class: String,
    md5_hash: String,
}

fn resource(signed: &Signed) -> String {
    let (server, bucket) = signed.bucket_url.rsplit_once('/').unwrap_or_default();
    format!("{server}/storage/v1/b/{bucket}")
}

pub(super) async fn page(
    signed: &Signed,
    scope: ListingScope,
    query: &str,
) -> object_store::Result<ListingPage> {
    let which = match scope {
        ListingScope::Current => "versions=false",
        ListingScope::Versions => "versions=true",
        ListingScope::SoftDeleted => "softDeleted=true",
    };
    let body = signed.fetch(Request::get(format!("{}/o?{which}{query}", resource(signed)))).await?;
    let reply: GooglePage = serde_json::from_slice(&body).map_err(failed)?;
    let listed = |object: GoogleObject| {
        Ok(ListedObject {
            size: object.size.parse().map_err(failed)?,
            key: object.name,
            modified: object.time_created,
            class: object.storage_class,
            digest: object.md5_hash,
            standing: match object.time_deleted {
                _ if scope == ListingScope::SoftDeleted => ObjectState::SoftDeleted,
                Some(_) => ObjectState::Noncurrent,
                None => ObjectState::Current,
            },
            ..ListedObject::default()
        })
    };
    Ok(ListingPage {
        objects: reply.items.into_iter().map(listed).collect::<object_store::Result<_>>()?,
        folders: reply.prefixes,
        next: reply.next_page_token.map(|token| vec![("pageToken", token)]),
    })
}

pub(super) async fn lifecycle(signed: &Signed) -> object_store::Result<Value> {
    Ok(bucket(signed).await?.get("lifecycle").cloned().unwrap_or_else(|| json!({"rule": []})))
}

pub(in crate::bucket) async fn bucket(signed: &Signed) -> object_store::Result<Value> {
    let url = resource(signed) + "?fields=lifecycle,versioning,softDeletePolicy";
    serde_json::from_slice(&signed.fetch(Request::get(url)).await?).map_err(failed)
}
