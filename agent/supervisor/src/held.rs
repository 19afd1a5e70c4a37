//! A process that a gate has stopped. Whatever happens, it is resumed or killed.

use std::io;

use mcpward_os::{lock, process::Process};
use rustix::process::Signal;

use super::{Agent, tracee::Tracee};

pub struct Held<'a> {
    agent: &'a Agent,
    pub process: Process,
    /// The gate's stop has been dealt with.
    settled: bool,
    /// It keeps the process stopped in the place of the gate's stop.
    tracee: Option<Tracee>,
}

impl<'a> Held<'a> {
    /// `None` if the process is gone.
    pub fn new(agent: &'a Agent, pid: u32) -> Option<Self> {
        let process = Process::open(pid).ok();
        if process.is_none() {
            let _ = lock(&agent.probes.held).remove(&pid);
        }
        Some(Self { agent, process: process?, settled: false, tracee: None })
    }

    /// Trades the gate's stop, which others can see and undo, for a ptrace stop, which they cannot.
    /// The process runs again when the tracee is dropped.
    pub fn seize(&mut self, thread: u32) -> io::Result<Tracee> {
        let mut tracee = Tracee::seize(&self.process, thread)?;
        tracee.end_stop(&self.process)?;
        let _ = lock(&self.agent.probes.held).remove(&self.process.pid());
        self.settled = true;
        Ok(tracee)
    }

    /// Keeps a seized process stopped until this is dropped.
    pub fn keep(&mut self, tracee: Tracee) {
        self.tracee = Some(tracee);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        if !self.settled {
            // Under one lock, so that the wait gate never finds it stopped but unlisted.
            let mut held = lock(&self.agent.probes.held);
            let _ = held.remove(&self.process.pid());
            self.process.signal(Signal::CONT);
        }
    }
}
