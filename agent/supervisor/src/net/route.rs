//! Where a relayed connection came from and was going.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::AtomicU32},
    time::Duration,
};

use mcpward_common::flow::{Origin, stage};
use mcpward_os::{
    process::{
        Process,
        child::user_name,
        origin::{origin_of, pod_in},
    },
    sys,
    sys::Credentials,
};
use mcpward_types::{Identity, Launch};
use rustix::{event::PollFlags, io::Errno};

use super::wait_for;
use crate::Agent;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Route {
    pub origin: Origin,
    pub namespace: Arc<OwnedFd>,
    pub caller: Option<Process>,
    /// The address that the client had bound its socket to.
    pub source: Option<IpAddr>,
    /// How many the worker has asked for.
    pub certificates: AtomicU32,
}

/// `name` stands for a process that is gone.
pub fn caller(process: Option<&Process>, pid: u32, uid: u32, name: &str) -> Identity {
    let launch = process
        .and_then(Process::command_line)
        .unwrap_or_else(|| Launch { command: name.into(), ..Launch::default() });
    let origin = process.and_then(origin_of).unwrap_or_default();
    Identity {
        pid: Some(pid),
        client: Some(launch.program()).filter(|program| !program.is_empty()),
        container: origin.container.clone(),
        pod: origin.cgroup.as_deref().and_then(pod_in),
        origin,
        caller: Some(Launch { uid, user: user_name(uid), ..launch }),
        ..Identity::default()
    }
}

impl Route {
    pub fn destination(&self) -> SocketAddr {
        self.origin.destination.into()
    }

    pub fn stderr(&self) -> Option<OwnedFd> {
        self.caller.as_ref()?.take(2).ok()
    }

    pub fn identity(&self) -> Identity {
        caller(self.caller.as_ref(), self.origin.pid, self.origin.uid, "")
    }

    /// A socket like the client's: of its network namespace, cgroup and user, with its mark.
    pub fn socket(&self, agent: &Agent) -> io::Result<OwnedFd> {
        let (origin, destination) = (&self.origin, self.destination());
        let groups = self
            .caller
            .as_ref()
            .and_then(|caller| caller.status().ok())
            .map(|status| status.groups);
        let owner = Credentials {
            uid: origin.uid.into(),
            gid: origin.gid.into(),
            groups: groups.into_iter().flatten().map(Into::into).collect(),
        };
        let cgroup = sys::net::open_cgroup(&agent.probes.cgroup, origin.cgroup)?;
        let family = if destination.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let socket = sys::net::socket_as(cgroup.as_fd(), self.namespace.as_fd(), &owner, family)?;
        agent.probes.network.set_stage(&socket, *origin, stage::UPSTREAM)?;
        for (name, value) in [(libc::SO_MARK, origin.mark), (libc::SO_BINDTOIFINDEX, origin.device)]
        {
            if value != 0 {
                sys::net::set_option(&socket, libc::SOL_SOCKET, name, value as i32)?;
            }
        }
        Ok(socket)
    }

    /// Connects as the client would have, to the address that the kernel recorded.
    pub fn dial(&self, agent: &Agent) -> io::Result<OwnedFd> {
        let (socket, destination) = (self.socket(agent)?, self.destination());
        if let Some(source) = self.source {
            rustix::net::bind(&socket, &SocketAddr::new(source, 0))?;
        }
        match rustix::net::connect(&socket, &destination) {
            Err(Errno::INPROGRESS) if !wait_for(&socket, PollFlags::OUT, CONNECT_TIMEOUT) => {
                Err(Errno::TIMEDOUT)?
            }
            Err(Errno::INPROGRESS) => rustix::net::sockopt::socket_error(&socket)??,
            result => result?,
        }
        Ok(socket)
    }
}
