//! A parent whose wait was about to report that a gate had stopped its child.

use std::{fs::File, io, os::unix::fs::FileExt};

use mcpward_common::{Hold, arch::Watched};
use mcpward_os::{lock, process::Process};

use super::{Agent, held::Held};

pub fn settle(agent: &Agent, hold: &Hold) {
    let Some(mut held) = Held::new(agent, hold.pid) else {
        return;
    };
    let hide = is_our_doing(agent, &held.process, hold.child);
    // If any step fails, the parent sees the stop, and nothing worse.
    if let Ok(mut tracee) = held.seize(hold.tid)
        && hide
        && tracee.registers().same_return(&hold.registers)
    {
        let _ = match hold.registers.watched() {
            Some(Watched::Read) => {
                make_it_a_continuation(&held.process, hold.registers.arguments()[1])
            }
            _ => tracee.rewind(),
        };
    }
}

/// Changes the `struct signalfd_siginfo` at this address. To read again could block.
fn make_it_a_continuation(parent: &Process, record: u64) -> io::Result<()> {
    const CODE: u64 = 8;
    const STATUS: u64 = 40;
    let memory = File::options().write(true).open(parent.path("mem"))?;
    memory.write_all_at(&libc::CLD_CONTINUED.to_ne_bytes(), record + CODE)?;
    memory.write_all_at(&libc::SIGCONT.to_ne_bytes(), record + STATUS)
}

/// Whether the stop is a gate's, or is over. `child` is the pid in the parent's namespace.
fn is_our_doing(agent: &Agent, parent: &Process, child: u32) -> bool {
    let pids = |process: &Process| {
        process.status().ok().and_then(|status| status.nspid).unwrap_or_default()
    };
    let level = pids(parent).len().saturating_sub(1);
    let found = parent
        .children()
        .into_iter()
        .find(|process| pids(process).get(level) == Some(&(child as i32)));
    found.is_some_and(|child| {
        let held = lock(&agent.probes.held);
        child.status().is_ok_and(|status| {
            // A debugger that missed a stop would never let its tracee go on.
            let is_debugged = parent.threads().contains(&(status.tracerpid as u32));
            !is_debugged && (held.get(&child.pid(), 0).is_ok() || !status.state.starts_with('T'))
        })
    })
}
