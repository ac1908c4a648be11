//! A job that is a part of a Python process which is running already: `with tender.run(...)`.
//!
//! That process starts `tender run`, whose child then only stands in for the job. It writes the job's
//! variables to its standard output, as a line of JSON, and exits with the status that it is sent as
//! one byte. If its input ends first, the Python process has been killed, and it kills itself.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::AtomicBool;

use super::PASSED_ON;

const NAME: &str = "job-stand-in";

pub(super) fn command(variables: &[(&str, OsString)]) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).args(variables.iter().map(|(name, _)| name));
    command
}

/// Serves as a stand-in and returns a status, if this process was started as one. Call it early in
/// `main`.
pub fn serve_if_stand_in() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|name| name == NAME)?;
    // The job gets its own signals, and may go on to save.
    for signal in PASSED_ON {
        _ = signal_hook::flag::register(signal, std::sync::Arc::new(AtomicBool::new(false)));
    }
    let variable = |name: OsString| {
        Some((name.to_str()?.to_owned(), std::env::var_os(&name)?.into_encoded_bytes()))
    };
    let line = serde_json::to_string(&BTreeMap::from_iter(arguments.filter_map(variable)))
        .unwrap_or_default();
    let mut status = [1];
    if writeln!(io::stdout(), "{line}").and_then(|()| io::stdin().read_exact(&mut status)).is_err()
    {
        _ = signal_hook::low_level::raise(signal_hook::consts::SIGKILL);
    }
    Some(status[0].into())
}
