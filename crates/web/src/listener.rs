//! Taking connections, with TLS or without.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The length of the queue of connections. A zone's nodes start together, each with dozens of
/// connections. One that waits for room in the usual queue of 128 can time out, and its client then
/// has the other servers fetch this one's share too.
const BACKLOG: i32 = 4096;
const HANDSHAKE_MAX: Duration = Duration::from_secs(10);

/// A server's certificate and key.
pub struct Tls(TlsAcceptor);

impl Tls {
    /// Reads the certificate and key from PEM files. The error is for the user.
    pub fn read(certificate: &Path, key: &Path) -> Result<Self, String> {
        let (certificate_name, key_name) = (certificate.display(), key.display());
        let chain: Vec<_> = CertificateDer::pem_file_iter(certificate)
            .and_then(Iterator::collect)
            .map_err(|error| format!("{certificate_name}: {error}"))?;
        if chain.is_empty() {
            return Err(format!("{certificate_name} has no certificate in PEM form"));
        }
        let key = PrivateKeyDer::from_pem_file(key).map_err(|error| {
            format!("{key_name} has no unencrypted private key in PEM form: {error}")
        })?;
        let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| {
                format!("{certificate_name} cannot be used with {key_name}: {error}")
            })?;
        Ok(Self(Arc::new(config).into()))
    }
}

pub(crate) trait Accepted: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Accepted for T {}

/// The caller's address, and the server's.
type Ends = Option<(SocketAddr, SocketAddr)>;

pub(crate) struct Listener {
    tcp: TcpListener,
    tls: Option<Tls>,
    /// The TLS handshakes under way. They run side by side, so that a silent caller holds up no
    /// other.
    handshakes: JoinSet<Option<(Box<dyn Accepted>, Ends)>>,
}

impl Listener {
    pub(crate) fn new(tcp: std::net::TcpListener, tls: Option<Tls>) -> io::Result<Self> {
        rustix::net::listen(&tcp, BACKLOG)?;
        tcp.set_nonblocking(true)?;
        Ok(Self { tcp: TcpListener::from_std(tcp)?, tls, handshakes: JoinSet::new() })
    }
}

async fn shake_hands(
    acceptor: TlsAcceptor,
    stream: TcpStream,
    ends: Ends,
) -> Option<(Box<dyn Accepted>, Ends)> {
    let stream = tokio::time::timeout(HANDSHAKE_MAX, acceptor.accept(stream)).await.ok()?.ok()?;
    Some((Box::new(stream), ends))
}

impl axum::serve::Listener for Listener {
    type Io = Box<dyn Accepted>;
    type Addr = Ends;

    async fn accept(&mut self) -> (Self::Io, Ends) {
        loop {
            tokio::select! {
                (stream, caller) = axum::serve::Listener::accept(&mut self.tcp) => {
                    let _ = stream.set_nodelay(true);
                    let ends = stream.local_addr().ok().map(|own| (caller, own));
                    let Some(Tls(acceptor)) = &self.tls else { return (Box::new(stream), ends) };
                    self.handshakes.spawn(shake_hands(acceptor.clone(), stream, ends));
                }
                Some(done) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = done {
                        return connection;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<Ends> {
        Ok(None)
    }
}
