//! Which user of this machine is at the other end of a loopback connection, as `/proc` tells it.

use std::fs;
use std::net::{IpAddr, SocketAddr};

/// How many times to read the socket tables. A table is read in pieces, and one that changes
/// meanwhile may leave a socket out.
const READS: usize = 3;

/// Whether [`user_at`] can know.
pub fn can_tell_users() -> bool {
    fs::metadata("/proc/net/tcp").is_ok()
}

/// The user whose socket at `peer` is connected to `server`.
pub(crate) fn user_at(peer: SocketAddr, server: SocketAddr) -> Option<u32> {
    let tables = (0..READS).flat_map(|_| ["/proc/net/tcp", "/proc/net/tcp6"]);
    tables
        .filter_map(|table| fs::read_to_string(table).ok())
        .find_map(|table| user_in(&table, peer, server))
}

fn user_in(table: &str, peer: SocketAddr, server: SocketAddr) -> Option<u32> {
    let plain = |address: SocketAddr| Some((address.ip().to_canonical(), address.port()));
    table.lines().find_map(|line| {
        let [_, local, remote, _, _, _, _, user, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        // A socket that has been closed has no inode, and shows as root's.
        let is_it =
            inode != "0" && address(local) == plain(peer) && address(remote) == plain(server);
        user.parse().ok().filter(|_| is_it)
    })
}

/// Parses an address in `/proc`. The kernel prints each 32 bits of an address as a number in the
/// machine's own byte order.
fn address(text: &str) -> Option<(IpAddr, u16)> {
    let (host, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(host.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let host = match host.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(
            <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].as_flattened()).ok()?,
        ),
    };
    Some((host.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_is_its_users_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let client = TcpStream::connect(server).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(user_at(peer, server), Some(rustix::process::geteuid().as_raw()));
        drop(client);
        assert_eq!(user_at(peer, server), None);
    }
}
