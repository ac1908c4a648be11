use anyhow::Result;
use serde_json::json;
use tender_pool::{Ref, Selector};

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Tag {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
    /// Starts with a letter. A tag that another version of the name has is moved
    #[arg(value_parser = tag)]
    tag: String,
    /// Remove the tag from the name instead
    #[arg(long)]
    delete: bool,
}

fn tag(text: &str) -> tender_pool::Result<String> {
    tender_pool::check_tag(text.trim()).map(|()| text.trim().into())
}

impl Tag {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, name, tag) = (context.open()?, &self.reference.name, &self.tag);
        if self.delete && self.reference.selector != Selector::Newest {
            let (state, asked) = (pool.state(), &self.reference);
            let has_it = state.tags_of(&*state.resolve(asked)?).iter().any(|own| own == tag);
            anyhow::ensure!(
                has_it,
                "{asked} has no tag {tag:?}; `tender ls {name}` shows its tags"
            );
        }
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
