//! A process that was not held at its launch. It is only looked at.

use std::{
    fs::{self, File},
    sync::Arc,
};

use mcpward_common::client::FileKey;
use mcpward_os::{examination::Job, ipc::Answer, process::Process};
use mcpward_types::{
    Identity,
    program::{Evidence, Program, Runtime, Trust},
};

use super::{
    Known, announce, enter, recognise,
    snapshot::{self, Snapshot},
    trust::Request,
};
use crate::{Agent, net};

/// All that the examination needs of a process, which may then exit.
pub struct Unexamined {
    snapshot: Snapshot,
    identity: Identity,
    key: FileKey,
    executable: Option<File>,
    modules: Vec<File>,
    /// In seconds since 1970.
    started: i64,
}

impl Unexamined {
    /// `None` if the process is gone, or is known to be no client.
    pub fn take(agent: &Agent, process: &Process) -> Option<Self> {
        let taken = Self::try_take(agent, process);
        if taken.is_none() {
            agent.probes.clients.unmark(process.pid());
        }
        taken
    }

    fn try_take(agent: &Agent, process: &Process) -> Option<Self> {
        let key = snapshot::key_of(&fs::metadata(process.path("exe")).ok()?);
        let known = agent.clients.programs.known(&key);
        let is_plain =
            |program: &Program| program.evidence.is_none() && !program.runtime.is_interpreter();
        if known.as_ref().is_some_and(is_plain) && agent.gates().clients_version == 0 {
            return None;
        }
        let snapshot = Snapshot::take_late(process).ok()?;
        let may_have_modules = known
            .as_ref()
            .is_none_or(|program| program.evidence.is_none() && program.runtime.is_javascript());
        let ticks = process.stat().ok()?.starttime.div_ceil(procfs::ticks_per_second());
        Some(Self {
            identity: net::caller(Some(process), process.pid(), snapshot.subject.rights.uid, ""),
            snapshot,
            key,
            executable: known.is_none().then(|| File::open(process.path("exe")).ok()).flatten(),
            modules: if may_have_modules { snapshot::modules(process) } else { Vec::new() },
            started: (procfs::boot_time_secs().ok()? + ticks) as i64,
        })
    }

    /// Returns the client that the process is or was.
    pub fn examine(self, agent: &Agent, process: &Process) -> Option<Arc<Known>> {
        let known = self.try_examine(agent, process);
        if known.is_none() {
            agent.probes.clients.unmark(process.pid());
        }
        known
    }

    fn try_examine(self, agent: &Agent, process: &Process) -> Option<Arc<Known>> {
        let Self { snapshot, identity, key, executable, modules, started } = self;
        let (programs, examiner) = (&agent.clients.programs, &agent.examiner);
        let executable = programs.executable(examiner, &snapshot, key, executable).ok()?;
        let mut program = programs.script(examiner, &snapshot, executable).ok()?;
        if program.evidence.is_none() && !modules.is_empty() {
            let has_names =
                snapshot.examine(examiner, Job::Modules, &[], &modules).unwrap_or(false);
            program.evidence = has_names.then_some(Evidence::MethodNames);
        }
        match recognise(agent, process, &snapshot, &program) {
            Answer::Client(evidence) => program.evidence = Some(evidence),
            Answer::ExceptedClient(evidence) => {
                program.evidence = Some(evidence);
                announce(agent, identity, &Known::new(program, Trust::Excepted, None));
                return None;
            }
            _ => return None,
        }
        let authority = agent.issuer.authority().ok()?;
        let (runtime, with_java) = (Some(program.runtime), program.runtime == Runtime::Java);
        let request =
            Request { examiner, authority: &authority, snapshot: &snapshot, runtime, with_java };
        let known = match agent.clients.provider.roots_if_trusting(&request, started) {
            Ok(Some(roots)) => {
                Known::new(program, Trust::Given, Some((roots, authority.fingerprint())))
            }
            Ok(None) | Err(_) => Known::new(program, Trust::NotGiven, None),
        };
        known.servers(agent, || Some(snapshot));
        enter(agent, process, &known, 0);
        announce(agent, identity, &known);
        Some(known)
    }
}
