//! The part that reads traffic. It is the supervisor's child, and has no privilege.

pub mod approvals;
pub mod http;
pub mod hub;
mod known_servers;
mod relayed;
mod spliced;
mod stderr;
pub mod stdio;
mod taps;
mod wrappers;

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::SystemTime,
};

use anyhow::{Context, Result, bail};
use mcpward_engine::{
    Recognition,
    identity::{Server, launchers::RUNNERS},
    mcp::{Session, sniff},
    policy::Source,
    web::{HostPattern, Remote},
};
use nix::unistd::User;
use rustix::process::DumpableBehavior;

use self::{hub::Hub, known_servers::KnownServers, stderr::Stderr, stdio::News};
use crate::{
    control::{self, Request, Status},
    events::{Keeping, Trail},
    lock, policy_files,
    protocol::{self, Answer, GapCause, Gates, Packet, Question, Sender, ToSupervisor, ToWorker},
    store,
    sys::Credentials,
};

/// Judging a longer message would hold up the other sessions on its thread.
const HEAVY_BYTES: usize = 4 << 20;
/// The id of `nobody`, for a host that has no such name.
const OVERFLOW_ID: u32 = 65534;

struct Worker {
    hub: Arc<Hub>,
    supervisor: Sender<ToSupervisor>,
    known: Mutex<KnownServers>,
    sessions: spliced::Sessions,
    web: Arc<http::Web>,
    requests: relayed::Requests,
    taps: taps::Taps,
    status: Mutex<Status>,
}

/// Returns the worker, and the audit trail that it writes to.
fn start(
    state: &Path,
    supervisor: Sender<ToSupervisor>,
    start: Packet<ToWorker>,
) -> Result<Option<(Arc<Worker>, Trail)>> {
    // `SSL_CERT_FILE` may be readable by root alone, as the database is.
    let trust = http::Trust::load()?;
    let databases = store::open(state)
        .and_then(|writing| Ok((writing, store::open(state)?, store::open(state)?)));
    let resolver = crate::resolvers::Resolver::from_environment();
    drop_privilege().context("the worker cannot give up its privilege")?;
    let mut descriptors = start.descriptors.into_iter();
    let (
        ToWorker::Start {
            version: protocol::VERSION,
            observe,
            records_content,
            policy,
            scope,
            is_daemon,
        },
        Some(events),
        Some(known),
    ) = (start.message, descriptors.next(), descriptors.next())
    else {
        bail!("the supervisor speaks another version of the protocol");
    };
    let status = Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::os::unix::process::parent_id(),
        worker_pid: std::process::id(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        scope,
        mode: String::new(),
        policy_files: policy.iter().map(|source| source.path.clone()).collect(),
        policy_error: None,
        records_content,
    };
    let compile = || {
        let options = crate::settings::options(observe)?;
        anyhow::Ok((Arc::new(policy_files::compile(&policy, &options)?), options, resolver?))
    };
    let ((policy, options, resolver), (writing, reading, desk)) = match (compile(), databases) {
        (Ok(compiled), Ok(databases)) => (compiled, databases),
        (Err(error), _) => {
            return Ok(supervisor
                .send(&ToSupervisor::InvalidPolicy(format!("{error:#}")), &[], &[])
                .map(|()| None)?);
        }
        (_, Err(error)) => {
            return Ok(supervisor
                .send(&ToSupervisor::Failed(format!("{error:#}")), &[], &[])
                .map(|()| None)?);
        }
    };
    let trail = Trail::start(
        File::from(events),
        Some(writing),
        Keeping { policy: policy.clone(), records_content, is_daemon },
    )?;
    let known =
        KnownServers::load(File::from(known)).context("cannot read the file of known servers")?;
    let hub = Hub::new(
        policy,
        options,
        trail.events.clone(),
        approvals::Desk::guarded(desk),
        resolver.map(crate::resolvers::Resolver::start).transpose()?,
    );
    let worker = Arc::new(Worker {
        web: http::Web::new(hub.clone(), trust),
        hub,
        requests: Default::default(),
        supervisor,
        known: Mutex::new(known),
        sessions: Default::default(),
        taps: Default::default(),
        status: Mutex::new(status),
    });
    worker.web.discovered.recall(&store::query::sightings(&reading, None)?);
    worker.publish_gates();
    let (asked, reading) = (worker.clone(), Mutex::new(reading));
    let answer = move |request: &Request, viewer| match request {
        Request::Query(query) => query.answer(&lock(&reading), viewer),
        Request::Status => Ok(serde_json::to_value(asked.status(viewer))?),
        Request::Approvals { all } => {
            let viewer = viewer.filter(|&uid| !approvals::may_approve(&asked.hub.policy(), uid));
            Ok(serde_json::to_value(store::approvals::list(&lock(&reading), viewer, *all)?)?)
        }
        Request::Settle { id, approves } => {
            if viewer.is_some_and(|uid| !approvals::may_approve(&asked.hub.policy(), uid)) {
                bail!(
                    "only root, and those whom the policy lists under `approvals.approvers`, may answer"
                );
            }
            let settle = |database: &mut _| {
                store::approvals::settle(database, id, *approves, viewer.unwrap_or(0))
            };
            Ok(serde_json::to_value(asked.hub.desk.with(settle)?)?)
        }
    };
    descriptors.next().map(|listener| control::serve(listener.into(), answer)).transpose()?;
    Ok(Some((worker, trail)))
}

pub fn main(state: &Path) -> Result<()> {
    let (supervisor, mut receiver) =
        protocol::split(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    let Some((worker, _trail)) = start(state, supervisor, receiver.receive()?)? else {
        return Ok(());
    };

    // A large policy takes a while to compile, and held processes must not wait for that.
    let (reload, changes) = mpsc::channel();
    let reloading = worker.clone();
    thread::Builder::new()
        .name("policy".into())
        .spawn(move || changes.into_iter().for_each(|sources| reloading.reload(sources)))?;

    let runtime =
        tokio::runtime::Builder::new_multi_thread().thread_name("relay").enable_all().build()?;
    let entered = runtime.enter();
    loop {
        let Ok(Packet { message, bytes, mut descriptors }) = receiver.receive() else {
            worker.hub.events.gap(
                "supervisor",
                "the supervisor died, so protection has ended".into(),
                1,
            );
            break;
        };
        match message {
            ToWorker::Stop | ToWorker::Start { .. } => break,
            ToWorker::Policy(sources) => reload.send(sources)?,
            ToWorker::Ask { id, question } => {
                drop(tokio::spawn(worker.clone().answer(id, question, bytes, descriptors.pop())))
            }
            ToWorker::Session { id, identity, kin, tap } => {
                let (splice, worker) = (spliced::Splice { id, identity, kin, tap }, worker.clone());
                tokio::spawn(async move {
                    if let Err(error) = splice.relay(worker.clone(), bytes, descriptors).await {
                        worker.hub.events.gap(
                            "worker",
                            format!("a session was cut, because it could not be relayed: {error}"),
                            1,
                        );
                    }
                });
            }
            ToWorker::Ring => {
                let ring = descriptors.pop().context("the worker is out of descriptors")?;
                taps::Taps::start(&worker, ring).context("cannot read the taps' ring")?;
            }
            ToWorker::Tapped { id, tapped } => worker.taps.describe(id, tapped),
            ToWorker::Greeting { caller, network, host, is_tapped } => {
                http::tapped::greeted(&worker.web, caller, network, host, is_tapped)
            }
            ToWorker::Say(line) => {
                tokio::spawn(async move { Stderr::new(descriptors.pop()).line(&line).await });
            }
            ToWorker::Connection { id, caller, network, destination, has_server } => {
                let mut descriptors = descriptors.into_iter();
                let client = descriptors.next();
                let server = has_server.then(|| descriptors.next()).flatten();
                let arrival = relayed::Arrival {
                    id,
                    caller,
                    network,
                    destination,
                    client,
                    server,
                    stderr: descriptors.next(),
                };
                if let Err(error) = arrival.start(&worker, &bytes) {
                    worker.hub.events.gap(
                        "worker",
                        format!("a connection was cut, because it could not be relayed: {error}"),
                        1,
                    );
                }
            }
            ToWorker::Granted { id, error } => {
                worker.requests.granted(id, error.map_or(Ok((bytes, descriptors.pop())), Err))
            }
            ToWorker::Identity { session, identity } => {
                worker.sessions.tell(session, News::Identity(identity.into()))
            }
            ToWorker::ReaderWantsMore { session } => {
                worker.sessions.tell(session, News::ReaderWantsMore)
            }
            ToWorker::Gap { cause: GapCause::Kernel, description, count } => {
                worker.hub.events.gap("kernel", description, count)
            }
            ToWorker::Gap { cause: GapCause::Supervisor, description, count } => {
                worker.hub.events.gap("supervisor", description, count)
            }
        }
    }
    drop(entered);
    worker.taps.stop();
    runtime.block_on(worker.hub.stop());
    worker.web.close();
    runtime.shutdown_background();
    Ok(())
}

fn drop_privilege() -> Result<()> {
    // The terminal's signals are for the supervisor, which stops us in good order.
    crate::process::detach(c"mcpward-worker")?;
    let account = ["mcpward", "nobody"]
        .into_iter()
        .find_map(|name| User::from_name(name).ok()?.filter(|user| !user.uid.is_root()));
    let (uid, gid) =
        account.map_or((OVERFLOW_ID.into(), OVERFLOW_ID.into()), |user| (user.uid, user.gid));
    Credentials { uid, gid, groups: Vec::new() }.assume()?;
    // A change of user keeps the capabilities of a process that was not root.
    let none = rustix::thread::CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    rustix::thread::set_no_new_privs(true)?;
    // Other processes of the same account must not read the traffic out of our memory.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

impl Worker {
    fn reload(&self, sources: Result<Vec<Source>, String>) {
        let files = sources.iter().flatten().map(|source| source.path.clone()).collect();
        let error = self.hub.reload(sources, || self.publish_gates());
        let mut status = lock(&self.status);
        if error.is_none() {
            status.policy_files = files;
        }
        status.policy_error = error;
    }

    fn status(&self, viewer: Option<u32>) -> Status {
        let mode = if self.hub.policy().enforces() { "enforcing" } else { "observing" }.into();
        let status = lock(&self.status).clone();
        // The error quotes the file.
        let shown = |error| {
            if viewer.is_some() {
                "the files have an error, so the last good policy is in force".into()
            } else {
                error
            }
        };
        Status { mode, policy_error: status.policy_error.map(shown), ..status }
    }

    /// It has answered MCP.
    fn learn(&self, server: &Server) {
        if lock(&self.known).learn(server) {
            self.publish_gates();
        }
    }

    fn publish_gates(&self) {
        // Held throughout, so that an older state cannot overtake a newer one.
        let known = lock(&self.known);
        let policy = self.hub.policy();
        let watch = policy.watch();
        let suspected = RUNNERS
            .into_iter()
            .map(String::from)
            .chain(known.names())
            .filter(|_| watch.known_servers)
            .collect();
        let discovered = self.web.discovered.hosts(&policy);
        self.supervisor.tell(&ToSupervisor::Gates(Gates {
            enforcing: policy.enforces(),
            resolves: policy.resolves(),
            has_discovered: !discovered.is_empty(),
            listed: watch.listed.clone(),
            hosts: watch
                .hosts
                .iter()
                .flat_map(HostPattern::spellings)
                .map(String::from)
                .chain(discovered)
                .collect(),
            every_host: watch.every_host,
            suspected,
            digests: watch.digests,
        }));
    }

    async fn answer(
        self: Arc<Self>,
        id: u64,
        question: Question,
        bytes: Vec<u8>,
        stderr: Option<OwnedFd>,
    ) {
        let (policy, now) = (self.hub.policy(), SystemTime::now());
        let (mut session, verdict);
        match question {
            Question::Sniff => {
                return self
                    .supervisor
                    .tell(&ToSupervisor::Answer { id, answer: Answer::Sniffed(sniff(&bytes)) });
            }
            Question::Launch { identity, has_channel } => {
                let launch = identity.chain.last().filter(|_| has_channel);
                let known = launch
                    .map_or(Recognition::Unknown, |launch| lock(&self.known).recognise(launch));
                session = self.hub.session(identity);
                verdict = session.judge_launch(&policy, known, now);
            }
            Question::Running { identity } => {
                let known = identity
                    .chain
                    .iter()
                    .any(|launch| lock(&self.known).recognise(launch) != Recognition::Unknown);
                session = self.hub.session(identity);
                // Its whole chain is there, so no exception can come to match later.
                verdict = session.judge_launch(
                    &policy,
                    if known { Recognition::Answered } else { Recognition::Unknown },
                    now,
                );
                if known {
                    session.sighted(now);
                }
            }
            Question::Unreachable { identity, address, why } => {
                let remote = address.map(|address| Remote::opaque(relayed::locate(address)));
                let server = remote
                    .into_iter()
                    .fold(self.hub.server(identity), |server, remote| server.at(remote));
                session = Session::new(server, self.hub.events.shared.clone());
                verdict = session.judge_unreachable(&policy, &why, now);
            }
        }
        self.hub.events.extend(session.take_events());
        let mut answer = Answer::Release;
        if let Some(end) = verdict.end {
            Stderr::new(stderr).line(&end.reason).await;
            answer = Answer::Kill;
        }
        self.supervisor.tell(&ToSupervisor::Answer { id, answer });
    }
}
