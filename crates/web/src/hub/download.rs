//! `REPO/resolve/REVISION/PATH`: a file, or a range of it.

use std::ops::Range;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::{
    ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IF_RANGE, RANGE,
};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use tender_pool::Feed;

use super::adapter::served;
use super::{no_entry, tag_of};
use crate::reply::streamed;
use crate::{Refusal, Route, Server};

const PIECE_BYTES: u64 = 1 << 20;
/// `huggingface_hub` fetches a larger file only by the Hub's own Xet protocol.
const PLAIN_DOWNLOAD_BYTES_MAX: u64 = 50_000_000_000;

/// A warning header for a file that is too large. The client prints this before its own error,
/// which says to install a package that would not help.
fn size_warning(size: u64) -> Option<[(&'static str, &'static str); 1]> {
    let warning = "tender-large-file; This file is over 50 GB, and huggingface_hub will not download it from a Tender server, \
        with hf_xet or without. Fetch it with `tender get` or `curl`.";
    (size > PLAIN_DOWNLOAD_BYTES_MAX).then_some([("x-hf-warning", warning)])
}

/// Parses a `Range` header. `None` for a header that is to be ignored. An empty range cannot be
/// met.
fn range_of(header: &str, size: u64) -> Option<Range<u64>> {
    match header.trim().strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then_some(first..last.saturating_add(1).min(size))
        }
    }
}

pub(super) fn answer(
    server: &Arc<Server>,
    feed: &Feed,
    path: &str,
    head: &Parts,
) -> Result<Response, Refusal> {
    let node = feed.find(path.as_bytes())?;
    let (content, bytes) = served(feed, &node)?.ok_or_else(|| no_entry(feed, "file", path))?;
    let (size, tag) = (content.size, format!("\"{}\"", tag_of(&content)));
    let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let asked = text(RANGE).filter(|_| text(IF_RANGE).is_none_or(|known| known == tag));
    let (status, range, part) = match asked.and_then(|header| range_of(header, size)) {
        None => (StatusCode::OK, 0..size, None),
        Some(range) if range.is_empty() => {
            let whole = [(CONTENT_RANGE, format!("bytes */{size}"))];
            return Ok((StatusCode::RANGE_NOT_SATISFIABLE, whole).into_response());
        }
        Some(range) => {
            let part = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            (StatusCode::PARTIAL_CONTENT, range, Some([(CONTENT_RANGE, part)]))
        }
    };
    let headers = [
        (CONTENT_LENGTH, (range.end - range.start).to_string()),
        (CONTENT_TYPE, "application/octet-stream".into()),
        (ACCEPT_RANGES, "bytes".into()),
        (ETAG, tag),
    ];
    if head.method == Method::HEAD {
        return Ok((status, headers, part, size_warning(size), Body::empty()).into_response());
    }
    if let Some(bytes) = bytes {
        let body = bytes[range.start as usize..range.end as usize].to_vec();
        return Ok((status, headers, part, Body::from(body)).into_response());
    }
    let file = feed.open(&node)?;
    let starts = range.clone().step_by(PIECE_BYTES as usize);
    let mut reads = starts.map(move |start| file.read(start, PIECE_BYTES.min(range.end - start)));
    // A failure at the start can still be told in words.
    let first = reads.next().transpose()?.map(Ok);
    let body = streamed(server, Route::Hub, |sink| {
        first
            .into_iter()
            .chain(reads)
            .try_for_each(|pieces| pieces?.into_iter().try_for_each(&mut *sink))
    });
    Ok((status, headers, part, body).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_hub_clients_refuse_has_a_warning_and_it_fits_in_a_header() {
        let headers = |size| (size_warning(size), ()).into_response().headers().clone();
        assert!(headers(50_000_000_000).is_empty());
        assert!(headers(50_000_000_001)["x-hf-warning"].to_str().unwrap().contains("`tender get`"));
    }
}
