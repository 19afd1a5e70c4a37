//! The plaintext that passes through OpenSSL, and the ClientHello that asks for the uprobes.

use aya_ebpf::{
    EbpfContext,
    helpers::{bpf_get_current_pid_tgid, generated},
    macros::map,
    maps::LruHashMap,
    programs::{ProbeContext, RetProbeContext},
};
use mcpward_common::{
    flow::Flow,
    lapse, share,
    tap::{Greeting, PROBING_NS, SETTLED, function, tls_key},
};

use crate::{
    hold::{current_pid, now},
    http_tap,
    kernel::{opaque, user},
    maps::{NOTICES, PROBED, count_lapse, settings},
    packet::Scanner,
    send_gate, shares,
    tap::Source,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct Call {
    function: u64,
    connection: u64,
    buffer: u64,
    count: u64,
}

/// By thread.
#[map]
static TLS_CALLS: LruHashMap<u64, Call> = LruHashMap::with_max_entries(16 * 1024, 0);

#[inline(always)]
pub fn entered(context: &ProbeContext) -> Option<()> {
    // SAFETY: the kernel passes a valid context.
    let function = unsafe { generated::bpf_get_attach_cookie(context.as_ptr()) };
    let connection = context.arg(0)?;
    if function == function::FREES {
        http_tap::closed(&tls_key(current_pid(), connection));
        return None;
    }
    let call = Call { function, connection, buffer: context.arg(1)?, count: context.arg(3)? };
    TLS_CALLS.insert(bpf_get_current_pid_tgid(), call, 0).ok()
}

#[inline(always)]
pub fn returned(context: &RetProbeContext) -> Option<()> {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: the value is made of integers, and is copied at once.
    let call = unsafe { *TLS_CALLS.get(thread)? };
    let _ = TLS_CALLS.remove(thread);
    let result = u64::try_from(context.ret::<u64>() as i32).ok().filter(|&result| result > 0)?;
    let length = if call.function & function::EXTENDED != 0 { user(call.count)? } else { result };
    let (key, source) =
        (tls_key(current_pid(), call.connection), Source::plain(call.buffer, length));
    if call.function & function::WRITES != 0 {
        http_tap::sent(&key, 0, &source)
    } else {
        http_tap::received(&key, &source)
    }
}

/// Reports a ClientHello that is its process's first, or that `is_named`. `name` is where its
/// server name is in the payload, and how long. Returns whether it has to wait for the uprobes.
#[inline(always)]
pub fn greet(scanner: &mut Scanner, flow: &Flow, name: [u32; 2], is_named: bool) -> bool {
    let pid = flow.origin.pid;
    if pid == 0 || settings().is_orphan != 0 {
        return false;
    }
    // SAFETY: the value is an integer that is copied at once.
    let waits = match unsafe { PROBED.get(pid).copied() } {
        None => flow.since == 0 && PROBED.insert(pid, now(), 0).is_ok(),
        Some(first) => first != SETTLED && now() - first < PROBING_NS,
    };
    // TCP offers it again after 200 ms, when it has been reported and the uprobes may not be there yet.
    if flow.since != 0 || (!waits && !is_named) {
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
    greeting.origin = send_gate::origin(&scanner.packet, flow);
    greeting.inode = scanner.inode().unwrap_or(0);
    greeting.flags = u32::from(waits) * Greeting::WAITS
        + u32::from(is_named) * Greeting::NAMED
        + u32::from(flow.tunnelled != 0) * Greeting::TUNNELLED;
    greeting.name_length = 0;
    if name[1] != 0 {
        let length = opaque(name[1] as usize - 1) % greeting.name.len() + 1;
        if scanner.packet.read_into(name[0], &mut greeting.name[..length]) {
            greeting.name_length = length as u32;
        }
    }
    entry.submit(0);
    waits
}
