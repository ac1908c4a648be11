//! What a file or folder that someone stores by hand is, as a checkpoint.

use std::path::Path;

use tender_layouts::{Holds, Layouts, Verdict};
use tender_pool::{Checkpoint, Role};

use crate::listing::{Belief, Listing, opener};
use crate::scan::Scanner;
use crate::site::Site;

pub enum Described {
    /// A whole checkpoint, with its step.
    Whole(Option<u64>, Box<Checkpoint>),
    /// A torn checkpoint, with the reason.
    Torn(String),
}

/// Describes a file or folder as a checkpoint. `None` if no layout knows it.
pub fn describe(path: &Path, layouts: Layouts) -> Option<Described> {
    let path = path.canonicalize().ok()?;
    let (site, name) = (&Site::bare(path.parent()?.into(), layouts), path.file_name()?.to_str()?);
    let candidate =
        if path.is_dir() { Scanner::new(site).claim(name) } else { site.layouts.file(name) };
    let candidate = candidate.filter(|candidate| candidate.path == name)?;
    let listing = Listing::of(site, &candidate).ok()?;
    let open = &opener(&listing.root);
    match listing
        .show(&candidate, open, Belief::Nothing, |evidence| site.layouts.judge(evidence))
        .ok()?
    {
        Verdict::Whole(facts) => {
            Some(Described::Whole(facts.step, listing.record(&candidate, facts).into()))
        }
        Verdict::Torn(reason) => Some(Described::Torn(reason)),
        Verdict::Unrecognised => None,
    }
}

/// The role of the chunks of a file of the checkpoint at this path.
pub fn role_of(layouts: &Layouts, checkpoint: &str, file: &[u8]) -> Role {
    match layouts.holds(checkpoint, &String::from_utf8_lossy(file)) {
        Holds::Weights => Role::Weights,
        Holds::Optimizer => Role::Optimizer,
        Holds::Other => Role::Other,
    }
}
