//! A parent whose wait was about to report that a gate had stopped its child.

use mcpward_common::Hold;

use super::{Agent, held::Held};
use crate::{lock, process::Process};

pub fn settle(agent: &Agent, hold: &Hold) {
    let Some(mut held) = Held::new(agent, hold.pid) else {
        return;
    };
    let genuine = stopped_by_another(agent, &held.process, hold.child);
    // If any step fails, the parent sees the stop, and nothing worse.
    if let Ok(mut tracee) = held.seize(hold.tid)
        && !genuine
        && tracee.registers().same_return(&hold.registers)
    {
        let _ = tracee.rewind();
    }
}

/// Whether the child is stopped, and not by a gate. `child` is its pid in the parent's namespace.
fn stopped_by_another(agent: &Agent, parent: &Process, child: u32) -> bool {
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
        held.get(&child.pid(), 0).is_err() && child.stat().is_ok_and(|stat| stat.state == 'T')
    })
}
