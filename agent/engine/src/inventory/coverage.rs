//! How far a policy reaches into a server's traffic.

use serde::{Deserialize, Serialize};

use crate::{
    checks::Subject,
    identity::Server,
    policy::Policy,
    web::{Location, TlsPlan, Transport},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Enforced,
    Observed,
    Opaque,
    Blocked,
}

impl State {
    pub fn word(self) -> &'static str {
        match self {
            Self::Enforced => "enforced",
            Self::Observed => "observed",
            Self::Opaque => "opaque",
            Self::Blocked => "blocked",
        }
    }
}

/// This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    pub coverage: State,
    pub reason: String,
    /// If every rule that can block did.
    pub coverage_if_enforced: State,
    pub reason_if_enforced: String,
}

impl Policy {
    pub fn coverage(&self, server: &Server) -> Coverage {
        let (mut now, mut later) = (None, None);
        for violation in self.inspect(&Subject::Connection, server) {
            let place =
                violation.file.as_ref().map(|file| format!(" in {file}")).unwrap_or_default();
            let reason =
                format!("{} (rule {}{place})", violation.finding.reason, violation.finding.check);
            for (denial, applies) in
                [(&mut now, violation.enforced), (&mut later, !violation.is_advice)]
            {
                *denial = denial.take().or(applies.then(|| (State::Blocked, reason.clone())));
            }
        }
        let enforcing = self.enforcing_coverage(server);
        let is_opaque = server.remote().is_some_and(|remote| remote.transport == Transport::Opaque);
        let (coverage, reason) = now.unwrap_or_else(|| match is_opaque {
            _ if self.enforces() => enforcing.clone(),
            true => (
                State::Opaque,
                "its client's TLS library is not OpenSSL, so its messages cannot be copied".into(),
            ),
            false => (State::Observed, "no rule enforces, so its messages are only watched".into()),
        });
        let (coverage_if_enforced, reason_if_enforced) = later.unwrap_or(enforcing);
        Coverage { coverage, reason, coverage_if_enforced, reason_if_enforced }
    }

    /// For a server that connection rules admit.
    fn enforcing_coverage(&self, server: &Server) -> (State, String) {
        if let Some(obstacle) = &server.identity().obstacle {
            return (State::Blocked, format!("its messages cannot be intercepted: {obstacle}"));
        }
        let remote =
            server.remote().filter(|remote| remote.url.tls && server.identity().caller.is_some());
        let plan = remote.map(|remote| {
            (
                self.enforcing_tls_plan(&Location { path: String::new(), ..remote.url.clone() }),
                remote.transport,
            )
        });
        let (state, reason) = match plan {
            None => (State::Enforced, "every message is judged before it is delivered"),
            Some((TlsPlan::Unknown, _)) if self.watch().every_host => {
                (State::Blocked, "the policy does not name its host (rule unknown_hosts)")
            }
            Some((TlsPlan::Terminate | TlsPlan::Unknown, _)) => {
                (State::Enforced, "its TLS is terminated, so its client must trust the agent's CA")
            }
            Some((TlsPlan::Opaque, Transport::Streamable | Transport::LegacySse)) => (
                State::Opaque,
                "its host is under `tls.passthrough`, so only connection rules hold",
            ),
            Some(_) => (State::Opaque, "its TLS is not terminated, so only connection rules hold"),
        };
        (state, reason.into())
    }
}
