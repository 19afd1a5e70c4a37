//! Hosts that the policy does not name, and that a program has been seen to speak MCP to over TLS.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Mutex,
    time::{Duration, SystemTime},
};

use mcpward_engine::{
    identity::Identity,
    policy::Policy,
    web::{Location, TlsPlan, Transport},
};
use mcpward_os::lock;

use crate::{store, store::query::Sighting};

/// One user's oldest gives way to that user's newest.
const MAX_PER_USER: usize = 256;
const EXPIRY: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_NOTED: usize = 16 * 1024;

#[derive(PartialEq)]
struct Endpoint {
    executable: String,
    host: String,
    port: u16,
}

#[derive(Default)]
pub struct Discovered {
    by_user: Mutex<HashMap<u32, Vec<Endpoint>>>,
    /// The processes whose TLS to a host the relay has terminated. The taps see that TLS too.
    terminated: Mutex<HashSet<(Option<u32>, String)>>,
    /// How many taps each process has on its own connections to a host.
    tapped: Mutex<HashMap<(Option<u32>, String), usize>>,
}

fn endpoint(caller: &Identity, url: &Location) -> Option<(u32, Endpoint)> {
    let program = caller.caller.as_ref().filter(|_| url.tls)?;
    Some((
        program.uid,
        Endpoint { executable: program.command.clone(), host: url.host.clone(), port: url.port },
    ))
}

impl Discovered {
    /// Takes in what earlier runs found. `sightings` has the latest first.
    pub fn recall(&self, sightings: &[Sighting]) {
        let since = store::micros(SystemTime::now() - EXPIRY);
        for Sighting { profile, .. } in
            sightings.iter().rev().filter(|sighting| sighting.last_seen >= since)
        {
            if let Some(remote) =
                profile.remote.as_ref().filter(|remote| remote.transport != Transport::Opaque)
            {
                self.insert(&profile.identity, &remote.url);
            }
        }
    }

    /// Returns whether it is new.
    pub fn insert(&self, caller: &Identity, url: &Location) -> bool {
        let Some((uid, endpoint)) = endpoint(caller, url).filter(|_| !self.contains(caller, url))
        else {
            return false;
        };
        let mut by_user = lock(&self.by_user);
        let endpoints = by_user.entry(uid).or_default();
        if endpoints.len() == MAX_PER_USER {
            endpoints.remove(0);
        }
        endpoints.push(endpoint);
        true
    }

    pub fn contains(&self, caller: &Identity, url: &Location) -> bool {
        endpoint(caller, url).is_some_and(|(uid, wanted)| {
            lock(&self.by_user).get(&uid).is_some_and(|known| known.contains(&wanted))
        })
    }

    /// Names and addresses, as the first-send gate takes them.
    pub fn hosts(&self, policy: &Policy) -> BTreeSet<String> {
        let by_user = lock(&self.by_user);
        let is_unnamed = |Endpoint { host, port, .. }: &&Endpoint| {
            let url = Location { tls: true, host: host.clone(), port: *port, path: String::new() };
            policy.enforces() && policy.tls_plan(&url) == TlsPlan::Unknown && !host.contains('*')
        };
        by_user
            .values()
            .flatten()
            .filter(is_unnamed)
            .map(|endpoint| endpoint.host.clone())
            .collect()
    }

    pub(super) fn note_termination(&self, caller: &Identity, url: &Location) {
        let mut terminated = lock(&self.terminated);
        if terminated.len() == MAX_NOTED {
            terminated.clear();
        }
        terminated.insert((caller.pid, url.host.clone()));
    }

    /// Counts a new tap, unless it is on a connection that the relay judges. `direct` is how many
    /// connections to the host the process had that the relay did not.
    pub(super) fn claim(&self, caller: &Identity, url: &Location, direct: usize) -> bool {
        let key = (caller.pid, url.host.clone());
        let mut tapped = lock(&self.tapped);
        let is_own = !lock(&self.terminated).contains(&key)
            || direct > tapped.get(&key).copied().unwrap_or(0);
        if is_own {
            *tapped.entry(key).or_default() += 1;
        }
        is_own
    }

    pub(super) fn release(&self, caller: &Identity, url: &Location) {
        let (key, mut tapped) = ((caller.pid, url.host.clone()), lock(&self.tapped));
        if let Some(count @ 2..) = tapped.remove(&key) {
            tapped.insert(key, count - 1);
        }
    }
}
