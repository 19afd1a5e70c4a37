//! The launches that the kernel reported, and the chain of them behind a reader.

use std::{
    collections::{HashMap, HashSet},
    fs,
    sync::Mutex,
};

use mcpward_common::{Inode, Launch as Raw};
use mcpward_engine::identity::{Identity, Launch, base_name};

use super::scope::{Scope, container_of};
use crate::{
    lock,
    process::{Process, child::user_name, files},
};

/// Launches kept for one process that keeps calling `execve`.
const MAX_PER_PROCESS: usize = 32;
/// How far up a reader's ancestors are followed.
const MAX_ANCESTORS: usize = 64;

#[derive(Clone)]
pub struct Record {
    pub pid: u32,
    /// In clock ticks since boot, as `/proc` has it.
    started: u64,
    pub stdin: u64,
    pub stdout: u64,
    pub is_held: bool,
    /// The process runs this very file: it is no script, and no later launch replaced it.
    is_running: bool,
    launch: Launch,
}

impl Record {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (head, text) = bytes.split_at_checked(size_of::<Raw>())?;
        let raw: Raw = bytemuck::pod_read_unaligned(head);
        let (path, arguments) = text.split_at_checked(raw.path_length as usize)?;
        let command = String::from_utf8_lossy(path).into_owned();
        let arguments = String::from_utf8_lossy(arguments);
        let mut args: Vec<_> = arguments.split_terminator('\0').map(str::to_owned).collect();
        let is_script = raw.flags & Raw::SCRIPT != 0;
        // For a script, the kernel has put the interpreter and the path in place of `argv[0]`.
        let own =
            if is_script { args.iter().position(|arg| *arg == command) } else { None }.unwrap_or(0);
        let by_name = args.first().is_some_and(|first| !is_script && first == base_name(&command));
        args.drain(..args.len().min(own + 1));
        Some(Self {
            pid: raw.pid,
            started: raw.started / (1_000_000_000 / procfs::ticks_per_second()),
            stdin: raw.stdin.number,
            stdout: raw.stdout.number,
            is_held: raw.flags & Raw::HELD != 0,
            is_running: !is_script,
            launch: Launch {
                command,
                by_name,
                args,
                cut: raw.flags & Raw::CUT != 0,
                uid: raw.uid,
                ..Launch::default()
            },
        })
    }

    /// For a reader whose launch went unrecorded. It could have rewritten its arguments by now, so
    /// they are marked as cut and match no entry.
    fn from_procfs(process: &Process, stdin: u64) -> Option<Self> {
        let command = fs::read_link(process.path("exe")).ok()?.to_string_lossy().into_owned();
        let args =
            process.procfs().ok()?.cmdline().unwrap_or_default().into_iter().skip(1).collect();
        Some(Self {
            pid: process.pid(),
            started: process.stat().ok()?.starttime,
            stdin,
            stdout: process.stream(1).map_or(0, |stream| stream.inode),
            is_held: false,
            is_running: true,
            launch: Launch {
                command,
                args,
                cut: true,
                uid: process.status().ok()?.ruid,
                ..Launch::default()
            },
        })
    }

    pub fn has_channel(&self) -> bool {
        self.stdin != 0
    }

    /// Its process, if that still exists.
    pub fn process(&self) -> Option<Process> {
        Process::open(self.pid)
            .ok()
            .filter(|process| process.stat().is_ok_and(|stat| stat.starttime == self.started))
    }

    /// Takes the fingerprint, and the digests if asked, unless that was done earlier.
    pub fn examine(&mut self, digests: bool) {
        let wanted =
            self.launch.fingerprint.is_none() || (digests && self.launch.digests.is_empty());
        if let Some(process) = wanted.then(|| self.process()).flatten() {
            files::examine(&process, &mut self.launch, self.is_running, digests);
        }
    }
}

/// The launches that share a reader's stdin, from the one that the client made to the reader's own.
#[derive(Clone)]
pub struct Chain {
    /// Never empty.
    pub records: Vec<Record>,
    /// The reader's ancestors within the scope, nearest first.
    pub ancestors: Vec<u32>,
}

impl Chain {
    pub fn head(&self) -> &Record {
        &self.records[0]
    }

    pub fn identity(&self, reader: &Process) -> Identity {
        let named = |record: &Record| Launch {
            user: user_name(record.launch.uid),
            ..record.launch.clone()
        };
        let above_head = self
            .ancestors
            .iter()
            .position(|&pid| pid == self.head().pid)
            .map_or(0, |index| index + 1);
        Identity {
            chain: self.records.iter().map(named).collect(),
            pid: Some(reader.pid()),
            client_pid: self.ancestors.get(above_head).copied(),
            container: container_of(reader),
            caller: None,
        }
    }

    /// Kills the reader, and everything from the head down.
    pub fn kill(&self, scope: &Scope, reader: &Process) {
        let head = self.head().process();
        let below = head.as_ref().unwrap_or(reader).descendants();
        // Wrappers first, so that none reports the death of its child or starts it again.
        for process in
            head.iter().chain(&below).chain([reader]).filter(|process| scope.contains(process))
        {
            process.signal(rustix::process::Signal::KILL);
        }
    }
}

#[derive(Default)]
pub struct Launches(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    by_pid: HashMap<u32, Vec<Record>>,
    /// For a pipe that a text filter writes into, the stdin that the filter reads.
    fed_by: HashMap<u64, u64>,
    /// For a stdout that was spliced, what its holders have now.
    replaced_by: HashMap<u64, u64>,
}

impl Launches {
    pub fn insert(&self, record: Record) {
        let mut tables = lock(&self.0);
        let records = tables.by_pid.entry(record.pid).or_default();
        records.retain(|earlier| earlier.started == record.started);
        records.iter_mut().for_each(|earlier| earlier.is_running = false);
        if records.len() == MAX_PER_PROCESS {
            records.remove(1);
        }
        records.push(record);
    }

    /// Keeps what was learned of a process's latest launch while it was held.
    pub fn update(&self, record: &Record) {
        if let Some(latest) =
            lock(&self.0).by_pid.get_mut(&record.pid).and_then(|records| records.last_mut())
            && (latest.started, &latest.launch.command, &latest.launch.args)
                == (record.started, &record.launch.command, &record.launch.args)
        {
            latest.launch = record.launch.clone();
        }
    }

    pub fn note_feed(&self, filter_stdin: u64, filter_stdout: u64) {
        lock(&self.0).fed_by.insert(filter_stdout, filter_stdin);
    }

    pub fn note_replacement(&self, old_stdout: u64, new_stdout: u64) {
        lock(&self.0).replaced_by.insert(old_stdout, new_stdout);
    }

    /// What a launch's stdout has become, if a splice further out replaced it.
    pub fn replacement(&self, stdout: u64) -> Option<u64> {
        lock(&self.0).replaced_by.get(&stdout).copied()
    }

    pub fn chain(&self, scope: &Scope, reader: &Process, stdin: u64) -> Option<Chain> {
        let mut lineage = Vec::new();
        let mut next = Process::open(reader.pid()).ok();
        while let Some(process) =
            next.filter(|process| lineage.len() < MAX_ANCESTORS && scope.contains(process))
        {
            let stat = process.stat().ok();
            lineage.push((process.pid(), stat.as_ref().map(|stat| stat.starttime)));
            next = stat.and_then(|stat| Process::open(stat.ppid as u32).ok());
        }
        let mut records: Vec<Record> = {
            let tables = lock(&self.0);
            let stdins: Vec<_> =
                std::iter::successors(Some(stdin), |stdin| tables.fed_by.get(stdin).copied())
                    .take(MAX_ANCESTORS)
                    .collect();
            let own = |&(pid, started): &(u32, Option<u64>)| {
                tables
                    .by_pid
                    .get(&pid)
                    .into_iter()
                    .flatten()
                    .filter(move |record| Some(record.started) == started)
            };
            lineage
                .iter()
                .rev()
                .flat_map(own)
                .filter(|record| stdins.contains(&record.stdin))
                .cloned()
                .collect()
        };
        if records.is_empty() {
            records.push(Record::from_procfs(reader, stdin)?);
        }
        Some(Chain {
            records,
            ancestors: lineage.into_iter().skip(1).map(|(pid, _)| pid).collect(),
        })
    }

    /// Drops the launches of processes that are gone. Returns the stdins of the rest.
    pub fn sweep(&self) -> HashSet<u64> {
        let mut tables = lock(&self.0);
        tables.by_pid.retain(|&pid, _| Process::open(pid).is_ok());
        let stdouts: HashSet<_> =
            tables.by_pid.values().flatten().map(|record| record.stdout).collect();
        tables.replaced_by.retain(|stdout, _| stdouts.contains(stdout));
        tables.by_pid.values().flatten().map(|record| record.stdin).collect()
    }

    pub fn forget(&self, channel: Inode) {
        lock(&self.0).fed_by.remove(&channel.number);
    }
}
