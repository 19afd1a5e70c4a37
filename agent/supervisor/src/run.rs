//! `mcpward run`: the agent as a daemon.

use std::{path::Path, sync::mpsc};

use anyhow::{Result, anyhow};
use mcpward_os::process::{child::Signals, raise_open_files};
use nix::sys::signal::{SigSet, Signal as Blockable};
use rustix::process::Signal;
use sd_notify::NotifyState;

use super::{
    Options, Setup, Supervisor,
    scope::{Cgroup, Scope},
    systemd,
};

pub fn run(options: &Options, cgroup: Option<&Path>) -> Result<()> {
    let scope = cgroup.map(Cgroup::open).transpose()?.map_or(Scope::Host, Scope::Cgroup);
    let policy = options.preflight(true)?;
    raise_open_files();
    // A suspended agent would leave every server that starts meanwhile waiting.
    SigSet::from_iter([Blockable::SIGTSTP, Blockable::SIGTTOU]).thread_block()?;

    // Each message says whether another supervisor follows.
    let (stop, stopped) = mpsc::channel();
    let on_signal = stop.clone();
    Signals::catch()?.spawn(move |caught| match caught.signal {
        Signal::INT | Signal::TERM | Signal::QUIT => drop(on_signal.send(Ok(false))),
        // The unit's `RestartKillSignal`.
        Signal::USR2 if systemd::is_present() => drop(on_signal.send(Ok(true))),
        _ => {}
    })?;
    let worker_gone = move || drop(stop.send(Err(anyhow!("no worker could be started"))));
    let mut supervisor = Supervisor::start(
        options,
        policy,
        Setup { scope, is_daemon: true, events_owner: None },
        worker_gone,
    )?;
    let mode = if supervisor.agent.gates().enforcing { "enforcing" } else { "observing" };
    let place = &supervisor.agent.scope;
    mcpward_os::log::say(format_args!(
        "ready: {mode} on {place}; events go to {}",
        options.state.events_place()
    ));
    systemd::notify(NotifyState::Ready);

    let outcome = stopped.recv()?;
    supervisor.has_successor = systemd::is_present() && !matches!(outcome, Ok(false));
    outcome.map(drop)
}
