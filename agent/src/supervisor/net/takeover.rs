//! Points a client's own socket at the relay. It stays the same open file, so nothing that
//! watches it needs repair.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use rustix::{
    event::PollFlags,
    fs::OFlags,
    io::Errno,
    net::{RecvFlags, sockopt},
};

use super::{route::Route, wait_for};
use crate::sys::net::{option, set_option};

const PATIENCE: Duration = Duration::from_secs(2);

/// What a socket was given and has not sent.
pub struct Unsent {
    pub bytes: Vec<u8>,
    /// The client has shut its sending side since.
    is_final: bool,
}

/// Every thread that holds the socket must be stopped: in repair mode, a write would be lost.
pub fn unsent(socket: &TcpStream) -> io::Result<Unsent> {
    const SEND_QUEUE: i32 = 2;
    const OFF_WITHOUT_PROBE: i32 = -1;
    // FIN_WAIT1, LAST_ACK and CLOSING.
    const FIN_QUEUED: [u8; 3] = [4, 9, 11];
    // A `tcp_info`, in which `tcpi_state` is first and `tcpi_notsent_bytes` is word 36.
    let info: [u32; 64] = option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    let is_final = FIN_QUEUED.contains(&info[0].to_ne_bytes()[0]);
    let length = (info[36] as usize).saturating_sub(is_final.into());

    // The queue starts with what was sent and awaits acknowledgement.
    let mut queue = vec![0; length + sockopt::socket_send_buffer_size(socket)?];
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_REPAIR, 1)?;
    let peeked = set_option(socket, libc::IPPROTO_TCP, libc::TCP_REPAIR_QUEUE, SEND_QUEUE)
        .and_then(|()| {
            Ok(rustix::net::recv(socket, &mut queue[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0)
        });
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_REPAIR, OFF_WITHOUT_PROBE)?;
    let end = peeked?;
    let start = end
        .checked_sub(length)
        .filter(|_| length > 0)
        .ok_or_else(|| io::Error::other("its connection has ended"))?;
    Ok(Unsent { bytes: queue[start..end].to_vec(), is_final })
}

/// Ends the socket's connection and makes one to `listener`. Returns the other end of that.
pub fn reconnect(
    socket: &TcpStream,
    listener: &TcpListener,
    unsent: &Unsent,
    route: &mut Route,
) -> io::Result<TcpStream> {
    let mut relay = listener.local_addr()?;
    if let (SocketAddr::V6(_), SocketAddr::V4(address)) = (socket.local_addr()?, relay) {
        relay.set_ip(address.ip().to_ipv6_mapped().into());
    }
    let was_blocking = !rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK);
    rustix::net::connect_unspec(socket)?;
    // An address that outlasts the connection is one that the client chose.
    route.source = Some(socket.local_addr()?.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
    if route.origin.device != 0 {
        set_option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, 0)?;
    }
    socket.take_error()?;
    socket.set_nonblocking(true)?;
    let accepted = connect(socket, relay, listener);
    socket.set_nonblocking(!was_blocking)?;
    if unsent.is_final {
        socket.shutdown(Shutdown::Write)?;
    }
    accepted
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
