//! What every command is given.

use std::ffi::OsString;
use std::ops::Deref;

use tender_client::{Client, Voice};

use crate::terminal;

pub(crate) struct Context {
    client: Client,
    pub(crate) json: bool,
}

impl Context {
    pub(crate) fn new(pool: Option<OsString>, json: bool) -> Self {
        Self {
            client: Client::new(pool, Voice { note: terminal::note, warn: terminal::warn }),
            json,
        }
    }
}

impl Deref for Context {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
