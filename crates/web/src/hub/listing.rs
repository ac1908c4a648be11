//! `api/models/REPO`: what a revision is, and which files it has.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tender_pool::{Content, Error, Feed, FileContent};

use super::adapter::served;
use super::{no_entry, tag_of};
use crate::Refusal;

/// The entries below a folder, each with its path, and no content for a folder. A link to a file is
/// that file, and any other is left out.
fn below(
    feed: &Feed,
    folder: &str,
    is_deep: bool,
) -> Result<Vec<(String, Option<FileContent>)>, Refusal> {
    let root = feed.find(folder.as_bytes())?;
    if root.content != Content::Folder {
        return Err(no_entry(feed, "folder", folder));
    }
    let (mut listed, mut folders) = (Vec::new(), vec![root]);
    while let Some(folder) = folders.pop() {
        for node in feed.children(&folder.path)? {
            let Ok(path) = String::from_utf8(node.path.clone()) else { continue };
            match &node.content {
                Content::File(_) => {
                    listed.extend(served(feed, &node)?.map(|(file, _)| (path, Some(file))))
                }
                Content::Link(_) => match feed.find(&node.path) {
                    Err(Error::Missing(_)) => {}
                    found => {
                        listed.extend(served(feed, &found?)?.map(|(file, _)| (path, Some(file))))
                    }
                },
                Content::Folder => {
                    listed.push((path, None));
                    folders.extend(is_deep.then_some(node));
                }
            }
        }
    }
    Ok(listed)
}

fn reply(value: Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

pub(super) fn info(feed: &Feed, repository: &str, commit: &str) -> Result<Response, Refusal> {
    let sibling = |(path, file): (_, Option<FileContent>)| {
        file.map(|file| json!({"rfilename": path, "size": file.size, "blobId": tag_of(&file)}))
    };
    Ok(reply(json!({
        "id": repository,
        "sha": commit,
        "lastModified": feed.version().time.strftime("%Y-%m-%dT%H:%M:%S.000Z").to_string(),
        "private": false,
        "gated": false,
        "disabled": false,
        "tags": [],
        "siblings": Vec::from_iter(below(feed, "", true)?.into_iter().filter_map(sibling)),
    })))
}

pub(super) fn tree(feed: &Feed, folder: &str, query: &str) -> Result<Response, Refusal> {
    let is_deep = query
        .split('&')
        .any(|pair| ["recursive=true", "recursive=1"].contains(&&*pair.to_lowercase()));
    let row = |(path, file): (_, Option<FileContent>)| {
        let (kind, file) =
            file.map_or(("directory", FileContent::default()), |file| ("file", file));
        json!({"type": kind, "path": path, "size": file.size, "oid": tag_of(&file)})
    };
    Ok(reply(below(feed, folder, is_deep)?.into_iter().map(row).collect()))
}
