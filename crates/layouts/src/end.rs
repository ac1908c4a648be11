//! Whether a file reaches the end that its format demands, whatever the file is called.

use std::io;

use serde::de::IgnoredAny;
use tender_codec::{Outline, ReadAt};

use crate::evidence::{blank_non_finite, is_whole_hdf5};
use crate::roles::has_extension;

/// A program writes this much text, or a counter this small, in one call, so a kill leaves all of it or none.
const TEXT_BYTES: u64 = 4096;
/// A file no larger than this is taken for a counter or a marker, not for training state.
pub const COUNTER_BYTES: u64 = 256;
const JSON_BYTES_MAX: u64 = 16 << 20;
const HEAD_BYTES: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Reached,
    Missing,
    /// The file's format does not show where it ends.
    Unknown,
}

/// What a file's first and last bytes show.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Content {
    pub end: End,
    pub is_text: bool,
    pub is_database: bool,
}

impl Content {
    pub fn of(path: &str, file: &dyn ReadAt) -> io::Result<Self> {
        let head = file.read_vec(0, file.size().min(HEAD_BYTES) as usize)?;
        let is_text = head.iter().all(|byte| *byte >= b' ' || byte.is_ascii_whitespace())
            && head.utf8_chunks().nth(1).is_none();
        let one_write = if is_text { TEXT_BYTES } else { COUNTER_BYTES };
        let end = match end_of(path, &head, file)? {
            End::Unknown if (1..=one_write).contains(&file.size()) => End::Reached,
            end => end,
        };
        Ok(Self { end, is_text, is_database: head.starts_with(b"SQLite format 3\0") })
    }
}

fn end_of(path: &str, head: &[u8], file: &dyn ReadAt) -> io::Result<End> {
    let reached_if = |is_whole| Ok(if is_whole { End::Reached } else { End::Missing });
    match head {
        [] if has_extension(
            path,
            &["json", "safetensors", "zip", "pkl", "pickle", "npy", "npz"],
        ) =>
        {
            Ok(End::Missing)
        }
        [b'P', b'K', 3, 4, ..] => reached_if(has_zip_directory(file)?),
        [b'G', b'G', b'U', b'F', ..] | [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            reached_if(Outline::of(file)?.format.is_some())
        }
        // An array of objects or records has no outline, and may still be whole.
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            let is_whole = Outline::of(file)?.format.is_some();
            let is_plain = ["'<f", "'<i", "'|u", "'|i"]
                .iter()
                .any(|kind| String::from_utf8_lossy(head).contains(&format!("'descr': {kind}")));
            if is_whole || is_plain { reached_if(is_whole) } else { Ok(End::Unknown) }
        }
        [0x89, b'H', b'D', b'F', ..] => reached_if(is_whole_hdf5(file)?),
        [0x80, 2..=5, ..] => end_of_pickle(path, file),
        [b'{' | b'[', ..] if has_extension(path, &["json"]) && file.size() <= JSON_BYTES_MAX => {
            let mut text = file.read_vec(0, file.size() as usize)?;
            blank_non_finite(&mut text);
            let mut values = serde_json::Deserializer::from_slice(&text).into_iter::<IgnoredAny>();
            match values.find_map(Result::err) {
                Some(error) if !error.is_eof() => Ok(End::Unknown),
                error => reached_if(error.is_none()),
            }
        }
        _ => Ok(End::Unknown),
    }
}

/// Whether a zip file ends in its closing record, which only the archive's comment may follow.
fn has_zip_directory(file: &dyn ReadAt) -> io::Result<bool> {
    const RECORD_BYTES: usize = 22;
    let length = file.size().min(RECORD_BYTES as u64 + u64::from(u16::MAX));
    let tail = file.read_vec(file.size() - length, length as usize)?;
    Ok(tail.windows(RECORD_BYTES).rev().enumerate().any(|(after, record)| {
        record.starts_with(b"PK\x05\x06")
            && usize::from(u16::from_le_bytes([record[20], record[21]])) == after
    }))
}

/// A pickle ends in `STOP`, after an opcode that finishes an object. Older `torch.save` files put raw
/// tensors after theirs, so only a file that is named as a pickle must end so.
fn end_of_pickle(path: &str, file: &dyn ReadAt) -> io::Result<End> {
    let length = file.size().min(6);
    Ok(match file.read_vec(file.size() - length, length as usize)?[..] {
        [.., 0x94 | b'e' | b'u' | b's' | b'b' | b'a' | b'R', b'.']
        | [.., b'q', _, b'.']
        | [b'r', _, _, _, _, b'.'] => End::Reached,
        [.., b'.'] => End::Unknown,
        _ if has_extension(path, &["pkl", "pickle", "pdparams", "pdopt"])
            && !is_older_torch(file)? =>
        {
            End::Missing
        }
        _ => End::Unknown,
    })
}

fn is_older_torch(file: &dyn ReadAt) -> io::Result<bool> {
    const MAGIC: &[u8] = b"\x80\x02\x8a\x0al\xfc\x9cF";
    Ok(file.read_vec(0, file.size().min(MAGIC.len() as u64) as usize)? == MAGIC)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(path: &str, parts: &[&[u8]]) -> End {
        Content::of(path, &parts.concat()).unwrap().end
    }

    #[test]
    fn a_file_that_is_cut_short_is_found_by_its_content() {
        let filler = &[7; 5000][..];
        let closing = &[&b"PK\x05\x06"[..], &[0; 18]].concat()[..];
        assert_eq!(end("agent.sav", &[b"PK\x03\x04", filler, closing]), End::Reached);
        assert_eq!(end("agent.sav", &[b"PK\x03\x04", filler]), End::Missing);
        assert_eq!(end("state.pkl", &[b"\x80\x04", filler, b"\x94."]), End::Reached);
        assert_eq!(end("state.pkl", &[b"\x80\x04", filler]), End::Missing);
        assert_eq!(end("state.json", &[br#"{"loss": NaN} {"loss": 1}"#]), End::Reached);
        assert_eq!(end("state.json", &[br#"{"loss": "#]), End::Missing);
    }

    #[test]
    fn a_format_that_shows_no_end_is_not_called_whole_or_cut() {
        assert_eq!(end("agent.msgpack", &[&[7; 3000]]), End::Unknown);
        assert_eq!(end("old.pkl", &[b"\x80\x02\x8a\x0al\xfc\x9cF", &[7; 5000]]), End::Unknown);
    }
}
