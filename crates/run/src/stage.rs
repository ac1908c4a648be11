//! What stays the same from a launch to its end.

use tender_checkpoints::Site;
use tender_pool::Pool;

use crate::launch::Launch;
use crate::observer::Observer;

#[derive(Clone, Copy)]
pub(crate) struct Stage<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) launch: &'a Launch,
    pub(crate) site: &'a Site,
    pub(crate) observer: &'a dyn Observer,
}
