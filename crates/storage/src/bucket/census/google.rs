//! Google's JSON API, since its XML one does not show soft-deleted objects.

use http::Request;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Listed, Page, Scope, Standing};
use crate::bucket::signed::{Signed, failed};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Reply {
    items: Vec<Object>,
    prefixes: Vec<String>,
    next_page_token: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Object {
    name: String,
    size: String,
    /// `updated` also moves when its class does.
    time_created: Option<Timestamp>,
    time_deleted: Option<Timestamp>,
    storage_class: String,
    md5_hash: String,
}

fn resource(signed: &Signed) -> String {
    let (server, bucket) = signed.bucket_url.rsplit_once('/').unwrap_or_default();
    format!("{server}/storage/v1/b/{bucket}")
}

pub(super) async fn page(signed: &Signed, scope: Scope, query: &str) -> object_store::Result<Page> {
    let which = match scope {
        Scope::Current => "versions=false",
        Scope::Versions => "versions=true",
        Scope::SoftDeleted => "softDeleted=true",
    };
    let body = signed.fetch(Request::get(format!("{}/o?{which}{query}", resource(signed)))).await?;
    let reply: Reply = serde_json::from_slice(&body).map_err(failed)?;
    let listed = |object: Object| {
        Ok(Listed {
            size: object.size.parse().map_err(failed)?,
            key: object.name,
            modified: object.time_created,
            class: object.storage_class,
            digest: object.md5_hash,
            standing: match object.time_deleted {
                _ if scope == Scope::SoftDeleted => Standing::SoftDeleted,
                Some(_) => Standing::Noncurrent,
                None => Standing::Current,
            },
            ..Listed::default()
        })
    };
    Ok(Page {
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
