//! Lets a change of policy reach the TLS connections that do not go through the relay.

use std::{net::TcpStream, os::fd::AsFd};

use mcpward_common::flow::stage;
use mcpward_os::{
    ipc::{Answer, Caller, Direct, Question},
    process::Process,
};

use crate::{Agent, clients};

/// Cuts the connections that are now denied, or that must now be read. Their programs connect again.
pub fn all(agent: &Agent) {
    let gates = agent.gates();
    if !gates.enforcing && !gates.relays_clients {
        return;
    }
    let processes = agent.scope.pids().into_iter().filter(|&pid| pid != std::process::id());
    for process in processes.filter_map(|pid| Process::open(pid).ok()) {
        review(agent, &process);
    }
}

pub fn review(agent: &Agent, process: &Process) -> Option<()> {
    let (mut network, mut sockets, mut connections) = (0, Vec::new(), Vec::new());
    for stream in process.streams().filter(|stream| stream.is_socket) {
        let Ok(socket) = process.take(stream.number).map(TcpStream::from) else { continue };
        let is_direct_tls =
            |flow: &mcpward_common::flow::Flow| flow.host != 0 && flow.stage != stage::RELAYED;
        let Some(flow) = agent.probes.network.flow(&socket).filter(is_direct_tls) else { continue };
        let Ok(address) = socket.peer_addr() else { continue };
        network = flow.origin.network;
        connections.push(Direct {
            address: (address.ip().to_canonical(), address.port()).into(),
            name: agent.probes.network.server_name(&socket),
            is_tunnelled: flow.tunnelled != 0,
            is_older: flow.stage == stage::OLDER,
        });
        sockets.push(socket);
    }
    if sockets.is_empty() || !agent.scope.contains(process) {
        return None;
    }
    let client = clients::find(agent, process).map(|known| known.describe(agent, Some(process)));
    let mut identity = super::caller(Some(process), process.pid(), process.status().ok()?.ruid, "");
    identity.client_name = client.as_ref().map(|client| client.program.name());
    let question = Question::Review { caller: Caller { identity, network, client }, connections };
    if let Answer::Cut(doomed) =
        agent.worker.ask(question, &[], process.take(2).ok().as_ref().map(AsFd::as_fd))?
    {
        for socket in doomed.into_iter().filter_map(|index| sockets.get(index)) {
            let _ = rustix::net::connect_unspec(socket);
        }
    }
    Some(())
}
