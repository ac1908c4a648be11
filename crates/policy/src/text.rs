//! Reading text files as editors and shells save them.

use std::fmt::Display;
use std::ops::Range;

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
        let cause = Vec::from_iter(error.message().split_whitespace()).join(" ");
        let mut cause = cause.replace("n field `", "n key `").replace("g field `", "g key `");
        let mut quoted = cause.split('`').skip(1).step_by(2);
        if let Some(key) = quoted.next().filter(|_| cause.starts_with("unknown key")) {
            cause = format!("{cause}{}", did_you_mean(key, quoted));
        }
        match error.span() {
            Some(span) => Invalid::at(text, span, cause),
            None => Invalid(cause),
        }
    })
}

impl Invalid {
    /// With the number and the text of the line where `span` starts.
    pub fn at(text: &str, span: Range<usize>, cause: impl Display) -> Self {
        let index = text.get(..span.start).unwrap_or_default().matches('\n').count();
        let line: String =
            text.lines().nth(index).unwrap_or_default().trim().chars().take(80).collect();
        let hint = match line.chars().find(|c| "“”‘’\u{a0}".contains(*c)) {
            Some('\u{a0}') => "; it has a no-break space, so retype its spaces",
            Some(_) => "; it has curly quotes, so retype them as \"",
            None => "",
        };
        Self(format!("line {} ({line}): {cause}{hint}", index + 1))
    }
}

/// The end of a message about a mistyped word. Empty if no known word is like it.
pub fn did_you_mean<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let typed = String::from_iter(typed.to_lowercase().chars().take(100));
    let scored =
        known.into_iter().map(|word| (strsim::osa_distance(&typed, &word.to_lowercase()), word));
    let nearest = scored
        .filter(|(edits, word)| *edits <= (word.len() / 3).max(1))
        .min_by_key(|(edits, _)| *edits);
    nearest.map(|(_, word)| format!("; did you mean `{word}`?")).unwrap_or_default()
}
