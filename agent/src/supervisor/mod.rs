//! The part that runs as root. It parses no message: it shows bytes to the worker and acts on the
//! answer.

mod dispatch;
pub mod doctor;
pub mod exec;
mod first_bytes;
mod held;
mod launch_gate;
mod launches;
mod net;
mod older;
mod preflight;
mod probes;
pub mod run;
mod scope;
mod sessions;
mod splice;
mod stdio_gate;
mod taps;
mod tracee;
mod upkeep;
mod wait_gate;
pub mod watchdog;
mod worker_link;

use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    process::Child,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use mcpward_engine::policy::Source;

pub use self::taps::canary::main as canary;
use self::{
    launches::Launches, probes::Probes, scope::Scope, sessions::Sessions, upkeep::Upkeep,
    watchdog::Watchdog, worker_link::WorkerLink,
};
use crate::{
    lock,
    policy_files::{Invalid, Watcher},
    protocol::{self, Gates, ToSupervisor, ToWorker},
    state::State,
    sys,
};

/// How long a stopping agent waits for holds in progress, and then for the worker.
const SETTLING: Duration = Duration::from_secs(2);
const WORKER_EXIT: Duration = Duration::from_secs(20);
/// How long a starting agent waits for its search for older processes.
const SEARCH: Duration = Duration::from_secs(10);

pub struct Options {
    pub policy: Option<PathBuf>,
    pub observe: bool,
    pub state: State,
    /// The size of the taps' ring, a power of two.
    pub tap_bytes: u32,
}

/// What every job shares.
struct Agent {
    scope: Scope,
    probes: Probes,
    launches: Launches,
    sessions: Sessions,
    connections: net::Connections,
    taps: taps::Taps,
    authority: crate::ca::AuthorityFile,
    worker: WorkerLink,
    gates: Mutex<Arc<Gates>>,
}

impl Agent {
    fn gates(&self) -> Arc<Gates> {
        lock(&self.gates).clone()
    }

    fn set_gates(&self, gates: Gates) -> Result<()> {
        let gates = Arc::new(gates);
        *lock(&self.gates) = gates.clone();
        self.probes.configure(&gates)
    }
}

/// A policy that has been read, though not yet compiled.
struct PolicyFiles {
    watcher: Option<Watcher>,
    sources: Vec<Source>,
}

impl Options {
    /// Reports bad input and missing privilege, before anything is changed.
    fn preflight(&self) -> Result<PolicyFiles> {
        let (watcher, sources) = self.policy.as_deref().map(Watcher::open).transpose()?.unzip();
        let sources = sources.unwrap_or_default();
        if let Err(missing) = preflight::check() {
            // Without the privilege there is no worker to find a mistake in the policy.
            crate::policy_files::compile(&sources, &crate::settings::options(self.observe)?)?;
            return Err(missing);
        }
        Ok(PolicyFiles { watcher, sources })
    }
}

/// A running agent. Dropping it stops it in good order.
struct Supervisor {
    agent: Arc<Agent>,
    upkeep: Arc<Mutex<Upkeep>>,
    worker: Child,
    watchdog: Option<Watchdog>,
    /// Readable while the kernel has notices that nobody has taken.
    notices: OwnedFd,
}

/// What `run` and `exec` differ in.
struct Setup<'a> {
    scope: Scope,
    /// A cgroup that the agent made.
    disposable: Option<&'a Path>,
    events_owner: Option<(u32, u32)>,
}

impl Supervisor {
    /// Returns once the scope is protected. `worker_gone` is called if the worker ever exits.
    fn start(
        options: &Options,
        policy: PolicyFiles,
        setup: Setup,
        worker_gone: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        sys::interrupt_on(tracee::ALARM)?;
        let (state, is_daemon) = (&options.state, setup.disposable.is_none());
        let files = [state.open_events(setup.events_owner)?, state.open_known_servers()?];
        let control = crate::control::listen(&state.folder()?, is_daemon)
            .context("cannot make the control socket")?;
        let (link, mut receiver, worker) = WorkerLink::spawn(&state.folder()?.canonicalize()?)
            .context("cannot start the worker")?;
        let start = ToWorker::Start {
            version: protocol::VERSION,
            observe: options.observe,
            records_content: state.records_content,
            policy: policy.sources,
            scope: setup.scope.to_string(),
            fleet: state.fleet.clone(),
            is_daemon,
        };
        let descriptors: Vec<_> =
            files.iter().map(AsFd::as_fd).chain(control.iter().map(AsFd::as_fd)).collect();
        link.send(&start, &[], &descriptors).context("the worker did not start")?;
        drop((files, control));

        // The worker compiles the policy while the kernel verifies the probes.
        let loaded = Probes::load(&setup.scope, worker.id(), options.tap_bytes);
        let gates = match receiver.receive().context("the worker did not start")?.message {
            ToSupervisor::Gates(gates) => gates,
            ToSupervisor::InvalidPolicy(error) => return Err(Invalid(error).into()),
            ToSupervisor::Failed(error) => bail!(error),
            other => bail!("the worker began with {other:?}"),
        };
        let (probes, rings, pieces) = loaded?;
        link.send(&ToWorker::Ring, &[], &[pieces.as_fd()]).context("the worker did not start")?;
        let notices = rings.notices.as_fd().try_clone_to_owned()?;
        let watchdog = Watchdog::spawn(probes.watchdog_maps()?, setup.disposable)
            .context("cannot start the watchdog")?;
        let agent = Arc::new(Agent {
            scope: setup.scope,
            probes,
            launches: Launches::default(),
            sessions: Sessions::default(),
            connections: Default::default(),
            taps: Default::default(),
            authority: options.state.authority()?,
            worker: link,
            gates: Mutex::default(),
        });
        let supervisor = Self {
            agent: agent.clone(),
            upkeep: Arc::default(),
            worker,
            watchdog: Some(watchdog),
            notices,
        };
        agent.set_gates(gates).context("cannot configure the launch gate")?;

        let (sweep, sweep_now) = mpsc::sync_channel(1);
        let upkeep = supervisor.upkeep.clone();
        dispatch::spawn(&agent, "kernel", move |agent| {
            dispatch::serve_kernel(agent, rings, &sweep)
        })?;
        dispatch::spawn(&agent, "upkeep", move |agent| {
            dispatch::keep_house(agent, &upkeep, &sweep_now)
        })?;
        dispatch::spawn(&agent, "worker", move |agent| {
            dispatch::serve_worker(agent, receiver);
            worker_gone();
        })?;
        if let Some(watcher) = policy.watcher {
            let agent = agent.clone();
            watcher.spawn(move |sources| {
                agent.worker.tell(&ToWorker::Policy(sources.map_err(|error| error.0)))
            })?;
        }
        agent.probes.attach()?;
        if is_daemon {
            let (watching, is_watching) = mpsc::channel();
            dispatch::spawn(&agent, "older", move |agent| older::find(agent, watching))?;
            // One process on a dead mount must not keep the agent from being ready.
            let _ = is_watching.recv_timeout(SEARCH);
        }
        Ok(supervisor)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        lock(&self.upkeep).report_lapses(&self.agent);
        self.agent.probes.detach();
        wait_until(SETTLING, || {
            lock(&self.agent.probes.held).keys().next().is_none()
                && !net::wait_for(&self.notices, rustix::event::PollFlags::IN, Duration::ZERO)
                && !dispatch::is_busy()
        });
        self.agent.worker.tell(&ToWorker::Stop);
        self.agent.taps.tls.clear();
        if !wait_until(WORKER_EXIT, || !matches!(self.worker.try_wait(), Ok(None))) {
            let _ = self.worker.kill();
        }
        self.watchdog.take().into_iter().for_each(Watchdog::dismiss);
    }
}

fn wait_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > patience {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}
