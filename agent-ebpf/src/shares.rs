//! Keeps room in each ring and table for other users while one floods it.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS, BPF_RB_PROD_POS, BPF_RB_RING_SIZE},
    helpers::bpf_get_current_uid_gid,
    macros::map,
    maps::{Array, RingBuf},
};
use mcpward_common::{Share, share};

#[map]
static SHARES: Array<Share> = Array::with_max_entries(share::KINDS * share::SLOTS, 0);

#[inline(always)]
pub fn current_uid() -> u32 {
    bpf_get_current_uid_gid() as u32
}

#[inline(always)]
pub fn of(kind: u32, uid: u32) -> Option<&'static mut Share> {
    // SAFETY: the entry holds only integers. Two processors can race on them, which at worst
    // miscounts.
    unsafe { SHARES.get_ptr_mut(share::index(kind, uid))?.as_mut() }
}

/// Three quarters of a ring are for anyone. Past that, a user may add a 32nd of it, and as much
/// again each time that the reader has caught up with the start of that.
#[inline(always)]
pub fn has_room(ring: &RingBuf, kind: u32, uid: u32, bytes: usize) -> bool {
    let size = ring.query(BPF_RB_RING_SIZE.into());
    ring.query(BPF_RB_AVAIL_DATA.into()) < size / 4 * 3
        || of(kind, uid).is_some_and(|share| {
            if ring.query(BPF_RB_CONS_POS.into()) >= share.began {
                *share = Share { began: ring.query(BPF_RB_PROD_POS.into()), used: 0 };
            }
            let fits = share.used + bytes as u64 <= size / 32;
            share.used += bytes as u64 * u64::from(fits);
            fits
        })
}
