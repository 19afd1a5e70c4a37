//! The agent's own processes: their privilege, and what is left when they end.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "needs root"]
fn exec_is_its_command_and_leaves_nothing() {
    let scene = Scene::new("{}");
    let mut talk = scene.start(&exec(
        "sh -c 'cat /proc/self/cgroup; sleep 600 >&- & echo $! > pid; cat >&2; exit 42'",
    ));
    talk.send("hello");
    let finished = talk.finish();
    assert_eq!((finished.status, &*finished.stderr), (42, "hello\n"));
    assert!(
        finished.stdout.contains("mcpward-exec-") && !Cgroup::folder(&finished.stdout).exists()
    );
    assert_eq!(state(scene.read("pid").trim().parse().unwrap()), None);

    scene.run(&exec("no-such-program")).assert_failed(127, "cannot run \"no-such-program\"");
    scene.run(&exec("./policy")).assert_failed(126, "Permission denied");
}

#[test]
#[ignore = "needs root"]
fn exec_forwards_signals() {
    let scene = Scene::new("{}");
    let mut talk =
        scene.start(&exec("sh -c 'trap \"exit 9\" TERM; echo up; while :; do sleep 0.1; done'"));
    talk.next_line();
    signal(talk.pid(), Signal::TERM);
    assert_eq!(talk.wait().status, 9);
}

#[test]
#[ignore = "needs root"]
fn under_sudo_the_command_and_the_events_are_the_invoking_users() {
    let scene = Scene::new("{}");
    let line = format!(
        "env SUDO_UID=54321 SUDO_GID=54322 {}",
        exec("sh -c 'id -u; id -G; cat events.jsonl; grep CapEff /proc/self/status'")
    );
    assert_eq!(scene.run(&line).success(), "54321\n54322\nCapEff:\t0000000000000000\n");
}

#[test]
#[ignore = "needs root"]
fn missing_privilege_is_named() {
    let scene = Scene::new("{}");
    fs::copy(AGENT, scene.path("agent")).unwrap();
    scene
        .run("setpriv --reuid 54321 --regid 54321 --clear-groups ./agent exec -- true")
        .assert_failed(1, "run it as root");
    let finished = scene.run("setpriv --bounding-set -sys_ptrace mcpward exec -- true");
    finished.assert_failed(1, "CAP_SYS_PTRACE");
    assert!(!finished.stderr.contains("CAP_SYS_ADMIN"));
    scene
        .run("unshare --pid --fork --mount-proc mcpward exec -- true")
        .assert_failed(1, "PID namespace");
    scene
        .run(&format!(
            "unshare --mount sh -c 'mount -t tmpfs none /sys/kernel/btf && {}'",
            exec("true")
        ))
        .assert_failed(1, "CONFIG_DEBUG_INFO_BTF");
}

#[test]
#[ignore = "needs root"]
fn the_worker_has_no_privilege() {
    let scene = Scene::new("");
    let daemon = Daemon::start(&scene, "");
    let status =
        procfs::process::Process::new(daemon.helper("worker") as i32).unwrap().status().unwrap();
    assert!(
        ![status.ruid, status.euid, status.suid, status.egid].contains(&0)
            && status.groups.is_empty()
    );
    assert_eq!((status.capeff, status.capprm, status.nonewprivs), (0, 0, Some(1)));

    // Without a policy it observes.
    let mut talk = scene.start(&daemon.cgroup.enter("./native")).initialized();
    assert!(talk.ask(&call(1, "run", json!({"command": "rm -rf /"})))["result"].is_object());
    talk.finish();
    daemon.stop().success();
    assert_eq!(scene.violations()[0]["severity_text"], "WARN");
}

#[test]
#[ignore = "needs root"]
fn a_reload_changes_which_launches_are_held() {
    let scene = Scene::new("{}");
    let daemon = Daemon::start(&scene, "--policy policy");
    let launch = || scene.run(&daemon.cgroup.enter("./native")).status;
    assert_eq!(launch(), 0);
    daemon.reload(&scene, "stdio: {deny_list: [{command: native}]}");
    eventually("a kill", || launch() == 137);
    daemon.reload(&scene, "{}");
    assert_eq!(launch(), 0);
}

#[test]
#[ignore = "needs root"]
fn a_reader_that_someone_resumes_is_killed() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    // Its first launch is held too.
    scene.run(&daemon.cgroup.enter("./native")).success();
    signal(daemon.agent.pid(), Signal::STOP);
    let mut talk = scene.start(&daemon.cgroup.enter("./native"));
    talk.send(&initialize());
    eventually("the hold", || state(talk.pid()) == Some('T'));
    signal(talk.pid(), Signal::CONT);
    talk.receive();
    signal(daemon.agent.pid(), Signal::CONT);
    talk.wait().assert_failed(137, "something resumed it");
}

#[test]
#[ignore = "needs root"]
fn a_command_does_not_outlive_its_enforcing_agent() {
    let scene = Scene::new(DENY_REMOVE);
    let mut talk = scene.start(&exec("sh -c 'grep ^0:: /proc/self/cgroup; sleep 600'"));
    let cgroup = Cgroup::folder(&talk.next_line().unwrap());
    signal(talk.pid(), Signal::KILL);
    eventually("the cgroup's removal", || !cgroup.exists());
}
