//! A launch that the policy may deny or that may be a client's, stopped before its first instruction.

use std::os::fd::AsFd;

use mcpward_os::ipc::{Answer, Question};

use super::{
    Agent,
    held::Held,
    launches::{Chain, Record},
};

pub fn settle(agent: &Agent, record: Record) {
    let Some(mut held) = Held::new(agent, record.pid) else {
        return;
    };
    let may_run = !record.hold.is_suspect || judge(agent, &mut held, record.clone());
    if may_run && record.hold.concerns_clients() {
        crate::clients::examine_launch(agent, held, &record);
    }
}

/// Returns whether the process may run. If not, it has been killed.
fn judge(agent: &Agent, held: &mut Held, mut record: Record) -> bool {
    let process = &held.process;
    // If it is killed, this is the only chance to learn what it was.
    record.examine(true);
    agent.launches.update(&record);
    let has_channel = record.has_channel();
    let chain =
        has_channel.then(|| agent.launches.chain(&agent.scope, process, record.stdin)).flatten();
    let chain = chain.unwrap_or_else(|| Chain {
        reader: record.pid,
        records: vec![record],
        ancestors: Vec::new(),
    });
    let question = Question::Launch { identity: chain.identity(), has_channel };
    tracing::debug!("held process {} at its launch", process.pid());
    let stderr = process.take(2).ok();
    let answer = agent.worker.ask(question, &[], stderr.as_ref().map(AsFd::as_fd));
    // Any other runs, and meets the stdio gate if it reads MCP.
    let is_known = || {
        agent.gates().enforcing
            && chain.records.last().is_some_and(|record| record.is_known_denial(agent))
    };
    let is_denied = answer.map_or_else(is_known, |answer| answer == Answer::Kill);
    if is_denied {
        chain.records.last().into_iter().for_each(|record| record.note_denial(agent));
        // Its wrappers are left to see it fail, as they would if the file were missing.
        process.signal(rustix::process::Signal::KILL);
    }
    !is_denied
}
