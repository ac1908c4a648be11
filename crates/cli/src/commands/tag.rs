use anyhow::Result;
use serde_json::json;
use tender_pool::Ref;

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Tag {
    #[arg(value_name = "REF")]
    reference: Ref,
    /// Starts with a letter. A tag that another version of the name has is moved
    tag: String,
    /// Remove the tag from the name instead
    #[arg(long)]
    delete: bool,
}

impl Tag {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, name, tag) = (context.open()?, &self.reference.name, self.tag.trim());
        let tagged = match self.delete {
            true => pool.untag(name, tag).map(|()| None),
            false => pool.tag(&self.reference, tag).map(|version| Some(version.to_string())),
        }?;
        match tagged {
            _ if context.json => terminal::json(&json!({"tag": tag, "ref": tagged})),
            Some(version) => say!("{name}@{tag} is {version}"),
            None => say!("removed the tag {name}@{tag}"),
        }
    }
}
