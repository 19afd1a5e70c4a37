//! `mcpward lift`: ends all enforcement at once, whatever state the agent is in.

use std::{fs, io, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};

use super::guard::Guard;
use crate::{
    control::{self, Request},
    state::LIFTED_FILE,
    store,
};

/// Returns what to tell the operator.
pub fn lift(folder: &Path, undoes: bool) -> Result<&'static str> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root; run it with sudo");
    ensure!(
        folder.join(store::FILE).exists(),
        "no agent has run in {}; give its --state-dir",
        folder.display()
    );
    let marker = folder.join(LIFTED_FILE);
    if undoes {
        return undo(folder, &marker);
    }
    // The kernel hears of it even if the disk is full.
    let marked = fs::write(&marker, "");
    if let Some(mut guard) = Guard::find(folder) {
        guard.disarm();
        // A supervisor that works has ended its own holds by then.
        std::thread::sleep(Duration::from_millis(500));
        guard.release(Duration::ZERO);
    }
    let _ = control::ask::<()>(folder, &Request::Lift);
    marked.with_context(|| {
        format!(
            "enforcement is lifted only until the agent or its worker restarts, since {} cannot be made",
            marker.display()
        )
    })?;
    Ok("Enforcement is lifted, across restarts too, until `mcpward lift --undo`.\n")
}

fn undo(folder: &Path, marker: &Path) -> Result<&'static str> {
    let was_marked = match fs::remove_file(marker) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        removed => removed.map(|()| true)?,
    };
    let was_lifted = control::connect(folder)
        .is_ok()
        .then(|| control::ask(folder, &Request::UndoLift))
        .transpose()
        .context(
            "the lift is undone, but the policy may not be enforced yet; see `mcpward status`",
        )?;
    Ok(match (was_marked, was_lifted) {
        (false, None | Some(false)) => "Enforcement was not lifted.\n",
        (true, None) => "No agent runs, so nothing is enforced until one starts.\n",
        _ => "The policy is enforced again.\n",
    })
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
            crate::state::is_lifted(&agent.folder),
            agent.worker.present().map(|worker| worker.generation),
        );
        if told.replace(now) != Some(now) {
            agent.worker.tell(&crate::protocol::ToWorker::Lift(now.0));
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}
