//! `mcpward lift`: ends all enforcement at once, whatever state the agent is in.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, ensure};
use mcpward_os::state::LIFTED_FILE;
use mcpward_worker::{control, control::Request, store};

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
    mcpward_supervisor::lift::disarm(folder);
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
    let was_lifted = mcpward_os::control_socket::connect(folder)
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
