//! An adapter's config names its base model by a path on the machine that trained it. A client is
//! sent one that names the stored model instead.

use tender_codec::Hash;
use tender_layouts::{ADAPTER_CONFIG, with_base_model};
use tender_pool::{Feed, FileContent, Result, TreeNode};

const CONFIG_BYTES_MAX: u64 = 1 << 20;

/// A file as a client is to have it: with its bytes, if those are not the stored ones.
pub(super) fn served(
    feed: &Feed,
    node: &TreeNode,
) -> Result<Option<(FileContent, Option<Vec<u8>>)>> {
    let Some(file) = node.file() else { return Ok(None) };
    let state = feed.reader().state();
    let base =
        feed.version().adapts.clone().and_then(|base| Some(state.held_now(base)?.version.id()));
    let is_config = node.name() == ADAPTER_CONFIG.as_bytes() && file.size <= CONFIG_BYTES_MAX;
    if let Some(base) = base.filter(|_| is_config)
        && let Some(bytes) =
            with_base_model(&feed.open(node)?.read(0, file.size)?.concat(), &base.hub_id())
    {
        let mut content = file.clone();
        (content.size, content.digest) = (bytes.len() as u64, Hash::of(&bytes).prefix());
        return Ok(Some((content, Some(bytes))));
    }
    Ok(Some((file.clone(), None)))
}
