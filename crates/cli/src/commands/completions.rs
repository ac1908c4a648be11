//! `tender completions`: print completions for a shell.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Arguments, terminal};

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell that will load them
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(super) fn execute(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "tender", &mut script);
        terminal::print(&String::from_utf8(script)?)
    }
}
