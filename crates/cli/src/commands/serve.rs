//! `tender serve`: serve the pool to other machines and Hugging Face clients.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use serde_json::json;
use tender_lifecycle::{Books, MonthlySpend};
use tender_pool::Name;
use tender_web::{Audience, Gauge, Reporter, Tls};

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
    /// Speak HTTPS, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key, as a PEM file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Do not serve: print a token that opens only the names under PREFIX, on every server that has this token
    #[arg(long, value_name = "PREFIX", value_parser = prefix, conflicts_with_all = ["listen", "all_users", "tls_cert"])]
    token_for: Option<Name>,
}

fn prefix(text: &str) -> tender_pool::Result<Name> {
    text.trim().trim_end_matches('/').parse()
}

impl Serve {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let token = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(
                Usage("a token has only ASCII letters, digits and punctuation".into()).into()
            );
        }
        if let Some(prefix) = &self.token_for {
            let missing =
                || Usage("--token-for needs the servers' own token; set TENDER_ZONE_TOKEN".into());
            let limited = tender_web::limited_token(token.ok_or_else(missing)?, prefix);
            return if context.json {
                say!("{}", json!({"token": limited}))
            } else {
                say!("{limited}")
            };
        }
        let files = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        let tls = files
            .map(|(certificate, key)| Tls::read(certificate, key))
            .transpose()
            .map_err(Usage)?;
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
        let url = format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        );
        if context.json {
            say!("{}", json!({"url": url}))?
        } else {
            say!("serving {} at {url}", pool.location())?
        }
        Ok(tender_web::serve(
            pool,
            listener,
            tls,
            audience,
            Reporter { page: super::report::live, gauges },
        )?)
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

/// This month's gauges, for the pool and for each team. The teams' gauges have their own names, so
/// that a sum counts nothing twice.
fn gauges(pool: &tender_pool::Pool) -> tender_pool::Result<Vec<Gauge>> {
    let books = Books::open(pool)?;
    let all = books.monthly_spend(books.this_month());
    let pair =
        |names: [&'static str; 2], help, of: fn(&MonthlySpend) -> Option<tender_cost::Money>| {
            [false, true].map(|is_team| {
                let own = all.iter().filter(|own| own.team.is_some() == is_team);
                let samples = own.filter_map(|own| Some((own.team.clone(), of(own)?.as_f64())));
                Gauge { name: names[usize::from(is_team)], help, samples: samples.collect() }
            })
        };
    let pairs = [
        pair(["spent_usd", "team_spent_usd"], "Spent on storage this month.", |own| {
            Some(own.spending.spent)
        }),
        pair(
            ["forecast_usd", "team_forecast_usd"],
            "Where this month's spend is on course to end.",
            |own| Some(own.spending.forecast),
        ),
        pair(["budget_usd", "team_budget_usd"], "This month's budget.", |own| own.budget),
    ];
    Ok(pairs.into_iter().flatten().filter(|gauge| !gauge.samples.is_empty()).collect())
}
