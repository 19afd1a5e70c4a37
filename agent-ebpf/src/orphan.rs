//! What the gates do by themselves once the supervisor is gone. Nothing is stopped then, since
//! nobody would resume it.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::bpf_get_current_pid_tgid,
    macros::map,
    maps::{HashMap, LruHashMap},
};
use mcpward_common::{Channel, Inode, flow::Origin};

use crate::{
    kernel::Task,
    maps::{SETTINGS, settings},
};

/// The keys of what the policy is known to deny: base names, launches and destinations.
#[map]
static DENIED: HashMap<u64, u32> = HashMap::with_max_entries(32 * 1024, BPF_F_NO_PREALLOC);

/// The names of the system's text filters, each with the number of its inode.
#[map]
static FILTERS: HashMap<[u8; 16], u64> = HashMap::with_max_entries(128, BPF_F_NO_PREALLOC);

/// In place of `CHANNELS`, which only the supervisor can clear of the dead.
#[map]
pub static STRAYS: LruHashMap<Inode, Channel> = LruHashMap::with_max_entries(4096, 0);

#[inline(always)]
pub fn exited() -> Option<()> {
    // SAFETY: the entry holds only integers.
    let settings = unsafe { SETTINGS.get_ptr_mut(0)?.as_mut()? };
    if bpf_get_current_pid_tgid() as u32 == settings.supervisor {
        (settings.is_orphan, settings.has_tapped) = (1, 0);
    }
    Some(())
}

#[inline(always)]
pub fn is_denied(key: u64) -> bool {
    settings().enforcing != 0 && DENIED.get_ptr(key).is_some()
}

/// For a process that has read what is surely MCP.
#[inline(always)]
pub fn refuses_reader() -> bool {
    let task = Task::current();
    // SAFETY: the value is an integer that is copied at once.
    let is_filter = || Some(*unsafe { FILTERS.get(task.name()?) }? == task.executable()?);
    settings().fails_closed() && is_filter() != Some(true)
}

/// For a payload that could be MCP, or is for a host that the policy names.
#[inline(always)]
pub fn refuses_request(origin: &Origin) -> bool {
    settings().fails_closed() || is_denied(origin.denial_key())
}
