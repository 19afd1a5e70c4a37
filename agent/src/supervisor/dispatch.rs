//! The supervisor's threads: they wait on the kernel and on the worker, and hand each job to a
//! thread of its own, so that one slow process delays no other.

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, LazyLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use mcpward_common::{
    Hold,
    flow::Withheld,
    tap::{Greeting, Opened},
};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::{
    Agent, held::Held, launch_gate, launches::Record, net, probes::Rings, stdio_gate, taps,
    upkeep::Upkeep, wait_gate,
};
use crate::protocol::{GapCause, Receiver, ToSupervisor};

const TICK: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// A busy host sweeps sooner, so that the tables stay small.
const SWEEP_AFTER_LAUNCHES: usize = 4096;

pub fn spawn(
    agent: &Arc<Agent>,
    name: &str,
    job: impl FnOnce(&Arc<Agent>) + Send + 'static,
) -> io::Result<()> {
    let agent = agent.clone();
    thread::Builder::new().name(name.into()).spawn(move || job(&agent)).map(drop)
}

/// Each thread that has a held process holds a clone.
static HOLDS_IN_PROGRESS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

pub fn is_busy() -> bool {
    Arc::strong_count(&HOLDS_IN_PROGRESS) > 1
}

/// Handles what a gate holds. For a process, `held` is its pid, and whether it has read something
/// that was not judged.
fn settle(
    agent: &Arc<Agent>,
    held: Option<(u32, bool)>,
    job: impl FnOnce(&Arc<Agent>) + Send + 'static,
) {
    let ticket = HOLDS_IN_PROGRESS.clone();
    let spawned = spawn(agent, "hold", move |agent| {
        job(agent);
        drop(ticket);
    });
    if let Err(error) = spawned {
        if let Some(held) = held.and_then(|(pid, is_read)| {
            Held::new(agent, pid).filter(|_| is_read && agent.gates().enforcing)
        }) {
            held.process.signal(rustix::process::Signal::KILL);
        }
        agent.worker.gap(
            GapCause::Supervisor,
            format!("a process or a request could not be judged: {error}"),
            1,
        );
    }
}

pub fn serve_kernel(agent: &Arc<Agent>, mut rings: Rings, sweep: &mpsc::SyncSender<()>) {
    let tick = Timespec::try_from(TICK).ok();
    let (mut launches, mut last_turn) = (0, None);
    loop {
        let watched = [
            rings.launches.as_fd(),
            rings.holds.as_fd(),
            rings.withheld.as_fd(),
            rings.notices.as_fd(),
            rings.log.as_fd(),
        ];
        let _ = rustix::event::poll(
            &mut watched.map(|ring| PollFd::from_borrowed_fd(ring, PollFlags::IN)),
            tick.as_ref(),
        );
        let _busy = HOLDS_IN_PROGRESS.clone();
        while let Some(bytes) = rings.withheld.next() {
            if let Ok(withheld) = bytemuck::try_pod_read_unaligned::<Withheld>(&bytes) {
                settle(agent, None, move |agent| net::send_gate::settle(agent, withheld));
            }
        }
        rings.log.flush();
        // Holds are taken first and acted on last, so every launch before them is known by then.
        let mut holds: Vec<Hold> = Vec::new();
        while let Some(bytes) = rings.holds.next() {
            holds.extend(bytemuck::try_pod_read_unaligned::<Hold>(&bytes));
        }
        let mut opened: Vec<Opened> = Vec::new();
        while let Some(bytes) = rings.notices.next() {
            opened.extend(bytemuck::try_pod_read_unaligned::<Opened>(&bytes));
            if let Ok(greeting) = bytemuck::try_pod_read_unaligned::<Greeting>(&bytes) {
                settle(agent, None, move |agent| taps::tls::greeted(agent, &greeting));
            }
        }
        while let Some(record) = rings.launches.next().map(|bytes| Record::parse(&bytes)) {
            let Some(record) = record else { continue };
            if record.has_channel() {
                agent.launches.insert(record.clone());
                launches += 1;
            }
            if record.is_held {
                settle(agent, Some((record.pid, false)), move |agent| {
                    launch_gate::settle(agent, record)
                });
            }
        }
        for opened in opened {
            agent.taps.insert(opened);
            let turn = taps::Turn::after(&mut last_turn);
            settle(agent, None, move |agent| taps::describe(agent, &opened, turn));
        }
        for hold in holds {
            let is_read = hold.channel.number != 0;
            let gate = if is_read { stdio_gate::settle } else { wait_gate::settle };
            settle(agent, Some((hold.pid, is_read)), move |agent| gate(agent, &hold));
        }
        if launches >= SWEEP_AFTER_LAUNCHES {
            launches = 0;
            let _ = sweep.try_send(());
        }
    }
}

pub fn keep_house(
    agent: &Agent,
    upkeep: &std::sync::Mutex<Upkeep>,
    sweep_now: &mpsc::Receiver<()>,
) {
    let mut swept = Instant::now();
    loop {
        let asked = sweep_now.recv_timeout(TICK).is_ok();
        agent.taps.tls.sweep();
        let mut upkeep = crate::lock(upkeep);
        upkeep.report_lapses(agent);
        if asked || swept.elapsed() >= SWEEP_EVERY {
            upkeep.sweep(agent);
            swept = Instant::now();
        }
    }
}

/// Returns when the worker is gone. It never writes to the worker, so the two cannot deadlock.
pub fn serve_worker(agent: &Arc<Agent>, mut receiver: Receiver<ToSupervisor>) {
    while let Ok(packet) = receiver.receive() {
        match packet.message {
            ToSupervisor::Gates(gates) => {
                if let Err(error) = agent.set_gates(gates) {
                    tracing::error!("cannot update the launch gate: {error:#}");
                }
            }
            ToSupervisor::Answer { id, answer } => agent.worker.answered(id, answer),
            ToSupervisor::Kill { session, server, client } => {
                if let Some(session) = agent.sessions.get(session) {
                    session.kill(agent, server, client);
                } else if client {
                    net::kill_caller(agent, session);
                }
            }
            ToSupervisor::Closed { session } => {
                if let Some(ended) = agent.sessions.remove(session) {
                    agent.probes.taps.forget_server(ended.reader.pid(), session);
                }
                agent.taps.end(agent, session);
                agent.connections.remove(session);
            }
            ToSupervisor::Learn { connection } => net::learn(agent, connection),
            // The worker has a time limit on these three, in case no thread can be had.
            ToSupervisor::Request { id, connection, favour } => {
                let _ =
                    spawn(agent, "favour", move |agent| net::grant(agent, id, connection, favour));
            }
            ToSupervisor::Identify { session: id } => {
                let _ = agent.sessions.get(id).map(|session| {
                    spawn(agent, "identify", move |agent| session.identify(agent, id))
                });
            }
            ToSupervisor::WatchReader { session: id } => {
                let _ = agent.sessions.get(id).map(|session| {
                    spawn(agent, "watch", move |agent| session.watch_reader(agent, id))
                });
            }
            ToSupervisor::Cut { tap, host, reason } => {
                if let Some(pid) = agent.taps.pid(tap) {
                    let _ = spawn(agent, "cut", move |agent| {
                        taps::cut(agent, tap, pid, host.as_ref(), reason)
                    });
                }
            }
            ToSupervisor::Resume { tap } => {
                let _ = agent
                    .taps
                    .pid(tap)
                    .map(|pid| spawn(agent, "resume", move |agent| taps::resume(agent, pid)));
            }
            ToSupervisor::InvalidPolicy(_) | ToSupervisor::Failed(_) => {}
        }
    }
    agent.worker.abandon_questions();
}
