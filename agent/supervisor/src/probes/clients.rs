//! The maps by which the probes know clients, and withhold the TLS of other programs.

use std::{collections::HashSet, fs, sync::Mutex};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use mcpward_common::client::{FileKey, Judged, Mark, mark};
use mcpward_os::{lock, process::Process};

use super::take;
use crate::clients::snapshot::key_of;

pub struct ClientMaps {
    marks: Mutex<HashMap<MapData, u32, Mark>>,
    bystanders: Mutex<Bystanders>,
}

struct Bystanders {
    files: HashMap<MapData, FileKey, u8>,
    /// The `clients_version` under which they are no clients.
    version: Option<u64>,
}

impl ClientMaps {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let bystanders = Bystanders { files: take(ebpf, "BYSTANDERS")?, version: None };
        Ok(Self { marks: Mutex::new(take(ebpf, "CLIENTS")?), bystanders: bystanders.into() })
    }

    pub fn mark(&self, pid: u32) -> Option<Mark> {
        lock(&self.marks).get(&pid, 0).ok()
    }

    pub fn set_mark(&self, pid: u32, mark: Mark) {
        let _ = lock(&self.marks).insert(pid, mark, 0);
    }

    /// Says of a process that was waiting to be examined that it is no client.
    pub fn unmark(&self, pid: u32) {
        let mut marks = lock(&self.marks);
        if marks.get(&pid, 0).is_ok_and(|own| own.kind == mark::UNEXAMINED) {
            let _ = marks.remove(&pid);
        }
    }

    /// Removes the marks of processes that left the scope and then exited. Returns the clients that remain.
    pub fn sweep(&self) -> HashSet<u32> {
        let mut marks = lock(&self.marks);
        let (live, gone): (Vec<_>, Vec<_>) =
            marks.iter().flatten().partition(|&(pid, _)| Process::open(pid).is_ok());
        for (pid, _) in gone {
            let _ = marks.remove(&pid);
        }
        live.into_iter().map(|(_, own)| own.id).collect()
    }

    /// Spares this file's launches the hold, unless the answer that it is no client is out of date.
    pub fn note_bystander(&self, file: FileKey, version: u64) {
        let mut bystanders = lock(&self.bystanders);
        if bystanders.version == Some(version) {
            let _ = bystanders.files.insert(file, 1, 0);
        }
    }

    pub fn follow(&self, version: u64) {
        let Bystanders { files, version: known } = &mut *lock(&self.bystanders);
        if known.replace(version) != Some(version) {
            for file in files.keys().flatten().collect::<Vec<_>>() {
                let _ = files.remove(&file);
            }
            // `mcpward lift` must not wait for a supervisor that hangs.
            if let Ok(own) = fs::metadata("/proc/self/exe") {
                let _ = files.insert(key_of(&own), 1, 0);
            }
        }
    }
}

/// How many of each process's writes to its TLS library were copied, and how many of those were judged.
pub struct WriteCounts {
    written: HashMap<MapData, u32, u32>,
    judged: HashMap<MapData, u32, Judged>,
}

impl WriteCounts {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self { written: take(ebpf, "WRITTEN")?, judged: take(ebpf, "JUDGED")? })
    }

    pub fn pids(&self) -> Vec<u32> {
        self.written.keys().flatten().collect()
    }

    /// Returns how many were written, and the progress with those.
    pub fn get(&self, pid: u32) -> Option<(u32, Judged)> {
        Some((self.written.get(&pid, 0).ok()?, self.judged.get(&pid, 0).unwrap_or_default()))
    }

    pub fn set(&mut self, pid: u32, judged: Judged) {
        let _ = self.judged.insert(pid, judged, 0);
    }

    pub fn remove(&mut self, pid: u32) {
        let _ = (self.written.remove(&pid), self.judged.remove(&pid));
    }
}
