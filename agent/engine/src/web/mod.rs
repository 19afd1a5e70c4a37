//! MCP over HTTP: where a server is, which requests are MCP, and event streams.

pub(crate) mod mirrors;
mod patterns;
mod recognise;
pub mod sse;
pub mod wire;

pub use mcpward_types::Location;
pub use patterns::HostPattern;
pub(crate) use patterns::UrlPattern;
pub use recognise::{
    SESSION_ID, accepts_events, is_event_stream, is_mcp, may_be_mcp, opens_a_session,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    Streamable,
    /// HTTP+SSE, of revision 2024-11-05.
    LegacySse,
    /// TLS that is not terminated. Only the host is known.
    Opaque,
}

/// A server that is reached over the network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remote {
    pub url: Location,
    /// Another URL that the request could be taken for. It can deny and never admit.
    pub alias: Option<Location>,
    pub transport: Transport,
    pub encrypted: bool,
    pub authenticated: bool,
    /// The names of the headers in its first request that could hold a credential.
    pub credentials: Option<Vec<String>>,
}

impl Remote {
    pub fn opaque(url: Location) -> Self {
        Self {
            encrypted: url.tls,
            url,
            alias: None,
            transport: Transport::Opaque,
            authenticated: false,
            credentials: None,
        }
    }

    pub(crate) fn is_covered_by(&self, pattern: &UrlPattern) -> bool {
        [&self.url].into_iter().chain(&self.alias).any(|url| pattern.covers(url))
    }
}

/// What to do with a TLS connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsPlan {
    Terminate,
    /// It serves MCP, and only connection rules apply.
    Opaque,
    /// The policy does not name it.
    Unknown,
    /// The policy says that it does not serve MCP.
    Ignore,
}
