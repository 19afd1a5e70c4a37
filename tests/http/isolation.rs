//! Through the agent, nobody reaches what they could not reach without it.

use std::{fs, net::TcpStream};

use super::*;

#[test]
#[ignore = "needs root"]
fn a_client_in_its_own_namespace_is_enforced_across_a_link() {
    let scene = Scene::new(DENY_REMOVE);
    let (near, far) = (Namespace::new(&scene), Namespace::new(&scene));
    scene
        .run(
            &near
                .enter(&format!("ip link add eth0 type veth peer name eth0 netns {}", far.0.pid())),
        )
        .success();
    for (side, host) in [(&near, 1), (&far, 2)] {
        scene
            .run(&side.enter(&format!(
                "sh -c 'ip address add 10.9.0.{host}/24 dev eth0 && ip link set eth0 up'"
            )))
            .success();
    }
    let server = scene.listen(&far.enter("python http_server.py @10.9.0.2"));
    for client in ["python driver.py legacy", "node driver.js auto"] {
        assert_enforced(
            &scene,
            &exec(&near.enter("")),
            client,
            &format!("http://10.9.0.2:{}/odd/path", server.port),
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_client_in_a_namespace_cannot_reach_the_hosts_listener() {
    let scene = Scene::new(DENY_REMOVE);
    let (namespace, daemon) = (Namespace::new(&scene), Daemon::start(&scene, "--policy policy"));
    let (private, own) = (
        scene.listen("node odd_server.js http"),
        scene.listen(&namespace.enter("python http_server.py stateless json")),
    );
    let post = |line: &str| scene.run(&daemon.cgroup.enter(line));
    // The same user has made this address a known endpoint, in the host's namespace.
    post(&curl(&private.url("/x"), &allowed_call())).success();
    assert_eq!(scene.ran(), ["write_file"]);

    post(&namespace.enter(&curl(&private.url("/x"), &allowed_call())))
        .assert_failed(7, "Couldn't connect");
    let through_its_own =
        curl(&own.url("/odd/path"), &call(1, "queue_command", json!({"command": "date"})));
    for claim in [
        format!("-H host:127.0.0.1:{}", private.port),
        format!("--request-target {}", private.url("/odd/path")),
    ] {
        post(&namespace.enter(&format!("{through_its_own} {claim}"))).success();
    }
    let ran = scene.ran();
    assert!(
        ran.contains(&"queue_command".into()) && !ran.contains(&"write_file".into()),
        "{ran:?}"
    );
}

#[test]
#[ignore = "needs root"]
fn the_relay_has_no_port_to_connect_to() {
    let scene = Scene::new(DENY_REMOVE);
    let (server, daemon) =
        (scene.listen("node odd_server.js http"), Daemon::start(&scene, "--policy policy"));
    scene.run(&daemon.cgroup.enter(&curl(&server.url("/x"), &allowed_call()))).success();
    let mut held = scene.start(
        &daemon
            .cgroup
            .enter(&format!("{} -N", curl(&server.url("/x?events=held"), &allowed_call()))),
    );
    held.next_line();
    scene.ran();
    assert!(!scene.run("ss -Hltnp").success().contains(&format!("pid={},", daemon.agent.pid())));
    let address = format!("127.0.0.1:{}", mcpward_common::flow::RELAY_PORT);
    assert!(TcpStream::connect(&address).is_err());
    let inside = format!(
        "{} -H host:127.0.0.1:{}",
        curl(&format!("http://{address}/x"), &allowed_call()),
        server.port
    );
    assert!(!scene.run(&daemon.cgroup.enter(&inside)).stdout.contains("done"));
    assert!(scene.ran().is_empty());
}

#[test]
#[ignore = "needs root"]
fn the_upstream_socket_is_the_callers_in_user_and_cgroup() {
    let scene = Scene::new(DENY_REMOVE);
    let (server, daemon) =
        (scene.listen("node odd_server.js http"), Daemon::start(&scene, "--policy policy"));
    let below = Cgroup::at(daemon.cgroup.0.join("below"));
    let post = format!(
        "setpriv --reuid 54321 --regid 54321 --clear-groups {} -N",
        curl(&server.url("/x?events=held"), &allowed_call())
    );
    // Through the first-send gate, and then through the connect gate.
    for _ in 0..2 {
        let mut client = scene.start(&below.enter(&post));
        client.next_line().unwrap();
        let sockets =
            scene.run(&format!("ss -Htnpe state established dport = :{}", server.port)).success();
        let name = fs::read_to_string(format!("/proc/{}/cgroup", client.pid())).unwrap();
        let name = name.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
        let ours = sockets
            .lines()
            .find(|line| line.contains(&format!("pid={},", daemon.helper("worker"))));
        assert!(
            ours.is_some_and(
                |line| line.contains("uid:54321") && line.contains(&format!("cgroup:{name} "))
            ),
            "{sockets}"
        );
    }
}
