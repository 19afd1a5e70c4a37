//! The plaintext that passes through OpenSSL, and the ClientHello that asks for the uprobes.

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_NOEXIST,
    helpers::{bpf_get_current_pid_tgid, generated},
    macros::map,
    maps::LruHashMap,
    programs::{ProbeContext, RetProbeContext},
};
use mcpward_common::{
    Inode,
    client::{Mark, mark},
    flow::Flow,
    lapse, share,
    tap::{Greeting, PROBING_NS, SETTLED, function, tls_key},
};

use crate::{
    clients,
    hold::{current_pid, now},
    http_tap,
    kernel::{store_unknown, user},
    maps::{CLIENTS, NOTICES, PROBED, SERVER_NAMES, count_lapse, settings, storage},
    packet::Packet,
    send_gate, shares,
    tap::Source,
    tls_gate,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct Call {
    function: u64,
    connection: u64,
    buffer: u64,
    count: u64,
    /// For a write, how much of the buffer has been looked at.
    copied: u64,
}

/// By thread.
#[map]
static TLS_CALLS: LruHashMap<u64, Call> = LruHashMap::with_max_entries(16 * 1024, 0);

/// By connection, the bytes that were looked at and that the library did not take. Its caller has to
/// offer those again.
#[map]
static UNTAKEN: LruHashMap<Inode, u64> = LruHashMap::with_max_entries(4096, 0);

/// A write is copied here, before any of it can leave.
#[inline(always)]
pub fn entered(context: &ProbeContext) -> Option<()> {
    // SAFETY: the kernel passes a valid context.
    let function = unsafe { generated::bpf_get_attach_cookie(context.as_ptr()) };
    let (connection, buffer) = (context.arg(0)?, context.arg(1)?);
    let key = tls_key(current_pid(), connection);
    // SAFETY: the value is an integer that is copied at once.
    let untaken = unsafe { UNTAKEN.get(key).copied() }.unwrap_or(0);
    if function == function::FREES {
        let _ = UNTAKEN.remove(key);
        http_tap::closed(&key);
        return None;
    }
    let length: u64 = context.arg(2)?;
    let length =
        if function & function::EXTENDED != 0 { length } else { (length as i32).max(0) as u64 };
    let call =
        Call { function, connection, buffer, count: context.arg(3)?, copied: length.max(untaken) };
    TLS_CALLS.insert(bpf_get_current_pid_tgid(), call, 0).ok()?;
    if function & function::WRITES == 0 || length <= untaken {
        return None;
    }
    let tap = http_tap::sent(&key, 0, &Source::plain(buffer + untaken, length - untaken))?;
    tls_gate::withhold(tap.as_deref())
}

#[inline(always)]
pub fn returned(context: &RetProbeContext) -> Option<()> {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: the value is made of integers, and is copied at once.
    let call = unsafe { *TLS_CALLS.get(thread)? };
    let _ = TLS_CALLS.remove(thread);
    let length = match context.ret::<u64>() as i32 {
        ..=0 => 0,
        _ if call.function & function::EXTENDED != 0 => user(call.count)?,
        result => result as u64,
    };
    let key = tls_key(current_pid(), call.connection);
    match call.copied.saturating_sub(length) {
        _ if call.function & function::WRITES == 0 && length == 0 => None,
        _ if call.function & function::WRITES == 0 => {
            http_tap::received(&key, &Source::plain(call.buffer, length))
        }
        0 => UNTAKEN.remove(key).ok(),
        untaken => UNTAKEN.insert(key, untaken, 0).ok(),
    }
}

/// Reports a ClientHello that is its process's first, that may be a client's, or that `is_named`. Returns
/// whether it has to wait for the uprobes.
#[inline(always)]
pub fn greet(packet: &Packet, flow: &Flow, is_named: bool) -> bool {
    let pid = flow.origin.pid;
    if pid == 0 || settings().is_orphan != 0 {
        return false;
    }
    // SAFETY: the value is an integer that is copied at once.
    let waits = match unsafe { PROBED.get(pid).copied() } {
        None => {
            let _ = CLIENTS.insert(
                pid,
                Mark { kind: mark::UNEXAMINED, ..Mark::default() },
                BPF_NOEXIST.into(),
            );
            flow.since == 0 && PROBED.insert(pid, now(), 0).is_ok()
        }
        Some(first) => first != SETTLED && now() - first < PROBING_NS,
    };
    let may_be_a_client = clients::mark_of(pid).is_some_and(|own| own.kind != mark::HEIR);
    // TCP offers it again after 200 ms, when it has been reported and the uprobes may not be there yet.
    if flow.since != 0 || !(waits || is_named || may_be_a_client) {
        return waits;
    }
    let has_room =
        shares::has_room(&NOTICES, share::NOTICES, flow.origin.uid, size_of::<Greeting>());
    let Some(mut entry) = has_room.then(|| NOTICES.reserve::<Greeting>(0)).flatten() else {
        count_lapse(lapse::TAP_LOST);
        return false;
    };
    // SAFETY: `Greeting` is made of integers, and all that its reader uses is written below.
    let greeting = unsafe { entry.assume_init_mut() };
    greeting.origin = send_gate::origin(packet, flow);
    greeting.inode = packet.inode().unwrap_or(0);
    greeting.flags = u32::from(waits) * Greeting::WAITS
        + u32::from(is_named) * Greeting::NAMED
        + u32::from(flow.tunnelled != 0) * Greeting::TUNNELLED;
    greeting.name.length = 0;
    if let Some(name) = storage(&SERVER_NAMES, packet.socket, 0) {
        store_unknown(&mut greeting.name, name);
    }
    entry.submit(0);
    waits
}
