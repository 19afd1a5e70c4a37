//! Points a client's own socket at the relay. It stays the same open file, so nothing that
//! watches it needs repair.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use mcpward_os::sys::net::set_option;
use rustix::{event::PollFlags, fs::OFlags, io::Errno};

use super::{repair::Snapshot, route::Route, wait_for};

const PATIENCE: Duration = Duration::from_secs(2);

/// Takes the socket off its connection and connects it to `listener`. Returns the other end of
/// that, and `heir` if it could carry the old connection on.
pub fn reconnect(
    socket: &TcpStream,
    listener: &TcpListener,
    snapshot: &Snapshot,
    heir: Option<OwnedFd>,
    route: &mut Route,
) -> io::Result<(TcpStream, Option<OwnedFd>)> {
    let mut relay = listener.local_addr()?;
    if let (SocketAddr::V6(_), SocketAddr::V4(address)) = (socket.local_addr()?, relay) {
        relay.set_ip(address.ip().to_ipv6_mapped().into());
    }
    let was_blocking = !rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK);
    let heir = snapshot.disconnect(socket, heir)?;
    // An address that outlasts the connection is one that the client chose.
    route.source = Some(socket.local_addr()?.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
    if route.origin.device != 0 {
        set_option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, 0)?;
    }
    socket.take_error()?;
    socket.set_nonblocking(true)?;
    let accepted = connect(socket, relay, listener);
    socket.set_nonblocking(!was_blocking)?;
    if snapshot.is_final {
        socket.shutdown(Shutdown::Write)?;
    }
    Ok((accepted?, heir))
}

fn connect(socket: &TcpStream, relay: SocketAddr, listener: &TcpListener) -> io::Result<TcpStream> {
    let unreachable = || io::Error::other("its network namespace does not let it reach loopback");
    // The second call finishes what the first began.
    let connected = match rustix::net::connect(socket, &relay) {
        Err(Errno::INPROGRESS) if wait_for(socket, PollFlags::OUT, PATIENCE) => {
            rustix::net::connect(socket, &relay)
        }
        result => result,
    };
    connected.map_err(|_| unreachable())?;
    let (own, start) = (socket.local_addr()?, Instant::now());
    while wait_for(listener, PollFlags::IN, PATIENCE.saturating_sub(start.elapsed())) {
        let (stream, peer) = listener.accept()?;
        // Anyone else who found the port is turned away.
        if (peer.ip(), peer.port()) == (own.ip().to_canonical(), own.port()) {
            return Ok(stream);
        }
    }
    Err(unreachable())
}
