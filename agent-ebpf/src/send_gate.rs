//! Withholds a client's payload if it could be MCP, or opens TLS to a host that the policy names.
//!
//! TCP keeps what is dropped here as unsent, and offers it again with whatever is written next.

use crate::{clients, tls_gate};
use aya_ebpf::{
    bindings::{__sk_buff, BPF_SK_STORAGE_GET_F_CREATE},
    helpers::generated,
};
use mcpward_common::{
    flow::{Flow, HostHash, Origin, PAUSE_NS, Withheld, reason, stage},
    hello::{self, Hello},
    lapse,
    request_scan::Verdict,
    share, tls,
};

use crate::{
    connect_gate::{IPPROTO_TCP, field},
    hold::now,
    maps::{FLOWS, HOSTS, WITHHELD, count_lapse, settings, storage},
    orphan,
    packet::{Packet, Scanner},
    shares, tls_tap,
};

/// How long a head waits for its body. TCP offers it again after 200 ms at the earliest.
const BODY_WAIT_NS: u64 = 150_000_000;
/// A larger HTTP/2 packet is bulk data.
const MAX_FRAMES_PACKET: u32 = 32 * 1024;

enum Action {
    /// With the new stage, and the payload's offset for the next look.
    Pass(u32, u32),
    Wait,
    Withhold(u32),
}

/// `Some` drops the packet.
#[inline(always)]
pub fn egress(buffer: *mut __sk_buff) -> Option<()> {
    // SAFETY: the kernel passes a valid context, and each pointer is tested before it is used.
    let socket = unsafe {
        let common = core::ptr::NonNull::new(field!((*buffer).__bindgen_anon_2.sk))?;
        let socket = core::ptr::NonNull::new(generated::bpf_sk_fullsock(common.as_ptr()))?.as_ptr();
        (field!((*socket).protocol) == IPPROTO_TCP).then_some(socket)?
    };
    let known = storage(&FLOWS, socket, 0);
    if let Some(flow) = known.as_ref() {
        if tls_gate::withholds(flow) && Packet::parse(buffer, socket)?.length > 0 {
            return Some(());
        } else if flow.stage >= stage::DONE && flow.stage != stage::OLDER {
            return None;
        }
    }
    let packet = Packet::parse(buffer, socket)?;
    let flow = match known.filter(|flow| flow.stage != stage::OLDER) {
        Some(flow) => flow,
        None => adopt(&packet)?,
    };
    if flow.stage == stage::REDIRECTED {
        return connecting(&packet, flow);
    }
    if packet.is_syn {
        flow.next = packet.sequence;
    }
    let start = (flow.next.wrapping_sub(packet.sequence) as i32).max(0) as u32;
    if start >= packet.length {
        return None;
    }
    if settings().enforcing == 0 && flow.stage != stage::FRESH {
        // The taps do the work. Should a rule come to enforce, the gate picks up from here.
        flow.stage = if flow.stage == stage::HTTP2 { stage::HTTP2 } else { stage::ADRIFT };
        flow.next = packet.sequence.wrapping_add(packet.length);
        return None;
    }
    let mut scanner = packet.scanner(start)?;
    let waited = if flow.since == 0 { 0 } else { now() - flow.since };
    match decide(&mut scanner, flow, waited) {
        Action::Pass(stage, next) => {
            (flow.stage, flow.next, flow.since) = (stage, packet.sequence.wrapping_add(next), 0);
            return None;
        }
        // TCP Fast Open sends the data again once it is connected.
        _ if packet.is_syn => return Some(()),
        Action::Wait => {}
        Action::Withhold(reason) if settings().is_orphan != 0 => {
            // A `GET` or a `CONNECT` calls no tool, and what follows it is looked at.
            let is_harmless = reason == reason::PAUSE
                || (reason == reason::POSSIBLE
                    && matches!(packet.read::<u8>(start), Some(b'G' | b'C')));
            if !is_harmless && orphan::refuses_request(&flow.origin) {
                // TCP goes on offering it, and the next agent takes it over.
                return Some(());
            }
            flow.stage = if reason == reason::PAUSE { stage::HTTP2 } else { stage::ADRIFT };
            (flow.next, flow.since) = (packet.sequence.wrapping_add(packet.length), 0);
            return None;
        }
        Action::Withhold(reason) => report(&scanner.packet, flow, reason)?,
    }
    if flow.since == 0 {
        flow.since = now();
    }
    Some(())
}

/// Starts to follow a socket that is older than the agent, if this packet opens a request or TLS. It may
/// be a server's, which the supervisor will see.
#[inline(always)]
fn adopt(packet: &Packet) -> Option<&'static mut Flow> {
    let stage = match &packet.read::<[u8; 6]>(0)? {
        [b'P', b'O', b'S', b'T', ..] | [b'G', b'E', b'T', b' ', ..] => stage::ADRIFT,
        // One whose ClientHello the last agent's probes withheld, above all.
        [0x16, 3, _, _, _, 1] if settings().enforcing != 0 => stage::FRESH,
        _ => return None,
    };
    let flow = storage(&FLOWS, packet.socket, BPF_SK_STORAGE_GET_F_CREATE)?;
    (flow.next, flow.stage, flow.host, flow.origin.pid) = (packet.sequence, stage, 0, 0);
    Some(flow)
}

#[inline(always)]
fn decide(scanner: &mut Scanner, flow: &mut Flow, waited: u64) -> Action {
    let (length, start) = (scanner.packet.length, scanner.scratch.start);
    // A takeover starts the connection afresh, so nothing may be half sent.
    let is_whole = flow.tunnelled == 0 && start == 0;
    let verdict = match flow.stage {
        stage::WITHHELD => return Action::Wait,
        stage::RELEASED => return Action::Pass(stage::ADRIFT, length),
        stage::HTTP2 if length > MAX_FRAMES_PACKET => return Action::Pass(stage::HTTP2, length),
        stage::PAUSED | stage::HTTP2 => Verdict::Http2,
        stage::FRESH if scanner.packet.read::<u8>(start) == Some(0x16) => {
            return opening_tls(scanner, flow, is_whole);
        }
        _ => scanner.requests(),
    };
    let at = scanner.scratch.start;
    let may_wait = is_whole && scanner.packet.is_pushed && waited < BODY_WAIT_NS;
    let observes = settings().enforcing == 0;
    match verdict {
        Verdict::Foreign if flow.stage == stage::FRESH => Action::Pass(stage::DONE, length),
        Verdict::Tunnel { host_end, is_for_tls } => {
            const HOST_START: u32 = "CONNECT ".len() as u32;
            let next = at + scanner.scratch.request.head_length();
            let is_named = scanner.is_named(at + HOST_START, host_end.saturating_sub(HOST_START));
            (flow.tunnelled, flow.host) = (1, scanner.scratch.host.0);
            match is_for_tls {
                _ if is_whole && clients::is_relayed(flow.origin.pid) => {
                    Action::Withhold(reason::CERTAIN)
                }
                true if !observes && (is_named || settings().tls & tls::ALL != 0) => {
                    Action::Withhold(reason::CERTAIN)
                }
                false if !observes && is_whole => Action::Withhold(reason::POSSIBLE),
                _ => Action::Pass(stage::FRESH, next),
            }
        }
        Verdict::Http2 if observes => Action::Pass(stage::HTTP2, length),
        _ if observes => Action::Pass(stage::ADRIFT, length),
        Verdict::Bodiless { .. } | Verdict::Unfinished if may_wait => Action::Wait,
        Verdict::Pass { size: size @ 1.. } | Verdict::Bodiless { size: size @ 1.. } => {
            Action::Pass(stage::HTTP, at + size)
        }
        Verdict::Http2 => {
            let is_opening = is_whole && matches!(flow.stage, stage::FRESH | stage::PAUSED);
            match scanner.frames() {
                Verdict::Foreign => Action::Pass(stage::DONE, length),
                Verdict::Certain => {
                    Action::Withhold(if is_opening { reason::CERTAIN } else { reason::LATE })
                }
                _ if !is_opening || waited >= PAUSE_NS => Action::Pass(stage::HTTP2, length),
                _ if flow.stage == stage::PAUSED => Action::Wait,
                _ => Action::Withhold(reason::PAUSE),
            }
        }
        Verdict::Certain => Action::Withhold(if is_whole { reason::CERTAIN } else { reason::LATE }),
        Verdict::Unfinished | Verdict::Possible if is_whole => Action::Withhold(reason::POSSIBLE),
        _ => Action::Pass(stage::ADRIFT, length),
    }
}

/// For a payload that begins as a ClientHello does.
#[inline(always)]
fn opening_tls(scanner: &mut Scanner, flow: &mut Flow, is_whole: bool) -> Action {
    let (packet, start, settings) = (scanner.packet, scanner.scratch.start, settings());
    let pass = Action::Pass(stage::DONE, packet.length);

    let is_listed = match hello::look(|offset| packet.read(start + offset)) {
        Hello::Other => return pass,
        Hello::Unclear if settings.tls & tls::NAMED != 0 && settings.enforcing != 0 && is_whole => {
            return Action::Withhold(reason::POSSIBLE);
        }
        Hello::Unclear => {
            flow.host = flow.origin.destination.host_key();
            false
        }
        Hello::Nameless => {
            flow.host = flow.origin.destination.host_key();
            HOSTS.get_ptr(flow.host).is_some()
        }
        Hello::Name { start: at, length } => {
            packet.keep_name(start + at, length);
            let is_listed = scanner.is_named(start + at, length);
            flow.host = scanner.scratch.host.0;
            // The policy may deny the address, whatever the client calls it.
            let may_be_denied = settings.enforcing != 0 && flow.tunnelled == 0;
            is_listed
                || (may_be_denied && HOSTS.get_ptr(flow.origin.destination.host_key()).is_some())
        }
    };
    // With the agent down, only a host that is known to serve MCP is worth an outage.
    let is_known = || HOSTS.get_ptr(HostHash::for_user(flow.host, flow.origin.uid)).is_some();
    let is_named =
        is_listed || settings.tls & tls::ALL != 0 || (settings.is_orphan != 0 && is_known());
    if is_named && settings.enforcing != 0 {
        Action::Withhold(if is_whole { reason::CERTAIN } else { reason::LATE })
    } else if is_whole
        && (clients::is_relayed(flow.origin.pid)
            || (flow.origin.pid == 0 && settings.relays_clients()))
    {
        // It was found to be a client after it had connected, the connect gate could not take it, or it has
        // waited since before this agent.
        Action::Withhold(reason::POSSIBLE)
    } else if tls_tap::greet(&packet, flow, is_named) {
        Action::Wait
    } else {
        pass
    }
}

/// `None` lets the packet go.
#[inline(always)]
fn report(packet: &Packet, flow: &mut Flow, reason: u32) -> Option<()> {
    if !publish(packet, flow, reason) {
        return (reason != reason::PAUSE).then_some(());
    }
    flow.stage = if reason == reason::PAUSE { stage::PAUSED } else { stage::WITHHELD };
    Some(())
}

/// Returns whether there was room. If not, the packet is reported when TCP offers it again.
#[inline(always)]
fn publish(packet: &Packet, flow: &Flow, reason: u32) -> bool {
    let has_room =
        shares::has_room(&WITHHELD, share::WITHHELD, flow.origin.uid, size_of::<Withheld>());
    let Some(mut entry) = has_room.then(|| WITHHELD.reserve::<Withheld>(0)).flatten() else {
        count_lapse(lapse::SEND_LOST);
        return false;
    };
    // SAFETY: `Withheld` is made of integers, and every member is written below.
    let record = unsafe { entry.assume_init_mut() };
    record.origin = origin(packet, flow);
    record.inode = packet.inode().unwrap_or(0);
    let peer =
        if reason == reason::CONNECTING { packet.address::<0>() } else { packet.address::<1>() };
    record.peer = peer.unwrap_or_default();
    (record.reason, record.sequence, record.padding) = (reason, packet.sequence, 0);
    entry.submit(0);
    true
}

#[inline(always)]
pub fn origin(packet: &Packet, flow: &Flow) -> Origin {
    // SAFETY: the kernel passes a valid context, and the socket was tested.
    unsafe {
        Origin {
            cgroup: generated::bpf_skb_cgroup_id(packet.buffer),
            uid: generated::bpf_get_socket_uid(packet.buffer),
            mark: field!((*packet.socket).mark),
            device: field!((*packet.socket).bound_dev_if),
            ..flow.origin
        }
    }
}

/// Withholds a redirected socket's SYN, so that its `connect` ends only as the real server's answer says.
/// The supervisor dials that server, and then calls this socket back or resets it.
#[inline(always)]
fn connecting(packet: &Packet, flow: &mut Flow) -> Option<()> {
    if packet.is_ack || settings().is_orphan != 0 {
        flow.stage = stage::RELAYED;
        return None;
    }
    publish(packet, flow, reason::CONNECTING);
    Some(())
}
