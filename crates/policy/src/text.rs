//! Reading text files as editors and shells save them.

use serde::de::DeserializeOwned;

/// Far above any file that a person writes, and small enough for one journal entry.
pub const TEXT_BYTES_MAX: usize = 1 << 20;

/// What is wrong with something that a user wrote, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Takes UTF-8 and UTF-16, with or without a byte order mark, and Windows-1252. Lines come out ending in `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, Invalid> {
    if bytes.len() > TEXT_BYTES_MAX {
        return Err(Invalid(format!("it is over the limit of {TEXT_BYTES_MAX} bytes")));
    }
    let guess = match bytes {
        [1..=255, 0, ..] => encoding_rs::UTF_16LE,
        [0, 1..=255, ..] => encoding_rs::UTF_16BE,
        _ if str::from_utf8(bytes).is_ok() => encoding_rs::UTF_8,
        _ => encoding_rs::WINDOWS_1252,
    };
    // A byte order mark overrides the guess.
    let (text, encoding, malformed) = guess.decode(bytes);
    if malformed || text.contains('\0') {
        return Err(Invalid(format!("it is not text in {}; save it as UTF-8", encoding.name())));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// An error is one line, which gives the line's number and quotes it.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, Invalid> {
    toml::from_str(text).map_err(|error| {
        let cause = error
            .message()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .replace("field", "key");
        let Some(before) = error.span().and_then(|span| text.get(..span.start)) else {
            return Invalid(cause);
        };
        let index = before.matches('\n').count();
        let line: String =
            text.lines().nth(index).unwrap_or_default().trim().chars().take(80).collect();
        let hint = match line.chars().find(|c| "“”‘’\u{a0}".contains(*c)) {
            Some('\u{a0}') => "; it has a no-break space, so retype its spaces",
            Some(_) => "; it has curly quotes, so retype them as \"",
            None => "",
        };
        Invalid(format!("line {} ({line}): {cause}{hint}", index + 1))
    })
}
