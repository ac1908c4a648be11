//! Reading text files as editors and shells save them.

use std::fmt::Display;
use std::io::Read;
use std::ops::Range;

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;

/// The largest text file accepted: far above any that a person writes, and small enough for one
/// journal entry.
const TEXT_BYTES_MAX: u64 = 1 << 20;

/// What is wrong with something that a user wrote, and where.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Decodes text to UTF-8, from the encoding that its byte order mark names, or else from the one
/// given. With neither, its bytes pass as they are, since a path in a listing may be any bytes.
pub fn decoded(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

/// Reads a file that a person wrote. Lines come out ending in `\n`. What follows a `#` may be in
/// any encoding.
pub fn read_typed(file: impl Read) -> Result<String, Invalid> {
    let mut bytes = Vec::new();
    let mut text = decoded(file, None).take(TEXT_BYTES_MAX + 1);
    if text.read_to_end(&mut bytes).map_err(|error| Invalid(error.to_string()))? as u64
        > TEXT_BYTES_MAX
    {
        return Err(Invalid(format!("it is over the limit of {TEXT_BYTES_MAX} bytes")));
    }
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");
    let is_garbled = |line: &str| {
        line.contains('\0')
            || line.chars().take_while(|c| *c != '#').any(|c| c == char::REPLACEMENT_CHARACTER)
    };
    match text.lines().position(is_garbled) {
        Some(at) => {
            Err(Invalid(format!("line {} is not UTF-8 text; save the file as UTF-8", at + 1)))
        }
        None => Ok(text),
    }
}

/// Parses TOML. An error is one line, which gives the line's number and quotes it.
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
    /// An error with the number and the text of the line where `span` starts.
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
