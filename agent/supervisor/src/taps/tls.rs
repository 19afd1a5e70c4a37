//! Puts the uprobes on the TLS library of each process that makes a TLS connection.
//!
//! A uprobe is a breakpoint in a file's code. Attached to one process, it stays out of all others:
//! those outside the scope, and servers that only accept TLS.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::{SocketAddr, TcpStream},
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use aya::programs::uprobe::UProbeLink;
use mcpward_common::{
    flow::{Flow, Origin, RELAY_PORT, stage},
    tap::Greeting,
};
use mcpward_os::{
    ipc::{Caller, GapCause, ToWorker, Way},
    lock,
    process::{Process, files::Version},
};
use mcpward_types::{Identity, Location};
use procfs::net::TcpState;

use super::{canary, openssl};
use crate::{
    Agent,
    clients::{self, Unexamined},
    net,
    scope::Scope,
};

/// Processes that have probes of their own, and one user's share of them.
const MAX_PROCESSES: usize = 2048;
const MAX_PER_USER: usize = 512;
/// With the whole host in scope, a library that so many processes have used is probed for all.
const POPULAR: usize = 32;
/// Removing a probe holds up the next attachment, so that waits for a lull.
const LULL: Duration = Duration::from_secs(2);
const MAX_DEAD: usize = 64;

#[derive(Default)]
pub struct Libraries {
    tables: Mutex<Tables>,
    /// Whether return probes spare a process that has a seccomp filter.
    spares_seccomp: OnceLock<bool>,
}

#[derive(Default)]
struct Tables {
    by_pid: HashMap<u32, Probed>,
    uses: HashMap<Version, usize>,
    everywhere: HashMap<Version, Vec<UProbeLink>>,
    last_attached: Option<Instant>,
}

struct Probed {
    process: Process,
    /// Taken while it waited, since it may be gone by the time that it has spoken MCP.
    caller: Identity,
    network: u64,
    libraries: HashSet<Version>,
    links: Vec<UProbeLink>,
}

impl Libraries {
    pub fn caller(&self, pid: u32) -> Option<(Identity, u64)> {
        lock(&self.tables).by_pid.get(&pid).map(|probed| (probed.caller.clone(), probed.network))
    }

    fn is_tapped(&self, pid: u32) -> bool {
        lock(&self.tables).by_pid.get(&pid).is_some_and(|probed| !probed.libraries.is_empty())
    }

    fn probe(
        &self,
        agent: &Agent,
        process: Process,
        caller: Identity,
        network: u64,
    ) -> io::Result<()> {
        let libraries = openssl::find(&agent.examiner, &process);
        if libraries.is_empty() {
            return Ok(());
        }
        let is_safe = || {
            *self.spares_seccomp.get_or_init(|| canary::survives(&agent.probes).unwrap_or(false))
        };
        if process.status()?.seccomp.is_some_and(|mode| mode != 0) && !is_safe() {
            return Err(io::Error::other(
                "on this kernel a return probe would kill a process that has a seccomp filter",
            ));
        }
        let Tables { by_pid, uses, everywhere, last_attached } = &mut *lock(&self.tables);
        let (pid, uid) =
            (process.pid(), |caller: &Identity| caller.actor().map(|launch| launch.uid));
        let probed = || by_pid.values().filter(|probed| !probed.links.is_empty());
        let is_full = probed().count() >= MAX_PROCESSES
            || probed().filter(|probed| uid(&probed.caller) == uid(&caller)).count()
                >= MAX_PER_USER;
        // After an `execve` the probes are still there. After a reuse of the pid they are not.
        let earlier = by_pid.remove(&pid).filter(|earlier| earlier.process.is_alive());
        let (known, links) =
            earlier.map(|earlier| (earlier.libraries, earlier.links)).unwrap_or_default();
        let entry = by_pid
            .entry(pid)
            .insert_entry(Probed { process, caller, network, libraries: known, links })
            .into_mut();
        for library in libraries {
            if entry.libraries.contains(&library.version)
                || everywhere.contains_key(&library.version)
            {
                entry.libraries.insert(library.version);
                continue;
            }
            let count = uses.entry(library.version).and_modify(|count| *count += 1).or_insert(1);
            *last_attached = Some(Instant::now());
            if matches!(agent.scope, Scope::Host)
                && *count > POPULAR
                && everywhere.len() < POPULAR
                && is_safe()
            {
                everywhere.insert(
                    library.version,
                    agent.probes.attach_uprobes(&library.file, &library.functions, None)?,
                );
            } else if is_full {
                return Err(io::Error::other("too many processes are probed already"));
            } else {
                entry.links.extend(agent.probes.attach_uprobes(
                    &library.file,
                    &library.functions,
                    Some(pid),
                )?);
            }
            entry.libraries.insert(library.version);
        }
        Ok(())
    }

    /// Removes the probes of processes that have exited.
    pub fn sweep(&self) {
        let mut tables = lock(&self.tables);
        let dead = tables.by_pid.values().filter(|probed| !probed.process.is_alive()).count();
        if dead > MAX_DEAD || tables.last_attached.is_some_and(|time| time.elapsed() > LULL) {
            let gone: Vec<_> =
                tables.by_pid.extract_if(|_, probed| !probed.process.is_alive()).collect();
            drop(tables);
            detach(gone.into_iter().flat_map(|(_, probed)| probed.links).collect());
        }
    }

    pub fn clear(&self) {
        let tables = std::mem::take(&mut *lock(&self.tables));
        let own = tables.by_pid.into_values().flat_map(|probed| probed.links);
        detach(own.chain(tables.everywhere.into_values().flatten()).collect());
    }
}

/// The kernel waits out a grace period for each, and several threads can share one.
fn detach(mut links: Vec<UProbeLink>) {
    const THREADS: usize = 32;
    let share = links.len().div_ceil(THREADS);
    thread::scope(|scope| {
        while !links.is_empty() {
            let own = links.split_off(links.len().saturating_sub(share));
            let _ = thread::Builder::new().spawn_scoped(scope, move || drop(own));
        }
    });
}

fn probe(agent: &Agent, pid: u32, uid: u32, network: u64) {
    if let Some(process) = Process::open(pid).ok().filter(|process| agent.scope.contains(process)) {
        let caller = net::caller(Some(&process), pid, uid, "");
        let start = Instant::now();
        let is_late = || start.elapsed() > Duration::from_nanos(mcpward_common::tap::PROBING_NS);
        let in_time = |()| {
            if is_late() {
                Err(io::Error::other("its first connection did not wait for the probes"))
            } else {
                Ok(())
            }
        };
        if let Err(error) = agent.taps.tls.probe(agent, process, caller, network).and_then(in_time)
            && Process::open(pid).is_ok_and(|process| process.is_alive())
        {
            agent.worker.gap(
                GapCause::Supervisor,
                format!("the TLS of process {pid} goes unseen: {error}"),
                1,
            );
        }
    }
    agent.probes.taps.settle(pid);
}

pub fn greeted(agent: &Arc<Agent>, greeting: &Greeting) {
    let Greeting { origin, flags, .. } = *greeting;
    let process = Process::open(origin.pid).ok().filter(|process| agent.scope.contains(process));
    let (known, relays) = (clients::of(agent, origin.pid), agent.gates().relays_clients);
    let unexamined = process
        .as_ref()
        .filter(|_| known.is_none())
        .and_then(|process| Unexamined::take(agent, process));
    let is_of_interest = known.is_some() || unexamined.is_some() || flags & Greeting::NAMED != 0;
    let identity =
        is_of_interest.then(|| net::caller(process.as_ref(), origin.pid, origin.uid, ""));
    let release = || {
        if flags & Greeting::WAITS != 0 {
            let _ =
                net::find(agent, origin.pid, greeting.inode).map(|(_, socket)| net::push(&socket));
        }
    };
    let attach = || {
        if flags & Greeting::WAITS != 0 {
            probe(agent, origin.pid, origin.uid, origin.network);
        }
        release();
    };
    // While observing, the examination must not delay the process.
    if !relays {
        attach();
    }
    let client = known.or_else(|| unexamined?.examine(agent, process.as_ref()?));
    if relays
        && client.is_some()
        && flags & Greeting::WAITS != 0
        && flags & Greeting::TUNNELLED == 0
    {
        // The first-send gate now hands the connection to the relay.
        return release();
    } else if relays {
        attach();
    }
    let Some(mut identity) = identity.filter(|_| client.is_some() || flags & Greeting::NAMED != 0)
    else {
        return;
    };
    identity.client_name = client.as_ref().map(|client| client.name());
    let destination = SocketAddr::from(origin.destination);
    let name = greeting.name.text().map_or_else(|| destination.ip().to_string(), String::from);
    let port = (flags & Greeting::TUNNELLED == 0).then_some(destination.port());
    if let Some(host) = Location::new(true, &name, port, "") {
        let client = client.map(|client| client.describe(agent, process.as_ref()));
        let caller = Caller { identity, network: origin.network, client };
        agent.worker.tell(&ToWorker::Greeting {
            caller,
            host,
            is_tapped: agent.taps.tls.is_tapped(origin.pid),
        });
    }
    // It was not known to be a client when it connected.
    if let Some(process) = process.filter(|_| relays) {
        net::review::review(agent, &process);
    }
}

/// Probes a process that made its connections before the agent started. `dialled` has each network namespace's
/// sockets, with whether the last agent's worker relays them.
pub fn probe_older(
    agent: &Agent,
    process: &Process,
    dialled: &mut HashMap<u64, HashMap<u64, bool>>,
) -> Option<()> {
    let namespace = rustix::fs::stat(process.path("ns/net")).ok()?.st_ino;
    let dialled = dialled.entry(namespace).or_insert_with(|| {
        let tables = process.procfs().into_iter().flat_map(|own| [own.tcp(), own.tcp6()]);
        let entries: Vec<_> = tables.flatten().flatten().collect();
        let with = |state| entries.iter().filter(move |entry| entry.state == state);
        let listening: HashSet<_> =
            with(TcpState::Listen).map(|entry| entry.local_address.port()).collect();
        with(TcpState::Established)
            .filter(|entry| !listening.contains(&entry.local_address.port()))
            .map(|entry| (entry.inode, entry.remote_address.port() == RELAY_PORT))
            .collect()
    });
    let mut has_dialled = false;
    for stream in process
        .streams()
        .take_while(|_| !dialled.is_empty())
        .filter(|stream| stream.is_socket && dialled.contains_key(&stream.inode))
    {
        has_dialled = true;
        if let Some(socket) = process
            .take(stream.number)
            .ok()
            .filter(|socket| agent.probes.network.flow(socket).is_none())
        {
            let origin = Origin { pid: process.pid(), ..Origin::default() };
            // Both are gated, and a relayed one is not cut by a review, since it ends with that worker.
            let _ = if dialled.get(&stream.inode) == Some(&true) {
                agent.probes.network.set_stage(&socket, origin, stage::OLDER)
            } else {
                agent.probes.network.set_tls(
                    &socket,
                    Flow { origin, stage: stage::OLDER, ..Flow::default() },
                    None,
                )
            };
        }
    }
    if has_dialled {
        probe(agent, process.pid(), process.status().ok()?.ruid, 0);
    }
    Some(())
}

/// Taps a process whose TLS to `host` the relay passes through. Returns whether its library can be read.
pub fn probe_relayed(agent: &Agent, origin: &Origin, inode: u64, host: &str) -> bool {
    if !agent.probes.taps.is_probed(origin.pid) {
        probe(agent, origin.pid, origin.uid, origin.network);
    }
    let mark = |(_, socket): (Process, TcpStream)| {
        agent.probes.network.set_tls(&socket, agent.probes.network.flow(&socket)?, Some(host)).ok()
    };
    agent.taps.tls.is_tapped(origin.pid)
        && net::find(agent, origin.pid, inode).and_then(mark).is_some()
}

/// Returns the connections that the process has made.
pub fn connections<'a>(
    agent: &'a Agent,
    process: &'a Process,
) -> impl Iterator<Item = (TcpStream, Way)> + 'a {
    process.streams().filter(|stream| stream.is_socket).filter_map(|stream| {
        let socket = TcpStream::from(process.take(stream.number).ok()?);
        let peer = socket.peer_addr().ok()?;
        let way = match agent.probes.network.flow(&socket) {
            Some(flow) if flow.stage != stage::OLDER => Way {
                host: Some(flow.host),
                port: (flow.tunnelled == 0 && flow.stage != stage::RELAYED)
                    .then_some(flow.origin.destination.port as u16),
            },
            Some(_) => Way { host: None, port: Some(peer.port()) },
            None => return None,
        };
        Some((socket, way))
    })
}
