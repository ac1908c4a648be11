//! `tender tag`: add or remove a version's tag.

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
        let tagged = if self.delete {
            tender_client::untag(&pool, &self.reference, tag).map(|()| None)
        } else {
            tender_client::tag(&pool, &self.reference, tag).map(Some)
        }?;
        let is_of_many = matches!(self.reference.selector, Selector::BestBelow(_));
        let name = tagged.as_ref().filter(|_| is_of_many).map_or(name, |version| &version.name);
        let tagged = tagged.as_ref().map(ToString::to_string);
        match tagged {
            _ if context.json => terminal::json(&json!({"tag": tag, "ref": tagged})),
            Some(version) => say!("{name}@{tag} is {version}"),
            None => say!("removed the tag {name}@{tag}"),
        }
    }
}
