//! `mcpward clients`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use mcpward_engine::inventory::Coverage;
use mcpward_os::process::is_running;
use mcpward_types::program::{Evidence, Runtime};
use mcpward_worker::store::{clients::SeenClient, query::Query};
use serde::Serialize;

use super::{Source, show};
use crate::cli::table::{plain, short, table, timestamp};

/// Hosts that are shown for one client. `--json` has all.
const MAX_SHOWN_HOSTS: usize = 20;

/// One version of a program, for all its users that are covered alike.
#[derive(Serialize)]
struct Entry {
    name: String,
    version: Option<String>,
    runtime: Runtime,
    known_by: Option<Evidence>,
    #[serde(flatten)]
    coverage: Coverage,
    users: BTreeSet<String>,
    files: BTreeSet<String>,
    first_seen: String,
    last_seen: String,
    /// Its running processes that have no trust in the CA.
    to_restart: BTreeSet<u32>,
    /// The most connections first.
    unread_hosts: Vec<Host>,
}

#[derive(Serialize)]
struct Host {
    host: String,
    connections: i64,
    reason: &'static str,
    /// It is in `mcpward servers`.
    is_server: bool,
    last_seen: String,
}

/// `group` has the latest first.
fn entry(group: &[SeenClient]) -> Option<Entry> {
    let (latest, mut hosts) = (group.first()?, BTreeMap::new());
    for seen in group.iter().flat_map(|client| &client.hosts) {
        let (reason, last_seen) = (seen.unread.words(), timestamp(seen.last_seen));
        let first = Host {
            host: seen.host.clone(),
            connections: 0,
            reason,
            is_server: false,
            last_seen: last_seen.clone(),
        };
        let host = hosts.entry(&seen.host).or_insert(first);
        host.connections += seen.connections;
        host.is_server |= seen.is_server;
        host.last_seen = last_seen.max(std::mem::take(&mut host.last_seen));
    }
    let mut unread_hosts: Vec<_> = hosts.into_values().collect();
    unread_hosts.sort_by_key(|host| std::cmp::Reverse(host.connections));
    let (program, profiles) =
        (&latest.profile.program, || group.iter().map(|client| &client.profile));
    Some(Entry {
        name: program.name(),
        version: program.version().map(String::from),
        runtime: program.runtime,
        known_by: program.evidence,
        coverage: latest.coverage.clone(),
        users: profiles()
            .map(|profile| profile.user.clone().unwrap_or_else(|| profile.uid.to_string()))
            .collect(),
        files: profiles()
            .map(|profile| profile.program.file.clone())
            .filter(|file| !file.is_empty())
            .collect(),
        first_seen: timestamp(group.iter().map(|client| client.first_seen).min()?),
        last_seen: timestamp(latest.last_seen),
        to_restart: profiles()
            .flat_map(|profile| &profile.untrusting)
            .filter(|(pid, time)| is_running(*pid, *time))
            .map(|(pid, _)| *pid)
            .collect(),
        unread_hosts,
    })
}

pub fn list(source: &Source, json: bool) -> Result<()> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for client in source.ask::<Vec<SeenClient>>(Query::Clients)? {
        let program = &client.profile.program;
        groups
            .entry((
                program.name(),
                program.version().map(String::from),
                program.runtime as u8,
                client.coverage.reason.clone(),
            ))
            .or_default()
            .push(client);
    }
    let mut entries: Vec<_> = groups.values().filter_map(|group| entry(group)).collect();
    entries.sort_by(|a, b| b.last_seen.cmp(&a.last_seen));
    show(json, &entries, |entries| {
        let row = |entry: &Entry| {
            vec![
                short(&entry.name, 40),
                short(entry.version.as_deref().unwrap_or_default(), 20),
                format!("{:?}", entry.runtime),
                entry.coverage.coverage.word().into(),
                entry.coverage.coverage_if_enforced.word().into(),
                entry.last_seen.clone(),
                short(&Vec::from_iter(entry.users.iter().cloned()).join(", "), 24),
                entry.coverage.reason.clone(),
            ]
        };
        let clients = table(
            &[
                "CLIENT",
                "VERSION",
                "RUNTIME",
                "COVERAGE",
                "IF ENFORCED",
                "LAST SEEN",
                "USERS",
                "WHY",
            ],
            entries.iter().map(row),
        );
        clients
            + &entries
                .iter()
                .map(to_restart)
                .chain(entries.iter().map(unread_hosts))
                .collect::<String>()
    })
}

fn to_restart(entry: &Entry) -> String {
    let pids: Vec<_> = entry.to_restart.iter().map(u32::to_string).collect();
    match &pids[..] {
        [] => String::new(),
        _ => format!(
            "\nProcesses of {} that need a restart, or they will fail at hosts that an enforcing policy names: {}\n",
            plain(&entry.name),
            pids.join(", ")
        ),
    }
}

fn unread_hosts(entry: &Entry) -> String {
    if entry.unread_hosts.is_empty() {
        return String::new();
    }
    let row = |host: &Host| {
        vec![
            host.host.clone(),
            host.connections.to_string(),
            if host.is_server { "yes" } else { "" }.into(),
            host.reason.into(),
        ]
    };
    let hosts = table(
        &["HOST", "CONNECTIONS", "IN INVENTORY", "WHY"],
        entry.unread_hosts.iter().take(MAX_SHOWN_HOSTS).map(row),
    );
    let rest = match entry.unread_hosts.len().saturating_sub(MAX_SHOWN_HOSTS) {
        0 => String::new(),
        count => format!("and {count} more, which --json shows\n"),
    };
    format!("\nReached unread by {}:\n{hosts}{rest}", plain(&entry.name))
}
