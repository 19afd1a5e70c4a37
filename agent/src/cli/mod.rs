//! Runs a command, and turns its outcome into an exit status.

mod args;
mod ca;
mod check;
mod log;

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use mcpward_engine::policy::Policy;

use self::args::{Agent, Cli, Command, PolicyCommand};
pub use self::{args::GatewayFlags, log::say};
use crate::{
    policy_files::{self, Invalid},
    process::child::{NotStarted, pass_on},
    proxy, supervisor, worker,
};

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    log::init();
    ExitCode::from(run(command).unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        match error.downcast_ref::<NotStarted>() {
            Some(not_started) => not_started.status(),
            None if error.is::<Invalid>() => 2,
            None => 1,
        }
    }))
}

fn run(command: Command) -> Result<u8> {
    match command {
        Command::Run { agent, cgroup } => supervisor::run::run(&options(agent), cgroup.as_deref())?,
        Command::Exec { agent, user, command } => {
            let (program, args) = split(&command)?;
            return supervisor::exec::exec(&options(agent), user.as_deref(), program, args)
                .map(pass_on);
        }
        Command::Proxy { policy, caller, common, server_command, mut command } => {
            if common.events.as_deref() == Some(Path::new("-")) {
                return Err(Invalid(
                    "stdout carries the protocol here, so give --events a file, or /dev/stderr"
                        .into(),
                )
                .into());
            }
            if let Some(line) = server_command {
                let words = shlex::split(&line)
                    .ok_or_else(|| Invalid("--server-command has an unclosed quote".into()))?;
                command = words.into_iter().map(OsString::from).collect();
            }
            let (program, args) = split(&command)?;
            return proxy::proxy(
                proxy::Options {
                    policy,
                    observe: common.observe,
                    state: common.state(),
                    labels: caller.labels(),
                },
                program,
                args,
            )
            .map(pass_on);
        }
        Command::Gateway { policy, gateway, common } => {
            crate::gateway::run(&policy, &gateway, common.observe, &common.state())?
        }
        Command::Ca { command, state_dir, root } => {
            ca::run(command, &crate::state::State::new(state_dir, None), &root)?
        }
        Command::Check { policy, request, server, caller, common } => {
            return check::check(&policy, &request, server.as_deref(), caller.labels(), &common);
        }
        Command::Policy(PolicyCommand::Validate { policy, observe }) => {
            let explained =
                policy_files::compile(&policy_files::read(&policy)?, observe)?.explain();
            print(format!("The policy is valid.\n{explained}").as_bytes())?;
        }
        Command::Policy(PolicyCommand::Schema) => {
            print(format!("{:#}\n", Policy::schema()).as_bytes())?
        }
        Command::Worker => worker::main()?,
        Command::Watchdog { held, settings, cgroup } => {
            supervisor::watchdog::main(held, settings, cgroup.as_deref())?
        }
    }
    Ok(0)
}

fn options(agent: Agent) -> supervisor::Options {
    supervisor::Options {
        state: agent.common.state(),
        observe: agent.common.observe,
        policy: agent.policy,
    }
}

fn split(command: &[OsString]) -> Result<(&OsString, &[OsString]), Invalid> {
    command.split_first().ok_or_else(|| Invalid("the command is empty".into()))
}

/// A reader that has seen enough, as `head` does, is no error.
fn print(bytes: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
