//! A connection that the connect gate has sent to the relay, and whose SYN the probes withhold.
//!
//! The real server is dialled first, so that the client's `connect` succeeds, fails or waits as it would
//! have. A client that tries several addresses in turn depends on that. Then the supervisor connects to the
//! client's own socket, which TCP takes for a simultaneous open (RFC 9293, section 3.5).

use std::{
    collections::{HashMap, HashSet},
    io,
    net::{SocketAddr, TcpStream},
    os::fd::OwnedFd,
    sync::Mutex,
    time::{Duration, Instant},
};

use mcpward_common::flow::{Endpoint, Origin, RELAY_PORT, Withheld, stage};
use mcpward_os::{lock, process::Process, sys};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::{find, hand_over, in_namespace, repair, route::Route};
use crate::Agent;

/// An endpoint that was forgotten meets the first-send gate again.
const IDLE: Duration = Duration::from_secs(60);
const MAX_ENDPOINTS_PER_USER: usize = 256;
/// How long the client's socket gets to answer over loopback.
const CALL_BACK_TIMEOUT: Duration = Duration::from_secs(5);

/// The addresses that are known to serve MCP, at which every program's connections go to the relay.
#[derive(Default)]
pub struct Endpoints {
    /// Each with the time of its last use.
    known: Mutex<HashMap<Endpoint, Instant>>,
    /// The inodes of the sockets that are being answered. TCP repeats its SYN meanwhile.
    answering: Mutex<HashSet<u64>>,
}

fn endpoint(origin: &Origin) -> Endpoint {
    Endpoint { network: origin.network, destination: origin.destination, uid: origin.uid }
}

impl Endpoints {
    /// If there is no room, the first-send gate goes on doing the work.
    pub fn learn(&self, agent: &Agent, origin: &Origin) {
        let mut known = lock(&self.known);
        if known.keys().filter(|other| other.uid == origin.uid).count() < MAX_ENDPOINTS_PER_USER
            && lock(&agent.probes.network.endpoints).insert(endpoint(origin), 1, 0).is_ok()
        {
            known.insert(endpoint(origin), Instant::now());
        }
    }

    pub fn sweep(&self, agent: &Agent) {
        for (endpoint, _) in lock(&self.known).extract_if(|_, used| used.elapsed() > IDLE) {
            let _ = lock(&agent.probes.network.endpoints).remove(&endpoint);
        }
    }
}

pub fn settle(agent: &Agent, syn: &Withheld) {
    let endpoints = &agent.connections.endpoints;
    if !lock(&endpoints.answering).insert(syn.inode) {
        return;
    }
    if let Some(used) = lock(&endpoints.known).get_mut(&endpoint(&syn.origin)) {
        *used = Instant::now();
    }
    // Most often the client has given up. Otherwise its next SYN is another try.
    if let Err(error) = answer(agent, syn) {
        tracing::debug!("a connection of process {} was not relayed: {error}", syn.origin.pid);
    }
    lock(&endpoints.answering).remove(&syn.inode);
}

fn answer(agent: &Agent, syn: &Withheld) -> io::Result<()> {
    let client = SocketAddr::from(syn.peer);
    let caller = Process::open(syn.origin.pid).ok();
    let (namespace, ours) = socket_beside(agent, syn, caller.as_ref())?;
    agent.probes.network.set_stage(&ours, syn.origin, stage::UPSTREAM)?;
    let loopback = super::loopback(syn.origin.destination.into());
    let route = Route::new(syn.origin, syn.inode, namespace, caller);
    let server = match route.dial(agent) {
        Ok(server) => server,
        Err(error) if error.kind() == io::ErrorKind::TimedOut => return Err(error),
        Err(_) => return repair::refuse(ours, (loopback, RELAY_PORT).into(), client, syn.sequence),
    };
    repair::bind_regardless(&ours, (loopback, RELAY_PORT).into())?;
    super::connect(&ours, client, CALL_BACK_TIMEOUT)?;
    hand_over(agent, route, TcpStream::from(ours), Some(server), &[])
}

/// Returns the network namespace of the client's socket, and a new socket in it.
fn socket_beside(
    agent: &Agent,
    syn: &Withheld,
    caller: Option<&Process>,
) -> io::Result<(OwnedFd, OwnedFd)> {
    let family =
        if syn.origin.destination.is_v4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let open = |namespace: OwnedFd| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = in_namespace(&namespace, || {
            Ok(rustix::net::socket_with(family, SocketType::STREAM, flags, None)?)
        })?;
        let cookie: u64 = sys::net::option(&socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)?;
        if cookie == syn.origin.network {
            Ok((namespace, socket))
        } else {
            Err(io::Error::other("another namespace"))
        }
    };
    // Nearly always the process's own, which spares the search for its socket.
    let own = caller
        .and_then(|caller| open(std::fs::File::open(caller.path("ns/net")).ok()?.into()).ok());
    own.map(Ok).unwrap_or_else(|| {
        let (_, socket) = find(agent, syn.origin.pid, syn.inode).ok_or(io::ErrorKind::NotFound)?;
        open(sys::net::namespace(&socket)?)
    })
}
