//! Keras 3: a `.keras` or `.weights.h5` file written in place, or the folder of `BackupAndRestore`.

use serde::Deserialize;

use super::Layout;
use crate::evidence::Judged;
use crate::names::{is_temporary, name_of, step_in};
use crate::{Certainty, Evidence, Facts, Form};

pub(super) const LAYOUT: Layout = Layout {
    name: "keras",
    tells: |_, name| name == BACKUP,
    recognises: |evidence| {
        evidence
            .has(|path| path == BACKUP || evidence.candidate.form == Form::File && is_model(path))
    },
    judge,
};

const BACKUP: &str = "latest.weights.h5";
const PROGRESS: &str = "training_metadata.json";

#[derive(Deserialize)]
struct Progress {
    epoch: u64,
}

pub(super) fn is_model(path: &str) -> bool {
    (path.ends_with(".keras") || path.ends_with(".weights.h5")) && !is_temporary(name_of(path))
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    let name = evidence.name();
    let mut step = step_in(name.strip_suffix(".h5").unwrap_or(name));
    if evidence.candidate.form == Form::Folder {
        let marker = evidence.need(PROGRESS)?;
        // The `.bkp` copies are made as the next save begins.
        evidence.need_before(marker, |path| path.starts_with(BACKUP) || path.ends_with(".bkp"))?;
        step = Some(evidence.json::<Progress>(marker)?.epoch);
    }
    evidence.need_intact()?;
    Ok(Facts {
        certainty: Certainty::Proven,
        step,
        resumable: !name.ends_with(".weights.h5"),
        ..Facts::default()
    })
}
