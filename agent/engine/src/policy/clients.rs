//! Which programs are MCP clients, and what the policy has done with their TLS.

use mcpward_types::program::{Evidence, Program};

use super::Policy;
use crate::{
    checks::Matcher,
    client::Unread,
    identity::Launch,
    web::{Location, TlsPlan},
};

/// The keys of `tls` that concern clients, from all files.
#[derive(Default)]
pub(super) struct Clients {
    pub listed: Vec<Matcher>,
    pub excepted: Vec<Matcher>,
    pub is_inspection_ordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientVerdict {
    Client(Evidence),
    Excepted(Evidence),
    /// `is_certain` says that no other arguments or user would make this file one.
    NoClient {
        is_certain: bool,
    },
}

impl Policy {
    /// Whether clients get trust in the CA at launch, and their connections go through the relay.
    pub fn relays_clients(&self) -> bool {
        self.gates_tls() || self.clients.is_inspection_ordered
    }

    /// Whether a rule that concerns remote servers or messages enforces.
    pub fn gates_tls(&self) -> bool {
        self.enforces && self.concerns_remote
    }

    /// Whether it has an entry in `tls.clients` or `tls.except_clients`.
    pub fn names_clients(&self) -> bool {
        !self.clients.listed.is_empty() || !self.clients.excepted.is_empty()
    }

    pub fn names_client_digests(&self) -> bool {
        self.clients.listed.iter().chain(&self.clients.excepted).any(Matcher::names_a_digest)
    }

    /// Returns the base names under `tls.clients`.
    pub fn client_names(&self) -> impl Iterator<Item = &str> {
        self.clients.listed.iter().filter_map(Matcher::base_name)
    }

    /// `has_called` says that this user's program has been seen to call an MCP server.
    pub fn recognise_client(
        &self,
        launch: &Launch,
        program: &Program,
        has_called: bool,
    ) -> ClientVerdict {
        let Clients { listed, excepted, .. } = &*self.clients;
        let is_in = |entries: &[Matcher]| {
            entries.iter().any(|entry| entry.matches_program(launch, program))
        };
        let evidence = program
            .evidence
            .or(is_in(listed).then_some(Evidence::Policy))
            .or(has_called.then_some(Evidence::History));
        match evidence {
            Some(evidence) if is_in(excepted) => ClientVerdict::Excepted(evidence),
            Some(evidence) => ClientVerdict::Client(evidence),
            None => ClientVerdict::NoClient {
                is_certain: listed.iter().all(Matcher::goes_by_name_or_file),
            },
        }
    }

    /// [`Self::tls_plan`] for a client that trusts the CA.
    pub fn client_tls_plan(&self, host: &Location) -> TlsPlan {
        match self.enforcing_tls_plan(host) {
            TlsPlan::Terminate if self.enforces => TlsPlan::Terminate,
            TlsPlan::Terminate | TlsPlan::Unknown if self.relays_clients() => TlsPlan::Inspect,
            _ => self.tls_plan(host),
        }
    }

    /// Returns why a client's TLS to this host is not terminated, if nothing is wrong with the connection itself.
    pub fn why_unread(&self, host: &Location) -> Unread {
        if self.enforcing_tls_plan(host) == TlsPlan::Opaque {
            Unread::Passthrough
        } else {
            Unread::NoTrust
        }
    }

    pub(super) fn explain_clients(&self) -> String {
        let mut text = String::new();
        if self.relays_clients() {
            text += "MCP clients are given trust in the agent's CA as they start, and their HTTPS is read.\n";
        }
        for (entries, what) in [
            (&self.clients.listed, "These are clients too"),
            (&self.clients.excepted, "These clients are left alone"),
        ] {
            if !entries.is_empty() {
                let entries: Vec<_> = entries.iter().map(Matcher::to_string).collect();
                text += &format!(
                    "{what}: {}.\n",
                    entries.join("; ").replace(char::is_control, "\u{fffd}")
                );
            }
        }
        if !self.watch.every_host {
            text += "Other programs' HTTPS to a host that the policy does not name is seen only where they use OpenSSL.\n";
        }
        text
    }
}
