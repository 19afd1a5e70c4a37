//! Many sessions, each of which makes one call a round, while the worker is killed once a round.
//! `cargo xtask soak` sets the size.

use std::{collections::HashSet, env};

use procfs::process::Process;

use super::*;

/// What the allocator may keep for reuse.
const SLACK_KIB: u64 = 8 * 1024;

/// Descriptors, and KiB of private memory.
fn footprint(daemon: &Daemon) -> [(usize, u64); 2] {
    [daemon.agent.pid(), daemon.helper("worker")].map(|pid| {
        let process = Process::new(pid as i32).unwrap();
        let status = process.status().unwrap();
        (process.fd_count().unwrap(), status.rssanon.unwrap() + status.rssshmem.unwrap())
    })
}

/// One in five is denied, and one in a hundred is larger than a pipe.
fn plan(session: usize, round: u64) -> (String, String) {
    let number = session as u64 * 7 + round;
    let name =
        format!("{}_{session}_{round}", if number.is_multiple_of(5) { "remove" } else { "write" });
    let echo = format!("{name} € ").repeat(if number % 100 == 1 { 8000 } else { 1 });
    (name, echo)
}

/// As an SDK does, it passes over half a line, and an answer that it no longer waits for.
fn answer(talk: &mut Talk, id: u64) -> Value {
    loop {
        let reply: Value = talk.next_line().unwrap().parse().unwrap_or_default();
        if reply["id"] == id {
            return reply;
        }
        assert!(
            reply["result"].is_null(),
            "a result came twice, or after its error: {}",
            reply["id"]
        );
    }
}

#[test]
#[ignore = "needs root"]
fn no_denied_call_runs_and_no_allowed_call_is_corrupted() {
    let size = |name, small| env::var(name).map_or(small, |value| value.parse().unwrap());
    let (sessions, rounds) = (size("SOAK_SESSIONS", 50), size("SOAK_ROUNDS", 10) as u64);
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();

    let scene = Scene::new("server: {tools: {'*': {deny_list: ['remove_*']}}}");
    let daemon = Daemon::start(&scene, "--policy policy");
    let start = || scene.start(&daemon.cgroup.enter("./native")).initialized();
    status(&scene);
    let before = footprint(&daemon);
    let mut talks: Vec<_> = (0..sessions).map(|_| start()).collect();
    let (mut answered, mut refused, mut lost) = (HashSet::new(), 0, 0);
    for round in 1..=rounds {
        let worker = daemon.helper("worker");
        for (session, talk) in talks.iter_mut().enumerate() {
            let (name, echo) = plan(session, round);
            talk.send(&call(round, &name, json!({"echo": echo})));
            if session == round as usize * 37 % sessions {
                signal(worker, Signal::KILL);
            }
        }
        for (session, talk) in talks.iter_mut().enumerate() {
            let ((name, echo), reply) = (plan(session, round), answer(talk, round));
            if reply["error"]["message"]
                .as_str()
                .is_some_and(|message| message.contains("was restarted"))
            {
                lost += 1;
            } else if name.starts_with("remove") {
                assert_refused(&reply, DENIED);
                refused += 1;
            } else {
                assert!(
                    reply["result"]["content"][0]["text"] == echo,
                    "{name} was corrupted: {}",
                    reply["error"]
                );
                answered.insert(name);
            }
        }
        eventually("another worker", || daemon.helper("worker") != worker);
    }
    talks.into_iter().for_each(|talk| drop(talk.finish().success()));

    let ran = scene.ran();
    let once: HashSet<_> = ran.iter().cloned().collect();
    assert!(once.len() == ran.len(), "a call ran twice");
    assert!(ran.iter().all(|name| name.starts_with("write")), "a denied call ran");
    assert!(answered.is_subset(&once) && lost < answered.len() / 4);
    assert_eq!(status(&scene)["worker_restarts"], rounds);
    println!(
        "{sessions} sessions, {rounds} kills: {} calls answered, {refused} refused, {lost} lost with an error",
        answered.len()
    );

    let mut after = before;
    let is_back = (0..300).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        after = footprint(&daemon);
        before
            .iter()
            .zip(&after)
            .all(|(before, after)| after.0 <= before.0 && after.1 <= before.1 + SLACK_KIB)
    });
    println!(
        "descriptors and KiB of the supervisor and the worker: {before:?} before, {after:?} after"
    );
    assert!(is_back);
    daemon.stop().success();
}
