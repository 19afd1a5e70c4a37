//! Stopping the current process until the supervisor has looked at it.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};
use mcpward_common::{HAS_READ_MCP, Hold, Inode, SAMPLE, arch::Registers, lapse, share};

use crate::{
    kernel::{Task, opaque, store_unknown},
    maps::{HELD, HOLDS, PARENTS, count_lapse},
    shares::{self, current_uid},
};

pub const SIGKILL: u32 = 9;
pub const SIGSTOP: u32 = 19;

/// How long after a stop the parent's waits are watched for a report of it.
const PARENT_WATCH_NS: u64 = 5_000_000_000;

#[inline(always)]
pub fn current_pid() -> u32 {
    (bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments and cannot fail.
    unsafe { generated::bpf_ktime_get_ns() }
}

/// Signals this very thread. A signal to the process could go to another thread and let this one
/// return to userspace first.
#[inline(always)]
pub fn signal(number: u32) -> bool {
    // SAFETY: the helper takes only a number, which it checks.
    unsafe { generated::bpf_send_signal_thread(number) == 0 }
}

/// Stops the current process, leaving a note for the watchdog and one for the wait gate.
#[inline(always)]
pub fn stop(has_read_mcp: bool) -> bool {
    let pid = current_pid();
    if HELD.insert(pid, now() & !HAS_READ_MCP | u64::from(has_read_mcp), 0).is_err() {
        return false;
    }
    if let Some(parent) = Task::current().parent().and_then(Task::pid) {
        // Failing costs only that the parent may see the stop.
        let _ = PARENTS.insert(parent, now() + PARENT_WATCH_NS, 0);
    }
    let stopped = signal(SIGSTOP);
    if !stopped {
        let _ = HELD.remove(pid);
    }
    stopped
}

/// Stops the current process at the end of a syscall and tells the supervisor.
#[inline(always)]
pub fn stop_and_report(
    registers: &Registers,
    channel: Inode,
    child: u32,
    sample: &[u8],
    has_read_mcp: bool,
) -> bool {
    let has_room = shares::has_room(&HOLDS, share::HOLDS, current_uid(), size_of::<Hold>());
    // Reserved first: a process that the supervisor never hears of must not be stopped.
    let Some(mut entry) = has_room.then(|| HOLDS.reserve::<Hold>(0)).flatten() else {
        count_lapse(lapse::HOLD_LOST);
        return false;
    };
    // SAFETY: `Hold` is made of integers, and every member is written below.
    let hold = unsafe { entry.assume_init_mut() };
    // Straight into the ring: on Linux 6.12, a program and its loops share 512 bytes of stack.
    store_unknown(&mut hold.registers, registers);
    hold.channel = channel;
    hold.pid = current_pid();
    hold.tid = bpf_get_current_pid_tgid() as u32;
    (hold.child, hold.uid, hold.padding) = (child, current_uid(), 0);
    let length = opaque(sample.len()).min(SAMPLE);
    hold.sample_length = length as u32;
    // SAFETY: `length` is within both buffers.
    unsafe {
        generated::bpf_probe_read_kernel(
            hold.sample.as_mut_ptr().cast(),
            length as u32,
            sample.as_ptr().cast(),
        );
    }
    let stopped = stop(has_read_mcp);
    if stopped {
        entry.submit(0);
    } else {
        entry.discard(0);
        count_lapse(lapse::HOLD_LOST);
    }
    stopped
}
