//! The client of a zone's servers: which there are, which are up, and asking one.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Read;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::blocking::Client;

use crate::location::Endpoint;
use crate::web::{self, Authorities};
use crate::{Error, ErrorKind, Result};

/// How long a server that has failed is left alone, and how long a name's addresses are believed.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);
const CA_VARIABLE: &str = "TENDER_ZONE_CA";

pub struct Zone {
    endpoints: Vec<Endpoint>,
    access: Arc<Access>,
    found: Mutex<ResolvedServers>,
}

#[derive(Default)]
struct ResolvedServers {
    /// The servers of each endpoint.
    servers: Vec<Vec<Arc<ZoneServer>>>,
    looked_up: Option<Instant>,
}

struct Access {
    token: Option<String>,
    authorities: Authorities,
}

pub struct ZoneServer {
    endpoint: Endpoint,
    /// The server's address. Set if the endpoint's name has other addresses too.
    address: Option<SocketAddr>,
    id: String,
    access: Arc<Access>,
    client: OnceLock<std::result::Result<Client, String>>,
    failed: Mutex<Option<Instant>>,
}

impl Zone {
    pub const ROUTE: &str = "/-/chunks/2";

    /// A client for a zone. `urls` are joined by commas. `ca` is the PEM file of a private
    /// certificate authority.
    pub fn new(urls: &str, token: Option<String>, ca: Option<&Path>) -> Result<Self> {
        let listed = urls.split(',').map(str::trim).filter(|url| !url.is_empty());
        let endpoints = listed.map(Endpoint::parse).collect::<Result<Vec<_>>>()?;
        if endpoints.is_empty() {
            let cause = "a zone looks like http://cache-1:7420,http://cache-2:7420";
            return Err(Error::new(ErrorKind::Invalid, format_args!("'{urls}'"), cause));
        }
        let authorities = ca.map(|path| Authorities::read(CA_VARIABLE, path)).transpose()?;
        let access = Arc::new(Access { token, authorities: authorities.unwrap_or_default() });
        Ok(Self { endpoints, access, found: Mutex::default() })
    }

    /// The same zone, with no memory of its servers' failures.
    pub fn afresh(&self) -> Self {
        Self {
            endpoints: self.endpoints.clone(),
            access: self.access.clone(),
            found: Mutex::default(),
        }
    }

    /// The servers that have not failed lately.
    pub fn servers(&self) -> Vec<Arc<ZoneServer>> {
        let ResolvedServers { servers, looked_up } = &mut *self.found.lock();
        if looked_up.is_none_or(|then| then.elapsed() > ASK_AGAIN_AFTER) {
            servers.resize(self.endpoints.len(), Vec::new());
            for (endpoint, known) in self.endpoints.iter().zip(servers.iter_mut()) {
                *known = self.servers_at(endpoint, addresses_of(endpoint), known);
            }
            *looked_up = Some(Instant::now());
        }
        servers.iter().flatten().filter(|server| server.is_up()).cloned().collect()
    }

    /// The servers at an endpoint. Any that are `known` already are kept, with their connections
    /// and failures.
    fn servers_at(
        &self,
        endpoint: &Endpoint,
        addresses: Vec<SocketAddr>,
        known: &[Arc<ZoneServer>],
    ) -> Vec<Arc<ZoneServer>> {
        if addresses.is_empty() && !known.is_empty() {
            return known.to_vec();
        }
        // A machine often has an address of each family, so only one family counts.
        let (v4, v6): (BTreeSet<_>, _) = addresses.into_iter().partition(SocketAddr::is_ipv4);
        let addresses = match if v4.is_empty() { v6 } else { v4 } {
            several if several.len() > 1 => Vec::from_iter(several.into_iter().map(Some)),
            _ => vec![None],
        };
        let server = |address: Option<SocketAddr>| {
            let old = known.iter().find(|server| server.address == address).cloned();
            old.unwrap_or_else(|| {
                Arc::new(ZoneServer {
                    id: address.map_or_else(|| endpoint.host_and_port(), |own| own.to_string()),
                    endpoint: endpoint.clone(),
                    address,
                    access: self.access.clone(),
                    client: OnceLock::new(),
                    failed: Mutex::default(),
                })
            })
        };
        addresses.into_iter().map(server).collect()
    }
}

fn addresses_of(endpoint: &Endpoint) -> Vec<SocketAddr> {
    endpoint.host_and_port().to_socket_addrs().map(Iterator::collect).unwrap_or_default()
}

impl ZoneServer {
    /// The id that every client knows the server by.
    pub fn id(&self) -> &str {
        &self.id
    }

    fn is_up(&self) -> bool {
        self.failed.lock().is_none_or(|failed| failed.elapsed() > ASK_AGAIN_AFTER)
    }

    /// Marks the server as failed, and returns whether this is its first failure.
    pub fn set_aside(&self) -> bool {
        self.failed.lock().replace(Instant::now()).is_none()
    }

    fn connect(&self) -> std::result::Result<Client, String> {
        let mut builder = web::client().no_proxy();
        if let Some((name, address)) = self.endpoint.domain().zip(self.address) {
            builder = builder.resolve(name, address);
        }
        builder = if self.endpoint.is_encrypted() {
            builder.tls_certs_merge(self.access.authorities.certificates())
        } else {
            builder.tls_certs_only([])
        };
        builder.build().map_err(web::cause_of)
    }

    /// The reply as it arrives, or the cause of there being none. It is not retried: another server, or the pool, is the retry.
    pub fn ask(&self, body: Vec<u8>) -> std::result::Result<impl Read + use<>, String> {
        let client = self.client.get_or_init(|| self.connect()).as_ref()?;
        let mut request =
            client.post(format!("{}{}", self.endpoint.as_str(), Zone::ROUTE)).body(body);
        if let Some(token) = &self.access.token {
            request = request.bearer_auth(token);
        }
        let reply = request.send().map_err(|error| {
            if web::is_distrust(&error) {
                web::explain_distrust(&web::cause_of(error), CA_VARIABLE)
            } else {
                web::cause_of(error)
            }
        })?;
        match reply.status().as_u16() {
            200 => Ok(reply),
            401 => Err("it refused the token; check TENDER_ZONE_TOKEN".into()),
            status => {
                let mut said = String::new();
                let _ = reply.take(300).read_to_string(&mut said);
                Err(format!("it answered {status}: {}", said.trim()))
            }
        }
    }
}

impl fmt::Display for ZoneServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.endpoint.as_str())?;
        self.address.iter().try_for_each(|address| write!(f, " at {}", address.ip()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_server_for_each_address_of_one_family() -> Result<()> {
        let zone = Zone::new(" http://cache:7420 ,", None, None)?;
        let at = |addresses: &[&str], known: &[Arc<ZoneServer>]| {
            let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
            zone.servers_at(&zone.endpoints[0], addresses, known)
        };
        let ids =
            |servers: &[Arc<ZoneServer>]| Vec::from_iter(servers.iter().map(|own| own.id.clone()));
        assert_eq!(ids(&at(&["[::1]:7420", "127.0.0.1:7420"], &[])), ["cache:7420"]);
        assert_eq!(ids(&at(&[], &[])), ["cache:7420"]);

        let two = at(&["10.0.0.2:7420", "[fd00::1]:7420", "10.0.0.1:7420"], &[]);
        assert_eq!(ids(&two), ["10.0.0.1:7420", "10.0.0.2:7420"]);
        assert_eq!(ids(&at(&[], &two)), ids(&two), "a failed lookup changes nothing");
        two[1].set_aside();
        let later = at(&["10.0.0.2:7420", "10.0.0.3:7420"], &two);
        assert_eq!(Vec::from_iter(later.iter().map(|server| server.is_up())), [false, true]);
        Ok(())
    }
}
