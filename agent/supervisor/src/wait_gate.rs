//! A parent whose wait was about to report that a gate had stopped its child.

use mcpward_common::Hold;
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
        let _ = tracee.rewind();
    }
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
