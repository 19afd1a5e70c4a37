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

use crate::{
    checks::{Effect, Violation},
    detect::mask,
    identity::{Server, base_name},
    mcp::{Activity, Cancellations, Kind, Peer, ToolNotes},
    meters::Meters,
    pins::Pins,
    web::Transport,
};

const CONNECT: &str = "mcp_client_connect";
const REQUEST: &str = "mcp_request";
const EFFECT: &str = "mcp_tool_effect";
const VIOLATION: &str = "mcp_policy_violation";
const APPROVAL: &str = "mcp_approval";
const GAP: &str = "mcp_audit_gap";
pub const NAMES: [&str; 6] = [CONNECT, REQUEST, EFFECT, VIOLATION, APPROVAL, GAP];

/// What all sessions have in common.
#[derive(Debug, Default)]
pub struct Shared {
    next_id: AtomicU64,
    pub pins: Pins,
    pub(crate) meters: Meters,
    pub(crate) notes: ToolNotes,
    pub(crate) cancellations: Cancellations,
    records_content: bool,
}

impl Shared {
    /// With `records_content`, each call's request and answer become an [`Event::content`].
    pub fn new(records_content: bool) -> Self {
        Self { records_content, ..Self::default() }
    }

    pub(crate) fn records_content(&self) -> bool {
        self.records_content
    }

    /// Ids rise, follow the clock in microseconds, and so differ between runs.
    pub(crate) fn next_id(&self, now: SystemTime) -> u64 {
        let micros = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        self.next_id.fetch_max(micros, Ordering::Relaxed);
        self.next_id.fetch_add(1, Ordering::Relaxed)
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
    /// It is a server, or more is known of it. For the inventory alone.
    Seen,
    /// For replay alone. The event's id is that of the call.
    Content {
        from: Peer,
        message: String,
    },
    /// With the event and the tool of each call in flight, the likeliest first.
    Effect {
        activity: Activity,
        calls: Vec<(u64, String)>,
    },
    Request {
        method: &'static str,
        kind: Kind,
        name: String,
        request_id: Option<String>,
        outcome: Outcome,
        duration: Duration,
        /// Its id, and who gave it.
        approval: Option<Box<[String; 2]>>,
    },
    Approval(Box<Approval>),
    Violation {
        violation: Box<Violation>,
        source: u64,
        /// What the message was about.
        target: Option<(Kind, String)>,
    },
    Gap {
        cause: &'static str,
        description: String,
        count: u64,
    },
}

/// A step in the life of an approval.
#[derive(Clone, Debug)]
pub struct Approval {
    pub id: String,
    /// `requested`, `approved` or `denied`.
    pub step: &'static str,
    pub tool: String,
    pub server_id: String,
    pub caller: String,
    pub approver: Option<String>,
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
    pub fn of(number: u8) -> Self {
        [Self::Error, Self::Warn]
            .into_iter()
            .find(|severity| number >= *severity as u8)
            .unwrap_or(Self::Info)
    }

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
    /// How many of the attributes are the event's own. The rest describe its server.
    pub own: usize,
}

/// A call's request or answer, masked.
pub struct Content {
    pub call: u64,
    pub from: Peer,
    pub message: String,
    pub was_masked: bool,
}

impl Event {
    /// Says that `count` things went unrecorded or unjudged.
    pub fn gap(
        shared: &Shared,
        now: SystemTime,
        cause: &'static str,
        description: String,
        count: u64,
    ) -> Self {
        Self {
            id: shared.next_id(now),
            time: now,
            server: None,
            detail: Detail::Gap { cause, description, count },
        }
    }

    pub fn approval(shared: &Shared, time: SystemTime, approval: Approval) -> Self {
        Self {
            id: shared.next_id(time),
            time,
            server: None,
            detail: Detail::Approval(approval.into()),
        }
    }

    /// Whether it tells of something that was blocked.
    pub fn is_enforcement(&self) -> bool {
        match &self.detail {
            Detail::Violation { violation, .. } => violation.blocks(),
            Detail::Request { outcome, .. } => *outcome == Outcome::Blocked,
            _ => false,
        }
    }

    /// The user whose session it is of.
    pub fn uid(&self) -> Option<u32> {
        Some(self.server.as_ref()?.identity.actor()?.uid)
    }

    pub fn is_call(&self) -> bool {
        matches!(self.detail, Detail::Request { .. })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn time(&self) -> SystemTime {
        self.time
    }

    pub fn server(&self) -> Option<&Arc<Server>> {
        self.server.as_ref()
    }

    /// Whether it only puts its server in the inventory.
    pub fn is_sighting(&self) -> bool {
        matches!(self.detail, Detail::Seen)
    }

    /// Whether it has a [`Record`].
    pub fn is_recorded(&self) -> bool {
        !matches!(self.detail, Detail::Seen | Detail::Content { .. })
    }

    /// The bytes of traffic that it holds.
    pub fn weight(&self) -> usize {
        if let Detail::Content { message, .. } = &self.detail { message.len() } else { 0 }
    }

    pub fn content(&self) -> Option<Content> {
        let Detail::Content { from, message } = &self.detail else {
            return None;
        };
        let mut message: Value = serde_json::from_str(message).ok()?;
        let id = message.get_mut("id").map(Value::take);
        let was_masked = mask::json(&mut message, mask::whole);
        message.as_object_mut()?.extend(id.map(|_| ("id".into(), 1.into())));
        Some(Content { call: self.id, from: *from, message: message.to_string(), was_masked })
    }

    /// `None` for what is no part of the audit trail.
    pub fn record(&self) -> Option<Record> {
        let (name, severity, kind) = match &self.detail {
            Detail::Seen | Detail::Content { .. } => return None,
            Detail::Effect { .. } => (EFFECT, Severity::Info, "event"),
            Detail::Connect => (CONNECT, Severity::Info, "event"),
            Detail::Request { .. } => (REQUEST, Severity::Info, "event"),
            Detail::Approval(_) => (APPROVAL, Severity::Info, "event"),
            Detail::Violation { violation, .. } if violation.redacts() => {
                (VIOLATION, Severity::Warn, "remediation")
            }
            Detail::Gap { .. } => (GAP, Severity::Warn, "event"),
            Detail::Violation { .. } if self.is_enforcement() => {
                (VIOLATION, Severity::Error, "remediation")
            }
            Detail::Violation { .. } => (VIOLATION, Severity::Warn, "log"),
        };
        let source = match &self.detail {
            Detail::Violation { source, .. } => *source,
            Detail::Effect { calls, .. } => calls.first()?.0,
            _ => self.id,
        };
        let mut record = Record {
            time: self.time,
            name,
            severity,
            body: name.into(),
            attributes: Vec::with_capacity(24),
            own: 0,
        };
        record.set("event_name", name);
        record.set("type", kind);
        record.set("event_id", self.id);
        record.set("source_event_id", source);
        record.add_detail(&self.detail);
        if let Some(server) =
            self.server.as_ref().filter(|_| matches!(self.detail, Detail::Connect))
        {
            record.add_connection(server);
        }
        record.own = record.attributes.len();
        self.server.iter().for_each(|server| record.add_server(server));
        Some(record)
    }
}

impl Record {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.attributes.iter().find(|(name, _)| *name == key)?.1.as_str()
    }

    /// Adds an attribute, unless it has no value.
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.attributes.push((key, value));
        }
    }

    fn add_detail(&mut self, detail: &Detail) {
        match detail {
            Detail::Connect | Detail::Seen | Detail::Content { .. } => {}
            Detail::Effect { activity, calls } => self.add_effect(activity, calls),
            Detail::Approval(approval) => {
                let Approval { id, step, tool, server_id, caller, approver } = &**approval;
                let by =
                    approver.as_ref().map(|approver| format!(" by {approver}")).unwrap_or_default();
                self.set(
                    "description",
                    format!("the call of `{tool}` for {caller} was {step}{by} (approval {id})"),
                );
                self.set("approval.id", &**id);
                self.set("approval.step", *step);
                self.set("approval.caller", &**caller);
                self.set("approval.by", approver.as_deref());
                self.set(Kind::Tool.attribute(), &**tool);
                self.set("server_id", &**server_id);
            }
            Detail::Request { method, kind, name, request_id, outcome, duration, approval } => {
                for (key, value) in ["approval.id", "approval.by"]
                    .into_iter()
                    .zip(approval.iter().flat_map(|approval| approval.iter()))
                {
                    self.set(key, &**value);
                }
                self.set("mcp.method.name", *method);
                self.set(kind.attribute(), mask::text(name));
                self.set("jsonrpc.request.id", request_id.as_deref().map(mask::text));
                self.set("outcome", json!(outcome));
                self.set("duration_ms", duration.as_micros() as f64 / 1000.0);
            }
            Detail::Violation { violation, target, .. } => {
                if let Some((kind, name)) = target {
                    self.set(kind.attribute(), mask::text(name));
                }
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
                self.set(
                    "remediation_kind",
                    violation
                        .enforced
                        .then(|| if violation.redacts() { "redact" } else { "block" }),
                );
                self.set("policy.check", finding.check);
                if let Effect::Refuse(answer) | Effect::Advise(answer) | Effect::Redact(_, answer) =
                    &finding.effect
                    && answer.data.get("original_action").is_some()
                {
                    for key in
                        ["action", "original_action", "mode", "reason", "policy_id", "severity"]
                    {
                        self.set(key, answer.data[key].clone());
                    }
                }
                self.set("policy.file", violation.file.as_deref());
                self.set(
                    "violation.reason",
                    Some(&*finding.reason).filter(|reason| !reason.is_empty()),
                );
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

    fn add_effect(&mut self, activity: &Activity, calls: &[(u64, String)]) {
        let tools: Vec<_> = calls.iter().map(|(_, tool)| mask::text(tool)).collect();
        let did = match activity {
            Activity::Ran { pid, command, args } => {
                let (command, args) = (mask::text(command), mask::arguments(args));
                let line = [base_name(&command)]
                    .into_iter()
                    .chain(args.iter().map(String::as_str))
                    .collect::<Vec<_>>()
                    .join(" ");
                self.set("effect", "process");
                self.set("effect.pid", *pid);
                self.set("effect.command", command);
                self.set("effect.args", args);
                format!("ran `{line}`")
            }
            Activity::Connected { address, child } => {
                let child = child.as_ref().map(|(pid, name)| (*pid, mask::text(name)));
                self.set("effect", "connection");
                self.set("effect.pid", child.as_ref().map(|(pid, _)| *pid));
                self.set("network.peer.address", address.ip().to_string());
                self.set("network.peer.port", address.port());
                let through =
                    child.map(|(_, name)| format!("ran `{name}`, which ")).unwrap_or_default();
                format!("{through}connected to {address}")
            }
        };
        let is_certain = calls.len() == 1;
        let doubt = if is_certain { "" } else { " (uncertain: these calls overlapped)" };
        self.set("description", format!("tool `{}` {did}{doubt}", tools.join("` or `")));
        self.set(Kind::Tool.attribute(), tools.first().cloned());
        self.set("link", if is_certain { "certain" } else { "uncertain" });
        self.set(
            "link.event_ids",
            (!is_certain).then(|| calls.iter().map(|(id, _)| *id).collect::<Vec<_>>()),
        );
    }

    fn add_server(&mut self, server: &Server) {
        let (identity, masked) = (&server.identity, server.masked());
        let reader = identity.actor();
        let package = server.packages.first();
        self.set("entity_id", &*server.entity);
        self.set("server_id", server.id());
        self.set("mcp.server.name", masked.name.as_deref());
        self.set("network.transport", if server.remote().is_some() { "tcp" } else { "pipe" });
        self.set("url.full", masked.url.as_deref());
        self.set("process.pid", identity.pid);
        self.set("process.command_line", reader.map(|_| &*masked.line));
        self.set("user.id", reader.map(|launch| launch.uid.to_string()));
        self.set("user.name", reader.and_then(|launch| launch.user.as_deref()));
        self.set("container.id", identity.container.as_deref());
        self.set("k8s.pod.uid", identity.pod.as_deref());
        self.set("package.name", package.map(|package| &*package.name));
        self.set("package.version", package.and_then(|package| package.version.as_deref()));
        let claims = &server.latest_principal().claims;
        self.set("connector", claims.connector.as_deref());
        self.set("agent", claims.agent.as_deref());
        self.set("role", claims.role.as_deref());
        self.set("tenant", claims.tenant.as_deref());
        self.set("client.address", claims.address.as_deref());
        self.set("key.fingerprint", server.key().map(|key| key.fingerprint()));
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
