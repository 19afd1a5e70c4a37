//! The audit record. Sessions produce events cheaply; [`Event::record`] words them, off the relay's
//! path.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde_json::{Value, json};

use crate::{checks::Violation, detect::mask, identity::Server, mcp::Kind, web::Transport};

/// Hands out ids that rise, follow the clock in microseconds, and so differ between runs.
#[derive(Debug, Default)]
pub struct EventIds(AtomicU64);

impl EventIds {
    pub fn next(&self, now: SystemTime) -> u64 {
        let micros = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        self.0.fetch_max(micros, Ordering::Relaxed);
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) id: u64,
    pub(crate) time: SystemTime,
    pub(crate) server: Option<Arc<Server>>,
    pub(crate) detail: Detail,
}

#[derive(Clone, Debug)]
pub(crate) enum Detail {
    Connect,
    Request {
        method: &'static str,
        kind: Kind,
        name: String,
        request_id: Option<String>,
        outcome: Outcome,
        duration: Duration,
    },
    Violation {
        violation: Box<Violation>,
        source: u64,
    },
    Gap {
        cause: &'static str,
        description: String,
        count: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Ok,
    Error,
    Blocked,
    Cancelled,
    Unanswered,
}

/// OpenTelemetry's severity numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Info = 9,
    Warn = 13,
    Error = 17,
}

impl Severity {
    pub fn text(self) -> &'static str {
        match self {
            Self::Info => "INFO",
            Self::Warn => "WARN",
            Self::Error => "ERROR",
        }
    }
}

/// An event in the shape of an OpenTelemetry log record.
#[derive(Clone, Debug)]
pub struct Record {
    pub time: SystemTime,
    pub name: &'static str,
    pub severity: Severity,
    pub body: Value,
    pub attributes: Vec<(&'static str, Value)>,
}

impl Event {
    /// Says that `count` things went unrecorded or unjudged.
    pub fn gap(
        ids: &EventIds,
        now: SystemTime,
        cause: &'static str,
        description: String,
        count: u64,
    ) -> Self {
        Self {
            id: ids.next(now),
            time: now,
            server: None,
            detail: Detail::Gap { cause, description, count },
        }
    }

    /// Whether it tells of something that was blocked.
    pub fn is_enforcement(&self) -> bool {
        match &self.detail {
            Detail::Violation { violation, .. } => violation.enforced,
            Detail::Request { outcome, .. } => *outcome == Outcome::Blocked,
            Detail::Connect | Detail::Gap { .. } => false,
        }
    }

    pub fn record(&self) -> Record {
        let (name, severity, kind) = match &self.detail {
            Detail::Connect => ("mcp_client_connect", Severity::Info, "event"),
            Detail::Request { .. } => ("mcp_request", Severity::Info, "event"),
            Detail::Gap { .. } => ("mcp_audit_gap", Severity::Warn, "event"),
            Detail::Violation { .. } if self.is_enforcement() => {
                ("mcp_policy_violation", Severity::Error, "remediation")
            }
            Detail::Violation { .. } => ("mcp_policy_violation", Severity::Warn, "log"),
        };
        let source = match self.detail {
            Detail::Violation { source, .. } => source,
            _ => self.id,
        };
        let mut record = Record {
            time: self.time,
            name,
            severity,
            body: name.into(),
            attributes: Vec::with_capacity(24),
        };
        record.set("event_name", name);
        record.set("type", kind);
        record.set("event_id", self.id);
        record.set("source_event_id", source);
        record.add_detail(&self.detail);
        if let Some(server) = &self.server {
            record.add_server(server);
            if matches!(self.detail, Detail::Connect) {
                record.add_connection(server);
            }
        }
        record
    }
}

impl Record {
    /// Adds an attribute, unless it has no value.
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.attributes.push((key, value));
        }
    }

    fn add_detail(&mut self, detail: &Detail) {
        match detail {
            Detail::Connect => {}
            Detail::Request { method, kind, name, request_id, outcome, duration } => {
                let key = match kind {
                    Kind::Tool => "gen_ai.tool.name",
                    Kind::Prompt => "gen_ai.prompt.name",
                    Kind::Resource => "mcp.resource.uri",
                };
                self.set("mcp.method.name", *method);
                self.set(key, mask::text(name));
                self.set("jsonrpc.request.id", request_id.as_deref().map(mask::text));
                self.set("outcome", json!(outcome));
                self.set("duration_ms", duration.as_micros() as f64 / 1000.0);
            }
            Detail::Violation { violation, .. } => {
                let finding = &violation.finding;
                let description = format!(
                    "Policy: {} | Type: {} | Description: {} | Location: {} | Detected Content: {}",
                    finding.check,
                    finding.title,
                    finding.description,
                    finding.location,
                    finding.content
                );
                self.set("description", description);
                self.set("remediation_kind", violation.enforced.then_some("block"));
                self.set("policy.check", finding.check);
                self.set("policy.file", violation.file.as_deref());
                self.set("violation.type", &*finding.title);
                self.set("violation.location", &*finding.location);
                self.set("violation.content", &*finding.content);
            }
            Detail::Gap { cause, description, count } => {
                self.set("description", &**description);
                self.set("cause", *cause);
                self.set("count", *count);
            }
        }
    }

    fn add_server(&mut self, server: &Server) {
        let (identity, masked) = (&server.identity, server.masked());
        let reader = identity.chain.last().or(identity.caller.as_ref());
        let package = server.packages.first();
        self.set("entity_id", &*server.entity);
        self.set("mcp.server.name", masked.name.as_deref());
        self.set("network.transport", if server.remote().is_some() { "tcp" } else { "pipe" });
        self.set("url.full", masked.url.as_deref());
        self.set("process.pid", identity.pid);
        self.set("process.command_line", reader.map(|_| &*masked.line));
        self.set("user.id", reader.map(|launch| launch.uid.to_string()));
        self.set("user.name", reader.and_then(|launch| launch.user.as_deref()));
        self.set("container.id", identity.container.as_deref());
        self.set("package.name", package.map(|package| &*package.name));
        self.set("package.version", package.and_then(|package| package.version.as_deref()));
        for (key, value) in &server.labels {
            self.set(key, &**value);
        }
    }

    fn add_connection(&mut self, server: &Server) {
        let (identity, masked) = (&server.identity, server.masked());
        let described = match server.remote() {
            Some(remote) => {
                let kind = if remote.transport == Transport::LegacySse { "sse" } else { "http" };
                self.set("coverage", (remote.transport == Transport::Opaque).then_some("opaque"));
                json!({"auth": remote.authenticated, "type": kind, "url": masked.url})
            }
            None => json!({"args": masked.args, "command": masked.command, "type": "stdio"}),
        };
        self.body = json!({
            "context": {"process": {"pid": identity.client_pid.or(identity.pid).unwrap_or_default()}},
            "entity_id": server.entity,
            "server": described,
        });
        let chain: Vec<_> =
            identity.chain.iter().map(|launch| mask::text(&launch.command)).collect();
        self.set("launch_chain", (!chain.is_empty()).then_some(chain));
    }
}
