//! Writing to the terminal. A closed stream is never a panic.

mod bar;
mod sheet;
mod table;

use std::io::{self, BufWriter, Write};

pub(crate) use bar::Bar;
use serde::Serialize;
pub(crate) use sheet::{Cell, Sheet};
pub(crate) use table::TextTable;
pub(crate) use tender_client::units;
use tender_pool::show_path;

/// Prints a line of a command's result.
macro_rules! say {
    ($($part:tt)*) => {
        $crate::terminal::print(&format!("{}\n", format_args!($($part)*)))
    };
}
pub(crate) use say;

/// Prints to stdout. A reader that has gone changes neither what a command does nor its exit
/// status.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub(crate) fn json(value: &impl Serialize) -> anyhow::Result<()> {
    print(&pretty(value)?)
}

pub(crate) fn pretty(value: &impl Serialize) -> anyhow::Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

pub(crate) fn note(message: &str) {
    // Messages quote names that others chose, which must not steer the terminal.
    aside(&format!("tender: {}\n", show_path(message.as_bytes())));
}

pub(crate) fn warn(message: &str) {
    note(&format!("warning: {message}"));
}

pub(crate) fn fail(error: &anyhow::Error) {
    note(&format!("error: {error:#}"));
}

/// Writes to stderr in one piece, so that a job's lines do not cut into it.
pub(crate) fn aside(text: &str) {
    bar::suspend(|| _ = io::stderr().write_all(text.as_bytes()));
}

/// Prints a listing that may be too long to hold: as lines, or as one JSON array.
pub(crate) struct StreamPrinter {
    out: BufWriter<io::Stdout>,
    as_json: bool,
    rows: u64,
}

impl StreamPrinter {
    pub(crate) fn new(as_json: bool) -> Self {
        Self { out: BufWriter::new(io::stdout()), as_json, rows: 0 }
    }

    pub(crate) fn row(
        &mut self,
        line: impl FnOnce() -> String,
        value: impl FnOnce() -> serde_json::Value,
    ) -> io::Result<()> {
        self.rows += 1;
        match (self.as_json, self.rows) {
            (false, _) => writeln!(self.out, "{}", line()),
            (true, 1) => write!(self.out, "[\n  {}", value()),
            (true, _) => write!(self.out, ",\n  {}", value()),
        }
    }

    pub(crate) fn finish(mut self) -> anyhow::Result<()> {
        if self.as_json {
            writeln!(self.out, "{}]", if self.rows == 0 { "[" } else { "\n" })?;
        }
        Ok(self.out.flush()?)
    }
}

/// Adds `key` to a JSON object. Bytes that are not UTF-8 are escaped there, and given exactly in `KEY_hex`.
pub(crate) fn with_path(
    mut object: serde_json::Value,
    key: &str,
    path: &[u8],
) -> serde_json::Value {
    match str::from_utf8(path) {
        Ok(text) => object[key] = text.into(),
        Err(_) => {
            object[key] = show_path(path).into();
            object[format!("{key}_hex")] =
                path.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into();
        }
    }
    object
}

/// Quotes text as one word of a shell command that the user is to paste.
pub(crate) fn for_shell(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "@/._-+:=,".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
