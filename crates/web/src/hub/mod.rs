//! The requests with which the Hugging Face Hub's clients find and download files.

mod download;
mod listing;

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use tender_codec::Hash;
use tender_pool::{Feed, FileContent, History, Ref, State, Version};
use tender_storage::HubUrl;

use crate::{Refusal, Server, UNANSWERED};

const STALENESS: Duration = Duration::from_secs(1);

/// What follows a repository's name, and the revision and path after that.
struct Asked<'a> {
    repository: String,
    verb: &'a str,
    revision: &'a str,
    path: String,
}

pub(crate) fn answer(server: &Arc<Server>, head: &Parts) -> Result<Response, Refusal> {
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
        let mut found = readings.iter().map(|asked| (asked, versions_of(state, &asked.repository)));
        let Some((asked, versions)) = found.find(|(_, versions)| !versions.is_empty()) else {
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
        let version = pick(state, &versions, asked.revision).map(|version| (asked, version));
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

fn source_of(version: &Version) -> Option<HubUrl> {
    HubUrl::parse(version.source.as_ref().filter(|_| version.origin.is_none())?)?.ok()
}

/// Oldest first: those of that name, or else those that were put from that repository.
fn versions_of<'a>(state: &'a State, repository: &str) -> Vec<&'a Arc<Version>> {
    let named = Vec::from_iter(state.names.get(repository).into_iter().flat_map(History::live));
    if !named.is_empty() {
        return named;
    }
    let live = state.held().filter(|held| held.trashed_in.is_none()).map(|held| &held.version);
    let is_from_there = |url: HubUrl| url.repository.eq_ignore_ascii_case(repository);
    let mut pulled =
        Vec::from_iter(live.filter(|version| source_of(version).is_some_and(is_from_there)));
    pulled.sort_by_key(|version| version.time);
    pulled
}

fn pick(state: &State, versions: &[&Arc<Version>], revision: &str) -> Option<Arc<Version>> {
    let newest = *versions.last()?;
    let by_commit = || {
        versions
            .iter()
            .rfind(|version| commit_of(state, version) == revision)
            .map(|version| Arc::clone(version))
    };
    let by_ref = || state.resolve(&format!("{}@{revision}", newest.name).parse::<Ref>().ok()?).ok();
    by_ref().or_else(|| if revision == "main" { Some(newest.clone()) } else { by_commit() })
}

/// Forty hexadecimal digits. One that was put from the Hub keeps its own, so that a pinned revision still works.
fn commit_of(state: &State, version: &Version) -> String {
    let own = || {
        format!("{:.40}", Hash::of_parts(&[state.pool.as_bytes(), version.to_string().as_bytes()]))
    };
    source_of(version).and_then(|url| url.revision).unwrap_or_else(own)
}

/// Equal for equal files, so that a client's cache shares them among revisions.
fn tag_of(file: &FileContent) -> String {
    format!("{:.40}", Hash::of(&file.digest))
}

fn no_entry(feed: &Feed, what: &str, path: &str) -> Refusal {
    Refusal::not_found("EntryNotFound", format!("{} has no {what} {path}", feed.version()))
}
