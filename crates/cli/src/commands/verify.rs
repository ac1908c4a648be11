//! `tender verify`: check what is stored, and repair what can be repaired.

use anyhow::{Result, bail};
use tender_pool::{Ref, Selector, Verification};

use crate::context::Context;
use crate::terminal::{self, Bar, say, units};

#[derive(clap::Args)]
pub(crate) struct Verify {
    /// One version, or every version of a name [default: the journal and every version]
    #[arg(value_name = "REF")]
    reference: Option<Ref>,
    /// Also read every byte, and match it against its hash
    #[arg(long)]
    deep: bool,
}

impl Verify {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let state = pool.state();
        let only = match &self.reference {
            None => None,
            Some(Ref { name, selector: Selector::Newest }) => {
                Some(state.history(name)?.live().cloned().collect())
            }
            Some(reference) => Some(vec![state.resolve(reference)?]),
        };
        drop(state);
        let found = pool.verify(only, self.deep, &Bar::new("verifying").progress)?;
        if context.json { terminal::json(&found) } else { self.print(&found) }?;
        match found.damaged.len() {
            _ if found.is_sound() => Ok(()),
            0 => bail!("the pool has {}", units::count(found.problems.len(), "problem")),
            count => bail!(
                "{} damaged; `put` the same data again to heal, or `get --skip-damaged` to take the rest",
                units::count(count, "version")
            ),
        }
    }

    fn print(&self, found: &Verification) -> Result<()> {
        found.repaired.iter().try_for_each(|key| say!("repaired {key}"))?;
        found.problems.iter().try_for_each(|problem| say!("problem: {problem}"))?;
        for damaged in &found.damaged {
            damaged.files.iter().try_for_each(|file| {
                say!("damaged: {} {}: {}", damaged.version, file.path, file.cause)
            })?;
        }
        let depth = if self.deep {
            format!("reading {}", units::bytes(found.read_bytes))
        } else {
            "structure only".into()
        };
        if found.archived_bytes > 0 {
            say!(
                "not read: {} in an archive; `tender thaw` a version to check its bytes",
                units::bytes(found.archived_bytes)
            )?;
        }
        say!(
            "checked {}, {depth}: {}",
            units::count(found.versions, "version"),
            if found.is_sound() { "all sound" } else { "not sound" }
        )
    }
}
