use std::net::{SocketAddr, TcpListener, ToSocketAddrs};

use anyhow::{Context as _, Result};
use serde_json::json;
use tender_web::Audience;

use super::Usage;
use crate::context::Context;
use crate::terminal::say;

const PORT: u16 = 7420;

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// HOST:PORT, or only one of them [default: 127.0.0.1:7420, or with a token 0.0.0.0:7420]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// What clients must show, as TENDER_ZONE_TOKEN or HF_TOKEN
    #[arg(long, env = "TENDER_ZONE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Without a token, answer every user of this machine, and not only you
    #[arg(long)]
    all_users: bool,
}

impl Serve {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let token = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(
                Usage("a token has only ASCII letters, digits and punctuation".into()).into()
            );
        }
        let address = self.address(if token.is_some() { "0.0.0.0" } else { "127.0.0.1" })?;
        if token.is_none() && !address.ip().is_loopback() {
            let cause = format!(
                "other machines could read the whole pool at {address}; set TENDER_ZONE_TOKEN first"
            );
            return Err(Usage(cause).into());
        }
        let audience = match token {
            Some(token) => Audience::Bearers(token.into()),
            None if self.all_users => Audience::LocalUsers,
            None if tender_web::can_tell_users() => Audience::Owner,
            None => {
                let cause = "this system does not say which user is asking; set TENDER_ZONE_TOKEN, or add --all-users";
                return Err(Usage(cause.into()).into());
            }
        };
        let pool = context.open_to_serve()?;
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let url = format!("http://{}", listener.local_addr()?);
        match context.json {
            true => say!("{}", json!({"url": url}))?,
            false => say!("serving {} at {url}", pool.location())?,
        }
        Ok(tender_web::serve(pool, listener, audience, super::report::live)?)
    }

    fn address(&self, host: &str) -> Result<SocketAddr, Usage> {
        let text = self.listen.as_deref().map_or(host, str::trim);
        let found = match text.trim_start_matches(':').parse::<u16>() {
            Ok(port) if !text.starts_with("::") => (host, port).to_socket_addrs(),
            _ => text.to_socket_addrs().or_else(|_| (text, PORT).to_socket_addrs()),
        };
        let found = found.ok().and_then(|mut found| found.next());
        found.ok_or_else(|| {
            Usage(format!("{text:?} is not an address; write one like 127.0.0.1:{PORT}"))
        })
    }
}
