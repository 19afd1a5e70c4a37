//! Puts the worker between a server and its client, by swapping the server's descriptors.
//!
//! The client keeps its own ends and notices nothing.

use std::{
    collections::VecDeque,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
};

use mcpward_common::arch;
use mcpward_os::{
    ipc::send_with,
    process::{
        Process,
        descriptors::{Stream, reopen},
    },
};
use procfs::process::LimitValue;
use rustix::{
    fs::{Gid, Mode, OFlags, Uid},
    pipe::PipeFlags,
    process::{Pid, Resource, Rlimit},
};

use super::{scope::Scope, tracee::Tracee};

/// Processes that may share one server's stdio.
const MAX_HOLDERS: usize = 256;
/// Descriptors that a swap needs for a moment: a socket pair, and the two that come through it.
const SPARE_DESCRIPTORS: u64 = 4;
const PAGE: u64 = 4096;
/// Lets a large message cross the new pipe in a few steps. Only the pages in use cost memory.
const PIPE_BYTES: usize = 1 << 20;

/// The inode numbers of a channel's stdin and stdout, in that order, as everywhere in this file.
pub type Inodes = [u64; 2];

/// A descriptor that is to be replaced.
#[derive(Clone, Copy)]
struct Slot {
    stream: Stream,
    /// 0 for stdin, 1 for stdout.
    side: usize,
    flags: OFlags,
}

fn slots(process: &Process, inodes: Inodes) -> Vec<Slot> {
    let slot = |stream: Stream| {
        let flags = inodes.contains(&stream.inode).then(|| process.flags(stream.number).ok())??;
        // The client's end of a pipe has the same inode, and is left alone.
        let wrong_end = [OFlags::WRONLY, OFlags::RDONLY];
        let side = (0..2).find(|&side| {
            inodes[side] == stream.inode && flags & OFlags::ACCMODE != wrong_end[side]
        })?;
        Some(Slot { stream, side, flags })
    };
    process.streams().filter_map(slot).collect()
}

/// A splice that is ready to be made. Dropping it changes nothing.
pub struct Splice {
    inodes: Inodes,
    /// The reader's.
    own: Vec<Slot>,
    /// The other processes that hold the channel, stopped.
    others: Vec<(Process, Tracee)>,
    /// What the server will hold.
    pub inner: [OwnedFd; 2],
    /// What the worker gets: the old stdin and stdout, then the far ends of the new ones.
    pub outer: [OwnedFd; 4],
}

impl Splice {
    /// Stops every holder of the channel from `head` down, and makes the new ends.
    pub fn prepare(scope: &Scope, head: u32, reader: &Process, inodes: Inodes) -> io::Result<Self> {
        let mut others = Vec::new();
        let mut queue = VecDeque::from([Process::open(head)?]);
        while let Some(process) = queue.pop_front() {
            let holds = process.pid() != reader.pid()
                && scope.contains(&process)
                && !slots(&process, inodes).is_empty();
            let tracee = match holds.then(|| Tracee::seize(&process, process.pid())) {
                // One that has exited holds nothing any more.
                Some(Err(_)) if slots(&process, inodes).is_empty() => None,
                result => result.transpose()?,
            };
            // Listed after the stop, so that none is forked unseen.
            queue.extend(process.children());
            others.extend(tracee.map(|tracee| (process, tracee)));
            if others.len() > MAX_HOLDERS {
                return Err(io::Error::other(format!(
                    "more than {MAX_HOLDERS} processes share its stdio"
                )));
            }
        }
        let own = slots(reader, inodes);
        let original = |side: usize| {
            let of_others = others.iter().flat_map(|(process, _)| {
                slots(process, inodes).into_iter().map(move |slot| (process, slot))
            });
            let (process, slot) = (own.iter().map(|slot| (reader, *slot)).chain(of_others))
                .find(|(_, slot)| slot.stream.inode == inodes[side])
                .ok_or_else(|| io::Error::other("its stdout is closed"))?;
            Ok::<_, io::Error>((process.take(slot.stream.number)?, slot))
        };
        let ((stdin, stdin_slot), (stdout, stdout_slot)) = (original(0)?, original(1)?);
        let (inner_in, far_in) = replacement(&stdin, &stdin_slot)?;
        let (inner_out, far_out) = if inodes[0] == inodes[1] {
            (inner_in.try_clone()?, far_in.try_clone()?)
        } else {
            replacement(&stdout, &stdout_slot)?
        };
        let outer = [
            for_worker(stdin, &stdin_slot, OFlags::RDONLY)?,
            for_worker(stdout, &stdout_slot, OFlags::WRONLY)?,
            far_in,
            far_out,
        ];
        Ok(Self { inodes, own, others, inner: [inner_in, inner_out], outer })
    }

    /// Swaps the descriptors, and makes the reader repeat its read on the new stdin.
    pub fn commit(&mut self, reader: &Process, tracee: &mut Tracee) -> io::Result<()> {
        let inner = [self.inner[0].as_fd(), self.inner[1].as_fd()];
        swap(reader, tracee, &self.own, inner)?;
        for (process, tracee) in &mut self.others {
            swap(process, tracee, &slots(process, self.inodes), inner)?;
        }
        tracee.rewind()
    }
}

/// A new stream of the same kind, blocking mode and owner. Returns the server's end and the far one.
fn replacement(original: &OwnedFd, slot: &Slot) -> io::Result<(OwnedFd, OwnedFd)> {
    let (inner, far) = if slot.stream.is_socket {
        let (inner, far) = UnixStream::pair()?;
        (inner.into(), far.into())
    } else {
        let (read, write) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        // The size only matters for speed.
        let _ = rustix::pipe::fcntl_setpipe_size(&read, PIPE_BYTES);
        // Opening /dev/stdout checks the pipe's owner.
        let status = rustix::fs::fstat(original)?;
        rustix::fs::fchown(
            &read,
            Some(Uid::from_raw(status.st_uid)),
            Some(Gid::from_raw(status.st_gid)),
        )?;
        rustix::fs::fchmod(&read, Mode::from_raw_mode(status.st_mode))?;
        if slot.side == 0 { (read, write) } else { (write, read) }
    };
    rustix::io::ioctl_fionbio(&inner, slot.flags.contains(OFlags::NONBLOCK))?;
    rustix::io::ioctl_fionbio(&far, true)?;
    Ok((inner, far))
}

/// The worker must not block, but `O_NONBLOCK` on the original would reach whoever shares it. A
/// pipe is therefore opened again; a socket takes the flag with each call.
fn for_worker(original: OwnedFd, slot: &Slot, access: OFlags) -> io::Result<OwnedFd> {
    if slot.stream.is_socket { Ok(original) } else { reopen(original, access | OFlags::NONBLOCK) }
}

fn swap(
    process: &Process,
    tracee: &mut Tracee,
    slots: &[Slot],
    inner: [BorrowedFd; 2],
) -> io::Result<()> {
    let mut registrations = process.epoll_registrations()?;
    registrations.retain(|entry| {
        slots
            .iter()
            .any(|slot| (slot.stream.number, slot.stream.inode) == (entry.target, entry.inode))
    });

    let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let page = tracee.call(
        libc::SYS_mmap,
        &[0, PAGE, protection, (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64, u64::MAX, 0],
    )?;
    let old_limit = make_room(process, tracee, page, slots)?;

    // epoll keys an entry by file and number, so each would go on watching the old file.
    let mut removed = Vec::new();
    for entry in registrations {
        match tracee.call(
            libc::SYS_epoll_ctl,
            &[entry.epoll as u64, libc::EPOLL_CTL_DEL as u64, entry.target as u64, 0],
        ) {
            Ok(_) => removed.push(entry),
            // One epoll instance under two numbers, as in tokio.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    // A pipe that was opened twice can block under one number and not under another.
    for mode in [OFlags::empty(), OFlags::NONBLOCK] {
        let slots: Vec<_> =
            slots.iter().filter(|slot| slot.flags & OFlags::NONBLOCK == mode).collect();
        if slots.is_empty() {
            continue;
        }
        let ends = [in_mode(inner[0], mode)?, in_mode(inner[1], mode)?];
        let mut spare = pass_in(process, tracee, page, ends.each_ref().map(AsFd::as_fd))?;
        for slot in slots {
            tracee.call(
                libc::SYS_dup3,
                &[
                    spare[slot.side] as u64,
                    slot.stream.number as u64,
                    (slot.flags & OFlags::CLOEXEC).bits().into(),
                ],
            )?;
        }
        // Each call inside the process costs four switches between tasks.
        spare.sort_unstable();
        for run in spare.chunk_by(|low, high| low + 1 == *high) {
            tracee.call(libc::SYS_close_range, &[run[0] as u64, run[run.len() - 1] as u64, 0])?;
        }
    }
    for entry in &removed {
        tracee.write(page, &arch::epoll_event(entry.events, entry.data))?;
        tracee.call(
            libc::SYS_epoll_ctl,
            &[entry.epoll as u64, libc::EPOLL_CTL_ADD as u64, entry.target as u64, page],
        )?;
    }
    if let Some(limit) = old_limit {
        set_limit(tracee, page, limit)?;
    }
    tracee.call(libc::SYS_munmap, &[page, PAGE])?;
    Ok(())
}

/// `stream` itself, or for a pipe in the other blocking mode, that pipe opened again.
fn in_mode(stream: BorrowedFd, mode: OFlags) -> io::Result<OwnedFd> {
    let flags = rustix::fs::fcntl_getfl(stream)?;
    let is_socket = flags & OFlags::ACCMODE == OFlags::RDWR;
    if is_socket || flags & OFlags::NONBLOCK == mode {
        return stream.try_clone_to_owned();
    }
    reopen(stream, flags & OFlags::ACCMODE | mode)
}

/// Raises the descriptor limit of a process that is at it. Returns the limit to put back.
fn make_room(
    process: &Process,
    tracee: &mut Tracee,
    page: u64,
    slots: &[Slot],
) -> io::Result<Option<[u64; 2]>> {
    let spare = process.descriptors().len() as u64 + SPARE_DESCRIPTORS;
    let needed = slots.iter().map(|slot| slot.stream.number as u64 + 1).fold(spare, u64::max);
    let limit = process.procfs()?.limits().map_err(io::Error::other)?.max_open_files;
    let limit @ [soft, hard] = [limit.soft_limit, limit.hard_limit].map(|limit| match limit {
        LimitValue::Value(most) => most,
        LimitValue::Unlimited => u64::MAX,
    });
    if needed <= soft {
        return Ok(None);
    } else if needed <= hard {
        set_limit(tracee, page, [needed, hard])?;
    } else {
        let raised = Rlimit { current: Some(needed), maximum: Some(needed) };
        rustix::process::prlimit(Pid::from_raw(process.pid() as i32), Resource::Nofile, raised)
            .map_err(|_| {
                io::Error::other(
                    "it is at its hard limit on descriptors, and the agent lacks CAP_SYS_RESOURCE",
                )
            })?;
    }
    Ok(Some(limit))
}

fn set_limit(tracee: &mut Tracee, page: u64, limit: [u64; 2]) -> io::Result<()> {
    tracee.write(page, bytemuck::bytes_of(&limit))?;
    tracee.call(libc::SYS_prlimit64, &[0, libc::RLIMIT_NOFILE as u64, page, 0]).map(drop)
}

/// Gives the process two descriptors, through a socket pair that it makes itself. That needs no
/// path, so it works in any namespace. Returns their numbers there, and then the pair's.
fn pass_in(
    process: &Process,
    tracee: &mut Tracee,
    page: u64,
    descriptors: [BorrowedFd; 2],
) -> io::Result<[RawFd; 4]> {
    const CONTROL_HEADER: u64 = size_of::<libc::cmsghdr>() as u64;
    let pair_at = |tracee: &Tracee, address| {
        Ok::<[RawFd; 2], io::Error>(bytemuck::pod_read_unaligned(&tracee.read(address, 8)?))
    };

    tracee.call(
        libc::SYS_socketpair,
        &[libc::AF_UNIX as u64, (libc::SOCK_STREAM | libc::SOCK_CLOEXEC) as u64, 0, page],
    )?;
    let [ours, theirs] = pair_at(tracee, page)?;
    send_with(&process.take(ours)?.into(), &[0], &descriptors)?;

    // A `msghdr`, then its one `iovec`.
    let (vector, byte, control) = (page + 56, page + 128, page + 256);
    tracee.write(
        page,
        bytemuck::bytes_of(&[0, 0, vector, 1, control, CONTROL_HEADER + 8, 0, byte, 1]),
    )?;
    tracee.write(control + CONTROL_HEADER, bytemuck::bytes_of(&[-1i32; 2]))?;
    tracee.call(
        libc::SYS_recvmsg,
        &[theirs as u64, page, (libc::MSG_CMSG_CLOEXEC | libc::MSG_DONTWAIT) as u64],
    )?;
    let received = pair_at(tracee, control + CONTROL_HEADER)?;
    if received.contains(&-1) {
        return Err(io::Error::other("a security module kept it from receiving the new pipes"));
    }
    Ok([received[0], received[1], ours, theirs])
}
