//! The requests with which the Hugging Face Hub's clients find and download files.

mod adapter;
mod download;
mod find;
mod listing;

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use tender_codec::Hash;
use tender_pool::{Feed, FileContent};

use self::find::{Repository, commit_of};
use crate::gate::ReadScope;
use crate::{Refusal, Server, UNANSWERED};

const STALENESS: Duration = Duration::from_secs(1);

/// What follows a repository's name, and the revision and path after that.
struct Asked<'a> {
    repository: String,
    verb: &'a str,
    revision: &'a str,
    path: String,
}

pub(crate) fn answer(
    server: &Arc<Server>,
    scope: &ReadScope,
    head: &Parts,
) -> Result<Response, Refusal> {
    let parts = head.uri.path().split('/').filter(|part| !part.is_empty());
    let parts = Vec::from_iter(parts.map(|part| percent_decode_str(part).decode_utf8_lossy()));
    let parts = Vec::from_iter(parts.iter().map(|part| &**part));
    let (parts, verbs, is_api): (_, &[_], _) = match &parts[..] {
        ["api", "models" | "datasets", rest @ ..] => (rest, &["revision", "tree"], true),
        all => (all, &["resolve"], false),
    };
    // A name may have a verb among its parts, or begin with `datasets`, so each reading is tried.
    let mut readings = Vec::new();
    for first in 0..=usize::from(!is_api && parts.first() == Some(&"datasets")) {
        for at in
            (first + 1..parts.len().saturating_sub(1)).filter(|&at| verbs.contains(&parts[at]))
        {
            let (repository, path) = (parts[first..at].join("/"), parts[at + 2..].join("/"));
            readings.push(Asked { repository, verb: parts[at], revision: parts[at + 1], path });
        }
    }
    if is_api {
        readings.push(Asked {
            repository: parts.join("/"),
            verb: "revision",
            revision: "main",
            path: String::new(),
        });
    }
    if readings.is_empty()
        || is_api
            && parts.iter().skip(1).any(|part| ["refs", "commits"].contains(part))
            && readings.len() == 1
    {
        return Err(Refusal::new(StatusCode::NOT_FOUND, UNANSWERED));
    }
    let (asked, version) = server.feeds.ask(STALENESS, |state| {
        let mut found = readings
            .iter()
            .filter_map(|asked| Some((asked, Repository::find(state, scope, &asked.repository)?)));
        let Some((asked, repository)) = found.next() else {
            let name = readings.first().map_or(head.uri.path(), |asked| &asked.repository);
            return Err(Refusal::not_found(
                "RepoNotFound",
                format!("nothing is stored as {name}, or was put from there"),
            ));
        };
        let missing = format!(
            "{} has no revision {}; `tender ls` lists its versions",
            asked.repository, asked.revision
        );
        let version =
            repository.pick(state, asked.revision).filter(|version| scope.has(&version.name));
        let version = version.map(|version| (asked, version));
        version.ok_or_else(|| Refusal::not_found("RevisionNotFound", missing))
    })?;
    let feed = server.feeds.of(&version)?;
    let commit = commit_of(&feed.reader().state(), &version);
    let response = match asked.verb {
        "resolve" => download::answer(server, &feed, &asked.path, head),
        "tree" => listing::tree(&feed, &asked.path, head.uri.query().unwrap_or_default()),
        _ => listing::info(&feed, &asked.repository, &commit),
    };
    // A client remembers by commit that a file does not exist.
    Ok(axum::response::IntoResponse::into_response(([("x-repo-commit", commit)], response)))
}

/// A file's ETag. It is equal for equal files, so that a client's cache shares them among
/// revisions.
fn tag_of(file: &FileContent) -> String {
    format!("{:.40}", Hash::of(&file.digest))
}

fn no_entry(feed: &Feed, what: &str, path: &str) -> Refusal {
    Refusal::not_found("EntryNotFound", format!("{} has no {what} {path}", feed.version()))
}
