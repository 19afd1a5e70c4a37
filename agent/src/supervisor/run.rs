//! `mcpward run`: the agent as a daemon.

use std::{path::Path, sync::mpsc};

use anyhow::{Result, anyhow};
use nix::sys::signal::{SigSet, Signal as Blockable};
use rustix::process::Signal;

use super::{
    Options, Setup, Supervisor,
    scope::{Cgroup, Scope},
};
use crate::process::{child::Signals, raise_open_files};

pub fn run(options: &Options, cgroup: Option<&Path>) -> Result<()> {
    let scope = cgroup.map(Cgroup::open).transpose()?.map_or(Scope::Host, Scope::Cgroup);
    let policy = options.preflight()?;
    raise_open_files();
    // A suspended agent would leave every server that starts meanwhile waiting.
    SigSet::from_iter([Blockable::SIGTSTP, Blockable::SIGTTOU]).thread_block()?;
    let (stop, stopped) = mpsc::channel();
    let on_signal = stop.clone();
    Signals::catch()?.spawn(move |caught| {
        if matches!(caught.signal, Signal::INT | Signal::TERM | Signal::QUIT) {
            let _ = on_signal.send(Ok(()));
        }
    })?;
    let worker_gone =
        move || {
            drop(stop.send(Err(anyhow!(
                "the worker has died, which ended the sessions that it relayed"
            ))))
        };
    let supervisor = Supervisor::start(
        options,
        policy,
        Setup { scope, disposable: None, events_owner: None },
        worker_gone,
    )?;

    let mode = if supervisor.agent.gates().enforcing { "enforcing" } else { "observing" };
    let place = &supervisor.agent.scope;
    crate::cli::say(format_args!(
        "ready: {mode} on {place}; events go to {}",
        options.state.events_place()
    ));
    stopped.recv()?
}
