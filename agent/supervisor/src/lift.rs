//! The kernel's side of `mcpward lift`.

use std::{path::Path, time::Duration};

use super::guard::Guard;

/// Has the probes of the agent in `folder` stop, kill and withhold nothing more.
pub fn disarm(folder: &Path) {
    if let Some(mut guard) = Guard::find(folder) {
        guard.disarm();
        // A supervisor that works has ended its own holds by then.
        std::thread::sleep(Duration::from_millis(500));
        guard.release(Duration::ZERO);
    }
}

/// What the probes of a dead agent are doing, if anything. Only root can tell.
pub fn leftover(folder: &Path) -> Option<&'static str> {
    let settings = Guard::find(folder)?.settings();
    (settings.is_orphan != 0 && settings.enforcing != 0)
        .then(|| if settings.fails_closed() { "closed" } else { "open" })
}

/// For when the supervisor and its watchdog were killed together.
pub fn resume(folder: &Path) {
    Guard::find(folder)
        .filter(|guard| guard.settings().is_orphan != 0)
        .map(|mut guard| guard.release(Duration::ZERO));
}

/// Tells the worker whenever the mark comes or goes.
pub(super) fn follow(agent: &super::Agent) {
    let mut told = None;
    loop {
        // A new worker may have started just before the change.
        let now = (
            mcpward_os::state::is_lifted(&agent.folder),
            agent.worker.present().map(|worker| worker.generation),
        );
        if told.replace(now) != Some(now) {
            agent.worker.tell(&mcpward_os::ipc::ToWorker::Lift(now.0));
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}
