//! The part that reads traffic. It is the supervisor's child, and has no privilege.

pub mod http;
pub mod hub;
mod known_servers;
mod relayed;
mod spliced;
mod stderr;
pub mod stdio;

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, Mutex, mpsc},
    thread,
    time::SystemTime,
};

use anyhow::{Context, Result, bail};
use mcpward_engine::{
    Recognition,
    identity::launchers::RUNNERS,
    mcp::{Session, sniff},
    web::{HostPattern, Remote},
};
use nix::unistd::User;
use rustix::process::DumpableBehavior;

use self::{hub::Hub, known_servers::KnownServers, stderr::Stderr, stdio::News};
use crate::{
    events::Trail,
    lock, policy_files,
    protocol::{self, Answer, GapCause, Gates, Packet, Question, Sender, ToSupervisor, ToWorker},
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
}

pub fn main() -> Result<()> {
    // `SSL_CERT_FILE` may be readable by root alone.
    let trust = http::Trust::load()?;
    drop_privilege().context("the worker cannot give up its privilege")?;
    let (supervisor, mut receiver) =
        protocol::split(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?))?;
    let Packet { message, descriptors, .. } = receiver.receive()?;
    let (ToWorker::Start { version: protocol::VERSION, observe, policy }, Ok([events, known])) =
        (message, <[_; 2]>::try_from(descriptors))
    else {
        bail!("the supervisor speaks another version of the protocol");
    };
    let policy = match policy_files::compile(&policy, observe) {
        Ok(policy) => policy,
        Err(error) => {
            return Ok(supervisor.send(&ToSupervisor::InvalidPolicy(error.0), &[], &[])?);
        }
    };
    let trail = Trail::start(File::from(events))?;
    let known = Mutex::new(
        KnownServers::load(File::from(known)).context("cannot read the file of known servers")?,
    );
    let hub = Hub::new(policy, observe, trail.events.clone());
    let worker = Arc::new(Worker {
        web: http::Web::new(hub.clone(), trust),
        hub,
        requests: Default::default(),
        supervisor,
        known,
        sessions: Default::default(),
    });
    worker.publish_gates();

    // A large policy takes a while to compile, and held processes must not wait for that.
    let (reload, changes) = mpsc::channel();
    let reloading = worker.clone();
    thread::Builder::new().name("policy".into()).spawn(move || {
        for sources in changes {
            reloading.hub.reload(sources);
            reloading.publish_gates();
        }
    })?;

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
            ToWorker::Session { id, identity, kin } => {
                if let Err(error) = spliced::start(&worker, id, identity, kin, &bytes, descriptors)
                {
                    worker.hub.events.gap(
                        "worker",
                        format!("a session was cut, because it could not be relayed: {error}"),
                        1,
                    );
                }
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
        self.supervisor.tell(&ToSupervisor::Gates(Gates {
            enforcing: policy.enforces(),
            listed: watch.listed.clone(),
            hosts: watch.hosts.iter().flat_map(HostPattern::spellings).map(String::from).collect(),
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
            Question::Unreachable { identity, address, why } => {
                let remote = address.map(|address| Remote::opaque(relayed::locate(address)));
                let server = remote
                    .into_iter()
                    .fold(self.hub.server(identity), |server, remote| server.at(remote));
                session = Session::new(server, self.hub.events.ids.clone());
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
