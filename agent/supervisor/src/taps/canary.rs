//! Tries a return probe on a process of our own that has a seccomp filter.
//!
//! Since Linux 6.11 such a probe makes a system call on the process's behalf. Until 6.14, and in
//! 6.12 until 6.12.14, the process's filter got to judge that call, and many kill over it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    process::Stdio,
};

use anyhow::{Context, Result};
use mcpward_common::{arch, tap::function};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{probes::Probes, worker_link::helper};

/// An error means that uprobes do not work at all.
pub fn survives(probes: &Probes) -> io::Result<bool> {
    let mut canary = helper("canary").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    let told =
        canary.stdout.take().map(|said| BufReader::new(said).read_line(&mut line)).transpose();
    let links = told.and_then(|_| {
        let functions = [(line.trim().parse().map_err(io::Error::other)?, function::WRITES)];
        probes.attach_uprobes(&File::open("/proc/self/exe")?, &functions, Some(canary.id()))
    });
    // Waiting closes its stdin, which is its cue.
    let status = canary.wait()?;
    links.map(|_| status.success())
}

#[inline(never)]
extern "C" fn probed() -> u32 {
    std::hint::black_box(0)
}

/// Prints where [`probed`] is in the executable, and calls it once stdin has ended.
pub fn main() -> Result<()> {
    let address = probed as *const () as u64;
    let maps = procfs::process::Process::myself()?.maps()?;
    let map = maps
        .iter()
        .find(|map| (map.address.0..map.address.1).contains(&address))
        .context("it has no code")?;
    let rules = [(arch::URETPROBE_SYSCALL, Vec::new())].into();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::KillProcess,
        arch::NAME.try_into()?,
    )?;
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    println!("{}", address - map.address.0 + map.offset);
    io::stdin().read_to_end(&mut Vec::new())?;
    std::hint::black_box(probed as extern "C" fn() -> u32)();
    Ok(())
}
