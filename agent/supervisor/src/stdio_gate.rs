//! A reader that was stopped before it saw bytes that could be MCP.

use std::{
    fs, io,
    os::{
        fd::{AsFd, OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    sync::Mutex,
};

use mcpward_common::Hold;
use mcpward_os::{
    ipc::{Answer, GapCause, Question},
    lock,
    process::Process,
};
use mcpward_types::{Sniff, launchers};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    fs::OFlags,
};

use super::{
    Agent, first_bytes, held::Held, launches::Chain, probes::inode_of, sessions::Session,
    splice::Splice, tracee::Tracee,
};

pub fn settle(agent: &Agent, hold: &Hold) {
    let Some(mut held) = Held::new(agent, hold.pid) else {
        return;
    };
    let tracee = held.seize(hold.tid).and_then(|tracee| {
        match tracee.registers().same_return(&hold.registers) {
            true => Ok(tracee),
            false => Err(io::Error::other(
                "something resumed it while its first message was being judged",
            )),
        }
    });
    let reader = &held.process;
    let stdin = reader.take(hold.registers.arguments()[0] as RawFd).ok();
    let stdin = stdin
        .filter(|stdin| inode_of(stdin).is_ok_and(|inode| inode.number == hold.channel.number));
    // A reader that ran on may have overwritten its buffer.
    let sample = first_bytes::sample(hold);
    let consumed = first_bytes::consumed(reader, hold)
        .ok()
        .filter(|bytes| bytes.is_empty() || bytes.starts_with(sample));
    let mut shown = consumed.clone().unwrap_or_else(|| sample.to_vec());
    if consumed.is_some() {
        shown.extend(stdin.iter().flat_map(first_bytes::waiting));
    }

    // A tap has shown the channel to be MCP, whatever this read holds.
    let answer = match agent.probes.channel_tap(hold.channel) {
        Some(_) => Some(Answer::Sniffed(Sniff::Mcp)),
        None => agent.worker.ask(Question::Sniff, &shown, None),
    };
    tracing::debug!("held process {} at a read: {answer:?}", hold.pid);
    let sniff = match answer {
        Some(Answer::Sniffed(Sniff::Other)) => return,
        Some(Answer::Sniffed(sniff)) => sniff,
        _ => return unjudged(agent, reader),
    };
    let Some(mut chain) = agent.launches.chain(&agent.scope, reader, hold.channel.number) else {
        return agent.worker.gap(
            GapCause::Supervisor,
            format!("process {} read MCP and was gone before it could be judged", hold.pid),
            1,
        );
    };
    if is_text_filter(reader) {
        return follow_filter(agent, reader, hold, &chain);
    }
    chain.records.iter_mut().for_each(|record| record.examine(false));

    // The tracee lives on to the end of this function, so that a kill comes before any release.
    let mut tracee = tracee;
    let failure = match (&mut tracee, stdin, consumed) {
        (Ok(tracee), Some(stdin), Some(consumed)) => {
            match splice(agent, reader, tracee, hold, &chain, &stdin, &consumed) {
                Ok(()) => return,
                Err(failure) => failure,
            }
        }
        (Err(error), ..) => Failure::Intact(io::Error::other(error.to_string())),
        _ => Failure::Intact(io::Error::other("what it read is out of reach")),
    };
    let (Failure::Intact(why) | Failure::Broken(why)) = &failure;
    let is_broken = matches!(failure, Failure::Broken(_));
    if is_broken {
        tracing::error!("process {} is killed, because its splice failed halfway: {why}", hold.pid);
    }
    if sniff == Sniff::Mcp || is_broken {
        let question = Question::Unreachable {
            identity: chain.identity(),
            address: None,
            why: why.to_string(),
        };
        let answer = agent.worker.ask(question, &[], reader.take(2).ok().as_ref().map(AsFd::as_fd));
        if is_broken || answer.map_or(agent.gates().fails_closed(), |answer| answer == Answer::Kill)
        {
            chain.kill(&agent.scope, reader);
        }
    }
}

/// The worker gave no answer. What cannot be judged is refused.
fn unjudged(agent: &Agent, reader: &Process) {
    let refuses = agent.gates().fails_closed();
    if refuses {
        reader.signal(rustix::process::Signal::KILL);
    }
    let fate = if refuses { "killed" } else { "released" };
    agent.worker.gap(
        GapCause::Supervisor,
        format!("process {} was {fate} because the worker did not answer in time", reader.pid()),
        1,
    );
}

/// Whether the reader is the system's own `grep`, `jq` or the like, and not just named so.
pub fn is_text_filter(reader: &Process) -> bool {
    let file = |path: &Path| fs::metadata(path).ok().map(|status| (status.dev(), status.ino()));
    let link = reader.path("exe");
    let target = fs::read_link(&link).unwrap_or_default();
    let name = target
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| launchers::is_text_filter(name));
    let running = name.and_then(|_| file(&link));
    running.is_some()
        && ["/usr/bin", "/bin"]
            .iter()
            .any(|folder| file(&Path::new(folder).join(name.unwrap_or_default())) == running)
}

/// In `sh -c 'cat | server'` the messages go on to the real server, which is spliced once, as part
/// of the shell's chain.
fn follow_filter(agent: &Agent, filter: &Process, hold: &Hold, chain: &Chain) {
    let onward = filter.stream(1).filter(|stream| stream.inode != chain.head().stdout);
    if let Some(inode) = onward.and_then(|_| filter.take(1).and_then(inode_of).ok()) {
        agent.launches.note_feed(hold.channel.number, inode.number);
        agent.probes.watch(inode, agent.probes.channel_stdout(hold.channel));
    }
}

enum Failure {
    /// The server is as it was.
    Intact(io::Error),
    /// The server has lost its client.
    Broken(io::Error),
}

fn splice(
    agent: &Agent,
    reader: &Process,
    tracee: &mut Tracee,
    hold: &Hold,
    chain: &Chain,
    stdin: &OwnedFd,
    consumed: &[u8],
) -> Result<(), Failure> {
    let tap = agent.probes.channel_tap(hold.channel);
    claim(agent, hold).map_err(Failure::Intact)?;
    let recorded = chain.head().stdout;
    let prepare = |stdout| {
        Splice::prepare(&agent.scope, chain.head().pid, reader, [hold.channel.number, stdout])
    };
    let prepared = match agent.launches.replacement(recorded) {
        Some(replaced) => prepare(recorded).or_else(|_| prepare(replaced)),
        None => prepare(recorded),
    };
    let mut splice = prepared.map_err(|error| {
        let _ = agent.probes.set_spliced(hold.channel, false);
        Failure::Intact(error)
    })?;
    let (identity, inner) =
        (chain.identity(), splice.inner[0].try_clone().map_err(Failure::Intact)?);
    let hand_over = || {
        // A child of the server that inherits the new stdin must not be spliced again.
        agent.probes.set_spliced(inode_of(&inner)?, true).map_err(io::Error::other)?;
        agent.launches.note_replacement(recorded, inode_of(&splice.inner[1])?.number);
        splice.commit(reader, tracee)?;
        let client = identity
            .client_pid
            .and_then(|pid| Process::open(pid).ok())
            .filter(|client| client.writes_to(stdin));
        let is_piped = identity.client_pid.is_some()
            && client.is_none()
            && !crate::clients::may_serve(agent, reader);
        let (id, session) = agent.sessions.insert(Session {
            is_piped,
            reader: Process::open(reader.pid())?,
            client,
            chain: chain.clone(),
            identity,
        })?;
        agent
            .custody
            .admit(agent, id, &session, splice.outer, consumed, inode_of(&inner)?)
            .inspect_err(|_| drop(agent.sessions.remove(id)))?;
        agent.probes.taps.follow_server(reader.pid(), id);
        agent.custody.hand_over(agent, id, tap);
        Ok(())
    };
    hand_over().map_err(Failure::Broken)?;
    tracing::debug!("spliced process {}", reader.pid());
    await_first_message(&inner);
    Ok(())
}

/// Marks the channel as spliced, unless another reader of it got there first.
fn claim(agent: &Agent, hold: &Hold) -> io::Result<()> {
    static CLAIMS: Mutex<()> = Mutex::new(());
    let _claims = lock(&CLAIMS);
    if agent.probes.is_spliced(hold.channel) {
        return Err(io::Error::other("another process reads the same stdin"));
    }
    agent.probes.set_spliced(hold.channel, true).map_err(io::Error::other)
}

/// A non-blocking reader was told that there is input, and some take `EAGAIN` for an error. The
/// wait runs out only if the first message is refused or unfinished.
fn await_first_message(stdin: &OwnedFd) {
    const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    if rustix::fs::fcntl_getfl(stdin).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)) {
        let _ = rustix::event::poll(&mut [PollFd::new(stdin, PollFlags::IN)], Some(&PATIENCE));
    }
}
