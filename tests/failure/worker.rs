//! The worker's death, and its confinement.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use procfs::net::TcpState;

use super::*;

fn kill_when_idle(daemon: &Daemon) {
    await_idle(daemon.helper("worker"));
    daemon.kill_worker();
}

#[test]
#[ignore = "needs root"]
fn sessions_outlive_it_and_stay_judged() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    let start = |sockets| Talk::over_sockets(scene.command(&daemon.cgroup.enter(BARE)), sockets);
    let mut talks =
        [scene.start(&daemon.cgroup.enter("./native")), start(1), start(2)].map(Talk::initialized);
    for round in 1..=3 {
        talks.iter_mut().for_each(|talk| assert_enforced(&scene, talk, round * 10));
        eventually("the events", || scene.violations().len() as u64 == round * 3);
        kill_when_idle(&daemon);
    }
    for mut talk in talks {
        assert_enforced(&scene, &mut talk, 100);
        talk.finish().success();
    }
    assert_enforced(&scene, &mut scene.start(&daemon.cgroup.enter(BARE)).initialized(), 1);
    assert_eq!(status(&scene)["worker_restarts"], 3);
    daemon.stop().success();
    assert_eq!(
        (gaps(&scene, "worker").len(), scene.events_named("mcp_client_connect").len()),
        (3, 4)
    );
}

#[test]
#[ignore = "needs root"]
fn sdk_clients_do_not_notice() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    for (client, server) in
        [("python driver.py auto", "node server.js"), ("node driver.js old", "python server.py")]
    {
        let _ = std::fs::remove_file(scene.path("go"));
        let steps = json!([["tools"], ["wait", "go"], ["call", "remove_file", {"filename": "policy"}], ["call", "write_file", {"filename": "a", "content": "b"}]]);
        let mut talk = scene.start(&daemon.cgroup.enter(&driven(client, steps, server)));
        talk.receive();
        kill_when_idle(&daemon);
        scene.write("go", "");
        let replies = talk.finish().json_lines();
        assert_refused(&replies[replies.len() - 2], DENIED);
        assert_eq!(replies[replies.len() - 1]["content"][0]["text"], "wrote a");
        assert!(!scene.ran().contains(&"remove_file".into()));
    }
}

#[test]
#[ignore = "needs root"]
fn half_a_request_is_judged_whole_and_an_answer_from_before_is_judged_too() {
    let scene = Scene::new(&DENY_REMOVE.replacen(
        '{',
        r#"{"forbidden_tool_response_patterns": ["xxxx"], "#,
        1,
    ));
    let daemon = Daemon::start(&scene, "--policy policy");
    let mut talk = scene.start(&daemon.cgroup.enter(BARE)).initialized();
    assert_enforced(&scene, &mut talk, 1);
    freeze(talk.pid());
    let denied = call(4, "remove_file", json!({}));
    talk.write(format!("{}\n{}", call(3, "write_file", json!({"size": 9})), &denied[..40]));
    eventually("the read", || rustix::io::ioctl_fionread(talk.input()) == Ok(0));
    kill_when_idle(&daemon);
    assert_refused(&talk.ask(&denied[40..]), DENIED);
    signal(talk.pid(), Signal::CONT);
    let late = talk.receive();
    assert!(late["id"] == 3 && late["error"]["code"] == -32000, "{late}");
    assert_eq!(scene.ran(), ["write_file"]);
}

#[test]
#[ignore = "needs root"]
fn a_request_that_was_half_delivered_gets_an_error_and_never_runs() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    let mut talk = scene.start(&daemon.cgroup.enter(BARE)).initialized();
    assert_enforced(&scene, &mut talk, 1);
    freeze(talk.pid());
    writeln!(talk.input(), "{}", call(3, "large", json!({"text": "a ".repeat(2 << 20)}))).unwrap();
    eventually("the read", || rustix::io::ioctl_fionread(talk.input()) == Ok(0));
    kill_when_idle(&daemon);
    let lost = talk.receive();
    assert!(lost["id"] == 3 && text(&lost["error"]["message"]).contains("restarted"), "{lost}");
    signal(talk.pid(), Signal::CONT);
    assert_enforced(&scene, &mut talk, 4);
}

#[test]
#[ignore = "needs root"]
fn a_call_that_waited_for_a_person_gets_an_error() {
    let scene =
        Scene::new("connectors: [{id: mcp, actions: {write_file: {effect: require_approval}}}]");
    let daemon = Daemon::start(&scene, "--policy policy");
    let mut talk = scene.start(&daemon.cgroup.enter("./native")).initialized();
    talk.send(&call(1, "write_file", json!({})));
    eventually("the wait", || !scene.events_named("mcp_approval").is_empty());
    kill_when_idle(&daemon);
    assert!(text(&talk.receive()["error"]["message"]).contains("it did not run"));
    talk.finish();
    assert!(scene.ran().is_empty());
}

#[test]
#[ignore = "needs root"]
fn the_next_one_has_the_last_good_policy_and_judges_http() {
    let scene = Scene::new("{}");
    let (daemon, server) =
        (Daemon::start(&scene, "--policy policy"), scene.listen("node odd_server.js http"));
    daemon.reload(&scene, DENY_REMOVE);
    scene.write("policy", "no_such_key: 1");
    daemon.agent.await_stderr("the last good policy stays");
    daemon.kill_worker();
    let post = |tool| {
        scene
            .run(&daemon.cgroup.enter(&curl(&server.url("/mcp"), &call(1, tool, json!({})))))
            .json_lines()
    };
    assert_refused(&post("remove_file")[0], DENIED);
    assert!(post("write_file")[0]["result"].is_object());
    eventually("the error's return", || status(&scene)["policy_error"].is_string());
}

#[test]
#[ignore = "needs root"]
fn a_socket_that_it_asked_for_goes_to_no_client_of_the_next() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    let post = |server: &TcpListener| {
        let url = format!("http://{}/mcp", server.local_addr().unwrap());
        scene.start(&daemon.cgroup.enter(&curl(&url, &call(1, "write_file", json!({})))))
    };
    let is_dialled = |server: &TcpListener| {
        procfs::net::tcp().unwrap().iter().any(|socket| {
            (socket.remote_address, &socket.state)
                == (server.local_addr().unwrap(), &TcpState::SynSent)
        })
    };
    // Each becomes known, and then has a full backlog, so that a dial waits.
    let servers = [(); 2].map(|()| {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = post(&server);
        let (mut accepted, _) = server.accept().unwrap();
        assert!(accepted.read(&mut [0; 4096]).unwrap() > 0);
        accepted.write_all(b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n").unwrap();
        client.finish().success();
        rustix::net::listen(&server, 0).unwrap();
        (TcpStream::connect(server.local_addr().unwrap()).unwrap(), server)
    });
    let _clients = servers.each_ref().map(|(_, server)| {
        daemon.kill_worker();
        let client = post(server);
        eventually("a dial", || is_dialled(server));
        client
    });
    let (_, first) = &servers[0];
    first.accept().unwrap();
    eventually("the dial's end", || !is_dialled(first));
    first.set_nonblocking(true).unwrap();
    // On a slow machine the dial may have timed out.
    let mut request = [0; 4096];
    let length = first.accept().map_or(0, |(mut stream, _)| stream.read(&mut request).unwrap());
    let second = servers[1].1.local_addr().unwrap().to_string();
    assert!(
        !String::from_utf8_lossy(&request[..length]).contains(&second),
        "the first server got the second's request"
    );
}

#[test]
#[ignore = "needs root"]
fn one_that_hangs_is_replaced() {
    let scene = Scene::new(RULES);
    let daemon = Daemon::start(&scene, "--policy policy");
    let mut talk = scene.start(&daemon.cgroup.enter("./native")).initialized();
    assert_enforced(&scene, &mut talk, 1);
    await_idle(daemon.helper("worker"));
    freeze(daemon.helper("worker"));
    assert_eq!(scene.run(&daemon.cgroup.enter("date")).status, 137);
    assert_enforced(&scene, &mut talk, 3);
    daemon.agent.await_stderr("the worker does not answer");
}

#[test]
#[ignore = "needs root"]
fn every_thread_of_it_is_confined() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    let filters = |task: &str| {
        let status = std::fs::read_to_string(format!("{task}/status")).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("Seccomp_filters:")?.trim().parse::<u32>().ok())
            .unwrap()
    };
    for task in std::fs::read_dir(format!("/proc/{}/task", daemon.helper("worker"))).unwrap() {
        assert_eq!(filters(task.unwrap().path().to_str().unwrap()), filters("/proc/self") + 1);
    }
    assert!(status(&scene)["confinement"].as_array().unwrap().contains(&json!("seccomp")));
}

#[test]
#[ignore = "needs root"]
fn an_approved_call_is_never_said_not_to_have_run() {
    let scene = Scene::new(
        "connectors: [{id: mcp, actions: {large: {effect: require_approval}, write_file: {effect: allow}}}]",
    );
    let daemon = Daemon::start(&scene, "--policy policy");
    let mut talk = scene.start(&daemon.cgroup.enter(BARE)).initialized();
    freeze(talk.pid());
    talk.send(&call(1, "large", json!({"text": "a ".repeat(1 << 20)})));
    eventually("the wait", || !scene.events_named("mcp_approval").is_empty());
    let id = scene.events_named("mcp_approval")[0]["attributes"]["approval.id"].clone();
    scene.run(&format!("env SUDO_UID=1 mcpward approve {} --state-dir state", text(&id))).success();
    eventually("the start of its delivery", || {
        rustix::io::ioctl_fionread(
            std::fs::File::open(format!("/proc/{}/fd/0", talk.pid())).unwrap(),
        )
        .unwrap()
            > 100_000
    });
    kill_when_idle(&daemon);
    assert!(text(&talk.receive()["error"]["message"]).contains("may or may not have run"));
    signal(talk.pid(), Signal::CONT);
    assert!(talk.ask(&call(2, "write_file", json!({})))["result"].is_object());
}

#[test]
#[ignore = "needs root"]
fn a_stream_that_was_spliced_and_is_not_mcp_loses_no_byte() {
    let scene = Scene::new(DENY_REMOVE);
    let daemon = Daemon::start(&scene, "--policy policy");
    let mut talk = scene.start(&daemon.cgroup.enter(
        "/usr/bin/python3 -c 'import sys; open(\"copy\", \"wb\").write(sys.stdin.buffer.read())'",
    ));
    let pipe = |talk: &Talk| std::fs::read_link(format!("/proc/{}/fd/0", talk.pid())).unwrap();
    let (original, start) = (pipe(&talk), "{\"id\": 1, ");
    talk.write(start);
    eventually("the splice", || pipe(&talk) != original);
    let rest: String = (0..200_000)
        .map(|id| format!("\"a\": 0}}\n{{\"id\": {id}, "))
        .chain(["\n".into()])
        .collect();
    eventually("its release", || state(talk.pid()) == Some('S'));
    freeze(talk.pid());
    let (mut input, bytes) = (talk.input(), rest.clone());
    let writer = std::thread::spawn(move || input.write_all(bytes.as_bytes()).unwrap());
    eventually("a full pipe", || {
        rustix::io::ioctl_fionread(
            std::fs::File::open(format!("/proc/{}/fd/0", talk.pid())).unwrap(),
        )
        .unwrap()
            > 900_000
    });
    kill_when_idle(&daemon);
    signal(talk.pid(), Signal::CONT);
    writer.join().unwrap();
    assert_eq!(talk.finish().success(), "");
    assert!(scene.read("copy") == start.to_owned() + &rest);
}
