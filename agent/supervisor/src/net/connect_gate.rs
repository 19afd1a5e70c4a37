//! The listeners that the connect gate sends known endpoints to: one for each network namespace
//! and address family.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{TcpListener, TcpStream},
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use mcpward_common::flow::{Arrival, Endpoint, Origin};
use mcpward_os::{lock, process::Process};
use rustix::event::PollFlags;

use super::{hand_over, listen, route::Route, wait_for};
use crate::{Agent, dispatch};

/// A listener keeps its namespace alive, so it must not long outlast its use. An endpoint that was
/// forgotten meets the first-send gate again.
const IDLE: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_secs(5);
const MAX_ENDPOINTS_PER_USER: usize = 256;
const MAX_LISTENERS: usize = 1024;

/// The namespace's cookie, and whether it is for IPv4.
type Key = (u64, bool);

#[derive(Default)]
pub struct Relays(Mutex<HashMap<Key, Relay>>);

struct Relay {
    port: u16,
    /// Each with the time of its last use.
    endpoints: HashMap<Endpoint, Instant>,
}

fn keys(origin: &Origin) -> (Key, Endpoint) {
    let Origin { network, destination, uid, .. } = *origin;
    ((network, destination.is_v4()), Endpoint { network, destination, uid })
}

impl Relays {
    /// If this fails, the first-send gate goes on doing the work.
    pub fn learn(agent: &Arc<Agent>, route: &Route) {
        if let Err(error) = Self::try_learn(agent, route) {
            tracing::debug!("the connect gate does not take {}: {error}", route.destination());
        }
    }

    fn try_learn(agent: &Arc<Agent>, route: &Route) -> io::Result<()> {
        let (key, endpoint) = keys(&route.origin);
        let mut relays = lock(&agent.connections.relays.0);
        let is_full = relays.len() == MAX_LISTENERS;
        let relay = match relays.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => {
                return Err(io::Error::other("there are too many listeners"));
            }
            Entry::Vacant(entry) => {
                let (listener, namespace) =
                    (listen(&route.namespace, route.destination())?, route.namespace.clone());
                let port = listener.local_addr()?.port();
                dispatch::spawn(agent, "relay port", move |agent| {
                    serve(agent, key, port, &listener, &namespace)
                })?;
                entry.insert(Relay { port, endpoints: HashMap::new() })
            }
        };
        if relay.endpoints.keys().filter(|other| other.uid == endpoint.uid).count()
            >= MAX_ENDPOINTS_PER_USER
        {
            return Err(io::Error::other("its user has too many endpoints"));
        }
        relay.endpoints.insert(endpoint, Instant::now());
        lock(&agent.probes.network.endpoints)
            .insert(endpoint, u32::from(relay.port), 0)
            .map_err(io::Error::other)
    }

    pub fn forget(&self, agent: &Agent, route: &Route) {
        let (key, endpoint) = keys(&route.origin);
        if lock(&self.0).get_mut(&key).and_then(|relay| relay.endpoints.remove(&endpoint)).is_some()
        {
            let _ = lock(&agent.probes.network.endpoints).remove(&endpoint);
        }
    }

    fn touch(&self, origin: &Origin) {
        let (key, endpoint) = keys(origin);
        if let Some(used) =
            lock(&self.0).get_mut(&key).and_then(|relay| relay.endpoints.get_mut(&endpoint))
        {
            *used = Instant::now();
        }
    }

    /// Forgets idle endpoints. Returns whether the listener is still needed. It is kept for one more
    /// round after its last endpoint, for connections that are on their way.
    fn sweep(&self, agent: &Agent, key: Key) -> bool {
        let mut relays = lock(&self.0);
        let Some(relay) = relays.get_mut(&key).filter(|relay| !relay.endpoints.is_empty()) else {
            relays.remove(&key);
            return false;
        };
        for (endpoint, _) in relay.endpoints.extract_if(|_, used| used.elapsed() > IDLE) {
            let _ = lock(&agent.probes.network.endpoints).remove(&endpoint);
        }
        true
    }
}

fn serve(
    agent: &Arc<Agent>,
    key: Key,
    port: u16,
    listener: &TcpListener,
    namespace: &Arc<OwnedFd>,
) {
    let mut swept = Instant::now();
    loop {
        if swept.elapsed() >= LOOK_EVERY {
            swept = Instant::now();
            if !agent.connections.relays.sweep(agent, key) {
                return;
            }
        }
        if !wait_for(listener, PollFlags::IN, LOOK_EVERY) {
            continue;
        }
        let Ok((client, source)) = listener.accept() else {
            // Out of descriptors, most likely.
            std::thread::sleep(Duration::from_millis(10));
            continue;
        };
        let arrival = Arrival { network: key.0, source: source.into(), relay_port: port.into() };
        let Some(origin) = agent.probes.network.take_arrival(&arrival) else {
            refuse(&client);
            continue;
        };
        agent.connections.relays.touch(&origin);
        let caller = Process::open(origin.pid).ok();
        let route = Route {
            origin,
            namespace: namespace.clone(),
            caller,
            source: None,
            certificates: 0.into(),
        };
        // On failure the connection closes, and nothing has passed.
        let _ = dispatch::spawn(agent, "arrival", move |agent| {
            drop(hand_over(agent, route, client, None, &[]))
        });
    }
}

/// The kernel has no record of where this connection was going, so someone dialled the port itself.
fn refuse(client: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(client, Some(Duration::ZERO));
}
