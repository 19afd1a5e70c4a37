//! A tiny process that outlives the supervisor, so that nothing is ever left stopped.

use std::{
    io::{self, Write},
    path::Path,
    process::{Child, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData};
use mcpward_common::Settings;
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    process::Signal,
    time::{ClockId, clock_gettime},
};

use super::{scope::Cgroup, worker_link::helper};
use crate::process::Process;

/// A hold this old means that the supervisor is stuck. Its own time limits add up to less.
const STALE: Duration = Duration::from_secs(30);
const LOOK_EVERY: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };
/// The kernel closes a dead process's descriptors in no fixed order, so its probes may run a
/// moment longer than its pipe to us lasts.
const PROBES_LINGER: Duration = Duration::from_millis(100);

pub struct Watchdog(Child);

impl Watchdog {
    /// `cgroup` is one that the agent made, and that must not outlive it.
    pub fn spawn(maps: [u32; 2], cgroup: Option<&Path>) -> io::Result<Self> {
        Ok(Self(
            helper("watchdog")
                .args(maps.map(|id| id.to_string()))
                .args(cgroup)
                .stdin(Stdio::piped())
                .spawn()?,
        ))
    }

    /// Says that the probes are detached, and waits for the last look at what they held.
    pub fn dismiss(mut self) {
        let _ = self.0.stdin.take().map(|mut pipe| pipe.write_all(b"."));
        let _ = self.0.wait();
    }
}

pub fn main(held: u32, settings: u32, cgroup: Option<&Path>) -> Result<()> {
    crate::process::detach(c"mcpward-watch")?;
    let open = |id| MapData::from_id(id).context("the watchdog cannot open the probes' maps");
    let mut held: HashMap<_, u32, u64> = Map::HashMap(open(held)?).try_into()?;
    let settings: Array<_, Settings> = Map::Array(open(settings)?).try_into()?;
    let enforcing = || settings.get(&0, 0).is_ok_and(|settings| settings.enforcing != 0);
    let cgroup = cgroup.map(Cgroup::open).transpose()?;

    let supervisor = io::stdin();
    while rustix::io::retry_on_intr(|| {
        rustix::event::poll(&mut [PollFd::new(&supervisor, PollFlags::IN)], Some(&LOOK_EVERY))
    })? == 0
    {
        // The agent is still meant to protect, so what it could not judge is refused.
        let count = settle(&mut held, STALE, if enforcing() { Signal::KILL } else { Signal::CONT });
        if count > 0 {
            tracing::error!(
                "the supervisor left {count} processes stopped for {STALE:?}; they are stopped no longer"
            );
        }
    }
    let dismissed = rustix::io::read(&supervisor, &mut [0]) == Ok(1);
    if !dismissed {
        thread::sleep(PROBES_LINGER);
    }
    // A command that was to run under an enforcing agent does not run without one.
    if let Some(cgroup) = cgroup.as_ref().filter(|_| enforcing()) {
        cgroup.destroy();
    }
    settle(&mut held, Duration::ZERO, Signal::CONT);
    if let Some(cgroup) = cgroup {
        // Whoever reads the command's stderr should not wait for ours.
        rustix::stdio::dup2_stderr(io::stdout())?;
        cgroup.wait_until_empty(Duration::MAX);
        crate::ca::trust::remove(&cgroup.folder);
        cgroup.destroy();
    }
    Ok(())
}

/// Signals each process that has been held for at least `age`. Returns how many there were.
fn settle(held: &mut HashMap<MapData, u32, u64>, age: Duration, signal: Signal) -> usize {
    let entries: Vec<_> = held.iter().flatten().collect();
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let mut count = 0;
    for (pid, _) in
        entries.into_iter().filter(|&(_, since)| Duration::from_nanos(since) + age <= now)
    {
        let _ = held.remove(&pid);
        if let Ok(process) = Process::open(pid)
            && process.stat().is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
        {
            process.signal(signal);
            count += 1;
        }
    }
    count
}
