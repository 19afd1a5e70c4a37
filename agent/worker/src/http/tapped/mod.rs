//! A copy of one HTTP connection. Its requests join the same conversations as the relay's.

mod body;
mod response;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Instant, SystemTime},
};

use http::{Method, header::HOST, request::Parts, uri::Authority};
use mcpward_engine::{
    identity::Identity,
    inventory::Rehearsal,
    mcp::{Peer, Ruling},
    policy::Policy,
    web::{
        self, Location, TlsPlan,
        wire::{Part, StreamId, Wire},
    },
};
use mcpward_os::{ipc::Way, process::Process};

use self::{body::Body, response::Response};
use super::{Conduit, Link, Web, answer::Exchange, conversations::Conversation, place::Call};
use crate::{claim::Claim, relayed::locate};

/// Past this many open requests on one connection, the oldest is forgotten.
const MAX_STREAMS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Policies<'a> {
    pub in_force: &'a Policy,
    pub observing: &'a Policy,
}

#[derive(Default)]
pub struct Outcome {
    /// The first-send gate has a new host to look for.
    pub has_discovered: bool,
    /// The host to cut the caller off from, and why.
    pub cut: Option<(Location, String)>,
    /// A request over TLS was dealt with, which its caller may be waiting for.
    pub is_judged: bool,
    /// There is no point in copying more.
    pub is_foreign: bool,
}

enum Stream {
    Request(Box<Parts>, Body),
    Response(Box<Response>),
}

pub struct Connection {
    web: Arc<Web>,
    caller: Identity,
    network: u64,
    /// For TLS, the caller's connections that the relay did not have when the tap began.
    direct: Option<Vec<Way>>,
    /// Under TLS only a request says where the connection leads.
    conduit: Option<Arc<Conduit>>,
    wire: Wire,
    streams: BTreeMap<StreamId, Stream>,
    latest: Option<Arc<Conversation>>,
    has_gap: bool,
    exited: Option<Instant>,
}

impl Connection {
    fn new(web: &Arc<Web>, caller: Identity, network: u64, direct: Option<Vec<Way>>) -> Self {
        let (wire, streams) = Default::default();
        Self {
            web: web.clone(),
            caller,
            network,
            direct,
            conduit: None,
            wire,
            streams,
            latest: None,
            has_gap: false,
            exited: None,
        }
    }

    pub fn plain(web: &Arc<Web>, caller: Identity, destination: SocketAddr) -> Self {
        let mut connection = Self::new(web, caller, 0, None);
        connection.conduit = Some(connection.lead_to(locate(destination)).into());
        connection
    }

    pub fn tls(web: &Arc<Web>, caller: Identity, network: u64, direct: Vec<Way>) -> Self {
        Self::new(web, caller, network, Some(direct))
    }

    fn lead_to(&self, target: Location) -> Conduit {
        Conduit::new(
            self.web.clone(),
            Link::Tap { network: self.network },
            self.caller.clone(),
            target,
        )
    }

    pub fn feed(
        &mut self,
        policies: Policies,
        from: Peer,
        bytes: &[u8],
        after_loss: bool,
        time: SystemTime,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        for part in self.wire.feed(from, bytes, after_loss) {
            self.take(policies, part, time, &mut outcome);
        }
        outcome.is_judged = self.direct.is_some() && (outcome.is_judged || outcome.is_foreign);
        outcome
    }

    fn take(&mut self, policies: Policies, part: Part, time: SystemTime, outcome: &mut Outcome) {
        let policy = policies.observing;
        match part {
            Part::Request(id, request) => {
                let head = request.into_parts().0;
                outcome.is_foreign |= self.aim(policies.in_force, &head).is_none();
                if self.streams.len() == MAX_STREAMS {
                    self.streams.pop_first();
                }
                let body = Body::new(&head.headers, Claim::new(&self.caller));
                self.streams.insert(id, Stream::Request(head.into(), body));
            }
            Part::Data(from, id, bytes) => match (from, self.streams.get_mut(&id)) {
                (Peer::Client, Some(Stream::Request(_, body))) => body.push(bytes),
                (Peer::Server, Some(Stream::Response(response))) => {
                    let is_wanted = response.push(policy, bytes, time);
                    if !is_wanted {
                        self.forget(id, outcome);
                    }
                }
                _ => {}
            },
            Part::End(Peer::Client, id) => {
                if let Some(Stream::Request(head, body)) = self.streams.remove(&id) {
                    let response = self.judge(policies, &head, &body, time, outcome);
                    self.streams
                        .extend(response.map(|response| (id, Stream::Response(response.into()))));
                    outcome.is_judged = true;
                    outcome.is_foreign |=
                        self.is_of_no_interest() && head.method != Method::CONNECT;
                }
            }
            Part::Response(id, head) => {
                if let Some(Stream::Response(response)) = self.streams.get_mut(&id)
                    && !response.begin(policy, head, time)
                {
                    self.forget(id, outcome);
                }
            }
            Part::End(Peer::Server, id) => {
                if let Some(Stream::Response(response)) = self.streams.remove(&id) {
                    response.end(policy, time);
                }
            }
            Part::Reset(id) => drop(self.streams.remove(&id)),
            Part::Lost(from) => self.streams.retain(|_, stream| match (from, stream) {
                (Peer::Client, Stream::Request(..)) => false,
                (Peer::Server, Stream::Response(response)) => response.survives_a_loss(),
                _ => true,
            }),
            Part::Unreadable if !std::mem::replace(&mut self.has_gap, true) => {
                let pid = self.caller.pid.unwrap_or_default();
                let description = format!(
                    "an HTTP/2 connection of process {pid} goes unjudged, because its start was not seen"
                );
                self.web.hub.events.gap("worker", description, 1);
                outcome.is_judged = true;
            }
            Part::Unreadable => {}
            Part::Foreign => outcome.is_foreign = true,
        }
    }

    fn forget(&mut self, id: StreamId, outcome: &mut Outcome) {
        self.streams.remove(&id);
        outcome.is_foreign |= self.is_of_no_interest();
    }

    /// The kernel looks at HTTP/1's next request afresh. HTTP/2 cannot be picked up again.
    fn is_of_no_interest(&self) -> bool {
        self.latest.is_none() && self.streams.is_empty() && !self.wire.is_http2()
    }

    /// `None` if the connection is not this tap's to judge.
    fn aim(&mut self, policy: &Policy, head: &Parts) -> Option<()> {
        let named = || {
            head.uri
                .authority()
                .cloned()
                .or_else(|| Authority::try_from(head.headers.get(HOST)?.as_bytes()).ok())
        };
        let target =
            |tls| named().and_then(|named| Location::new(tls, named.host(), named.port_u16(), ""));
        match &self.direct {
            Some(direct) if self.conduit.is_none() => {
                let host = target(true).filter(|host| policy.tls_plan(host) != TlsPlan::Ignore)?;
                let count = direct.iter().filter(|way| way.leads_to(&host)).count();
                self.conduit = Some(
                    self.web
                        .discovered
                        .claim(&self.caller, &host, count)
                        .then(|| self.lead_to(host))?
                        .into(),
                );
            }
            None if head.method == Method::CONNECT => {
                let mut conduit = self.lead_to(target(false)?);
                conduit.tunnels.push(Default::default());
                self.conduit = Some(conduit.into());
            }
            _ => {}
        }
        Some(())
    }

    /// `None` if the response is of no interest.
    fn judge(
        &mut self,
        policies: Policies,
        head: &Parts,
        body: &Body,
        time: SystemTime,
        outcome: &mut Outcome,
    ) -> Option<Response> {
        let conduit = self.conduit.clone()?;
        let mut call = conduit.call(head);
        let decoded = body.whole();
        let shown = decoded.as_ref().copied().unwrap_or(body.start());
        let Some(conversation) = conduit.conversation(head, &mut call, shown, decoded.is_err())
        else {
            // It may be the GET of legacy SSE.
            let may_be_a_stream = head.method == Method::GET && web::accepts_events(&head.headers);
            return may_be_a_stream
                .then(|| Response::new(Exchange::new(conduit, None, call, head)));
        };
        self.latest = Some(conversation.clone());
        let mut exchange = Exchange::new(conduit.clone(), Some(conversation.clone()), call, head);
        if self.direct.is_some() {
            outcome.has_discovered |= self.web.discovered.insert(&self.caller, &conduit.target);
            if let Some(denial) = self.review(policies.in_force, time) {
                outcome.cut = Some(denial);
                return None;
            }
        }
        let ruling = conversation.learning(|session, _, _| {
            if let Some(resolver) = self.web.hub.resolver(policies.observing) {
                resolver.update(session, policies.observing);
            }
            // This request may have arrived. Cutting the caller off sends its next to the relay.
            if policies.in_force.enforces()
                && self.direct.is_some()
                && policies.in_force.tls_plan(&conduit.target) != TlsPlan::Opaque
            {
                let hits = Rehearsal::of(policies.in_force, session.server())
                    .exchange(&String::from_utf8_lossy(shown), None);
                let reason = hits.iter().find(|hit| hit.blocks).map(|hit| {
                    format!("mcpward cut this connection: {} (rule {})", hit.reason, hit.rule)
                });
                outcome.cut =
                    outcome.cut.take().or(reason.map(|reason| (conduit.target.clone(), reason)));
            }
            match decoded {
                Ok(body) => session.judge_request(policies.observing, &head.headers, body, time).0,
                Err(why) => session.judge_unreadable_request(policies.observing, shown, why, time),
            }
        });
        if let Ruling::Forward { ticket, .. } = ruling {
            exchange.ticket = ticket;
        }
        Some(Response::new(exchange))
    }

    /// Applies the connection rules that enforce. Plain HTTP meets them at the first-send gate.
    pub fn review(&mut self, policy: &Policy, time: SystemTime) -> Option<(Location, String)> {
        let conduit = self.conduit.as_ref().filter(|_| self.direct.is_some())?;
        let judge = |session: &mut mcpward_engine::mcp::Session, _: &Policy, _| {
            session.is_denied(policy).then(|| session.judge_host(policy, true, time))?
        };
        Some((conduit.target.clone(), self.latest.as_ref()?.with(judge)?))
    }

    /// A socket's end is reported. A process that exits need not free its TLS connections.
    pub fn is_over(&mut self, drained: Instant) -> bool {
        let is_alive = |pid| Process::open(pid).is_ok_and(|process| process.is_alive());
        if self.direct.is_some() && !self.caller.pid.is_some_and(is_alive) {
            self.exited.get_or_insert_with(Instant::now);
        }
        self.exited.is_some_and(|exited| exited < drained)
    }

    pub fn close(&mut self, policy: &Policy, time: SystemTime) {
        if let Some(part) = self.wire.close() {
            self.take(
                Policies { in_force: policy, observing: policy },
                part,
                time,
                &mut Outcome::default(),
            );
        }
        if let Some(conduit) = self.conduit.as_ref().filter(|_| self.direct.is_some()) {
            self.web.discovered.release(&self.caller, &conduit.target);
        }
    }
}

/// Judges a ClientHello that went by while nothing enforced. `is_tapped` says that the messages
/// will follow, and with them the whole URL.
pub fn greeted(web: &Arc<Web>, caller: Identity, network: u64, host: Location, is_tapped: bool) {
    let policy = web.hub.policy().observing();
    let is_known = match policy.tls_plan(&host) {
        TlsPlan::Unknown => false,
        TlsPlan::Opaque if !is_tapped => true,
        _ => return,
    };
    let conduit = Conduit::new(web.clone(), Link::Tap { network }, caller, host.clone());
    let conversation = web.conversations.of_client(&conduit, &Call::opaque(host), false);
    conversation.with(|session, _, now| session.judge_host(&policy, is_known, now));
}
