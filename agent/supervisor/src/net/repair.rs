//! Moves a TCP connection from a client's socket to one of ours, with the kernel's repair mode, so
//! that the server sees neither a reset nor a second connection.

use std::{
    io,
    net::{SocketAddr, TcpStream},
    os::fd::{AsFd, OwnedFd},
};

use bytemuck::Pod;
use libc::{
    TCP_QUEUE_SEQ, TCP_REPAIR, TCP_REPAIR_OPTIONS, TCP_REPAIR_QUEUE, TCP_REPAIR_WINDOW,
    TCP_TIMESTAMP,
};
use mcpward_os::sys::net::{option, set_option};
use rustix::net::{RecvFlags, sockopt};

const RECEIVE_QUEUE: i32 = 1;
const SEND_QUEUE: i32 = 2;
const OFF_WITHOUT_PROBE: i32 = -1;
const ESTABLISHED: u8 = 1;
const FIN_WAIT1: u8 = 4;
/// The states in which the client has shut its sending side: FIN_WAIT1, LAST_ACK and CLOSING.
const FIN_QUEUED: [u8; 3] = [FIN_WAIT1, 9, 11];

fn get<T: Pod>(socket: impl AsFd, name: i32) -> io::Result<T> {
    option(socket, libc::IPPROTO_TCP, name)
}

fn set<T: Pod>(socket: impl AsFd, name: i32, value: T) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_TCP, name, value)
}

pub struct Snapshot {
    /// What the socket was given and has not sent.
    pub unsent: Vec<u8>,
    /// The client has shut its sending side since.
    pub is_final: bool,
    /// `None` if the server has closed, or has yet to acknowledge something.
    connection: Option<Connection>,
}

struct Connection {
    ends: [SocketAddr; 2],
    /// The next sequence number in each queue.
    sequences: [(i32, u32); 2],
    /// Each a `tcp_repair_opt`, of which the first is repeated in place of those not in use.
    options: [[u32; 2]; 4],
    timestamp: u32,
    /// A `tcp_repair_window`.
    window: [u32; 5],
}

impl Snapshot {
    /// Every thread that holds the socket must be stopped: in repair mode, a write would be lost.
    /// `peer` is where its packets go, which a load balancer's hook may hide from `getpeername`.
    pub fn take(socket: &TcpStream, peer: SocketAddr) -> io::Result<Self> {
        set(socket, TCP_REPAIR, 1)?;
        let snapshot = Self::read(socket, peer);
        set(socket, TCP_REPAIR, OFF_WITHOUT_PROBE).and(snapshot)
    }

    fn read(socket: &TcpStream, peer: SocketAddr) -> io::Result<Self> {
        // A `tcp_info`.
        let info: [u32; 64] = get(socket, libc::TCP_INFO)?;
        let ([state, ..], [_, agreed, scales, _], unacknowledged, not_sent) =
            (info[0].to_ne_bytes(), info[1].to_ne_bytes(), info[6], info[36]);
        let is_final = FIN_QUEUED.contains(&state);
        let length = (not_sent as usize).saturating_sub(is_final.into());

        set(socket, TCP_REPAIR_QUEUE, RECEIVE_QUEUE)?;
        let received: u32 = get(socket, TCP_QUEUE_SEQ)?;
        set(socket, TCP_REPAIR_QUEUE, SEND_QUEUE)?;
        let sent = get::<u32>(socket, TCP_QUEUE_SEQ)?.wrapping_sub(not_sent);
        // The queue starts with what was sent and awaits acknowledgement.
        let mut queue = vec![0; length + sockopt::socket_send_buffer_size(socket)?];
        let end =
            rustix::net::recv(socket, &mut queue[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0;
        let start = end
            .checked_sub(length)
            .filter(|_| length > 0)
            .ok_or_else(|| io::Error::other("its connection has ended"))?;

        // TCP's own option numbers: segment size, window scale, selective acknowledgement, timestamps.
        let size = [2, get(socket, libc::TCP_MAXSEG)?];
        let if_agreed = |bit: u8, option| if agreed & bit == 0 { size } else { option };
        let scale = u32::from(scales & 15) | u32::from(scales >> 4) << 16;
        let local = socket.local_addr()?;
        let connection = Connection {
            ends: [SocketAddr::new(local.ip().to_canonical(), local.port()), peer],
            sequences: [(RECEIVE_QUEUE, received), (SEND_QUEUE, sent)],
            options: [size, if_agreed(4, [3, scale]), if_agreed(2, [4, 0]), if_agreed(1, [8, 0])],
            timestamp: get(socket, TCP_TIMESTAMP)?,
            window: get(socket, TCP_REPAIR_WINDOW)?,
        };
        let is_quiet = unacknowledged == 0 && matches!(state, ESTABLISHED | FIN_WAIT1);
        Ok(Self {
            unsent: queue[start..end].to_vec(),
            is_final,
            connection: is_quiet.then_some(connection),
        })
    }

    /// Returns `heir` if that now has the connection. Otherwise the server has been sent a reset.
    pub fn disconnect(
        &self,
        socket: &TcpStream,
        heir: Option<OwnedFd>,
    ) -> io::Result<Option<OwnedFd>> {
        let ready = self
            .connection
            .as_ref()
            .zip(heir)
            .filter(|(connection, heir)| connection.prepare(heir).is_ok());
        // In repair mode a socket leaves without a word.
        set(socket, TCP_REPAIR, if ready.is_some() { 1 } else { OFF_WITHOUT_PROBE })?;
        let left = rustix::net::connect_unspec(socket);
        let heir =
            ready.and_then(|(connection, heir)| connection.resume(&heir).ok().map(|()| heir));
        set(socket, TCP_REPAIR, OFF_WITHOUT_PROBE)?;
        Ok(left.map(|()| heir)?)
    }
}

impl Connection {
    fn prepare(&self, heir: &OwnedFd) -> io::Result<()> {
        set(heir, TCP_REPAIR, 1)?;
        for (queue, sequence) in self.sequences {
            set(heir, TCP_REPAIR_QUEUE, queue)?;
            set(heir, TCP_QUEUE_SEQ, sequence)?;
        }
        Ok(rustix::net::bind(heir, &self.ends[0])?)
    }

    fn resume(&self, heir: &OwnedFd) -> io::Result<()> {
        rustix::net::connect(heir, &self.ends[1])?;
        set(heir, TCP_REPAIR_OPTIONS, self.options)?;
        set(heir, TCP_TIMESTAMP, self.timestamp)?;
        set(heir, TCP_REPAIR_WINDOW, self.window)?;
        set(heir, TCP_REPAIR, OFF_WITHOUT_PROBE)
    }
}

/// Binds to an address that any number of other sockets have, or listen on. Repair mode skips those checks.
pub fn bind_regardless(socket: &OwnedFd, address: SocketAddr) -> io::Result<()> {
    set(socket, TCP_REPAIR, 1)?;
    rustix::net::bind(socket, &address)?;
    set(socket, TCP_REPAIR, OFF_WITHOUT_PROBE)
}

/// Makes a client's `connect` to `own` fail with `ECONNREFUSED`. Only a reset that acknowledges its SYN does
/// that, so `next` is the sequence number after that SYN.
pub fn refuse(socket: OwnedFd, own: SocketAddr, client: SocketAddr, next: u32) -> io::Result<()> {
    set(&socket, TCP_REPAIR, 1)?;
    set(&socket, TCP_REPAIR_QUEUE, RECEIVE_QUEUE)?;
    set(&socket, TCP_QUEUE_SEQ, next)?;
    rustix::net::bind(&socket, &own)?;
    rustix::net::connect(&socket, &client)?;
    set(&socket, TCP_REPAIR, OFF_WITHOUT_PROBE)?;
    Ok(sockopt::set_socket_linger(&socket, Some(std::time::Duration::ZERO))?)
}
