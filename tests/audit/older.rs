//! Servers that were running before the agent, or before it enforced.

use super::*;

const TWO_LISTS: &str =
    "server: {tools: {FileServer: {deny_list: [remove_file]}, Other: {deny_list: [write_file]}}}";

fn write_file(id: u64) -> String {
    call(id, "write_file", json!({"filename": "a.txt", "content": ""}))
}

fn remove_file(id: u64) -> String {
    call(id, "remove_file", json!({"filename": "a.txt"}))
}

/// Each is past its handshake.
fn older(scene: &Scene, cgroup: &Cgroup) -> Vec<Talk> {
    let command = |line| scene.command(&cgroup.enter(line));
    let servers = [
        Talk::start(command("python server.py")),
        Talk::over_sockets(command("python server.py sockets"), 2),
        Talk::over_sockets(command("node server.js"), 2),
        Talk::start(command("sh -c '/usr/bin/python3 bare_server.py moved; true'")),
    ];
    let servers = servers.map(Talk::initialized).into();
    scene.ran();
    servers
}

#[test]
#[ignore = "needs root"]
fn they_are_observed() {
    let (scene, cgroup) = (Scene::new(DENY_REMOVE), Cgroup::new());
    let mut servers = older(&scene, &cgroup);
    let agent = Daemon::on(cgroup, &scene, "--policy policy --observe");
    for server in &mut servers {
        server.ask(&write_file(1));
        assert!(server.ask(&remove_file(2))["result"].is_object());
    }
    eventually("every call's event", || scene.calls().len() == 8);
    assert_eq!(column(&scene.violations(), "policy.check"), [DENIED; 4]);
    let listed = scene.servers();
    assert_eq!(listed.len(), 4);
    assert!(
        listed
            .iter()
            .any(|server| server["command"] == "python" && server["args"] == json!(["server.py"])),
        "{listed:#?}"
    );
    drop((servers, agent));
}

#[test]
#[ignore = "needs root"]
fn they_are_spliced_at_the_next_message_and_entries_match_them() {
    let entries = "[{command: python, args: server.py}, {command: python, args: server.py sockets}, {command: node}, {command: sh}]";
    let policy = format!(
        "server: {{tools: {{FileServer: {{deny_list: [remove_file]}}}}}}\nstdio: {{deny_stdio: true, exception_list: {entries}}}"
    );
    let (scene, cgroup) = (Scene::new(&policy), Cgroup::new());
    let mut servers = older(&scene, &cgroup);
    let mut unlisted = scene.start(&cgroup.enter(BARE)).initialized();
    let halved = write_file(1);
    servers.iter_mut().for_each(|server| server.write(&halved[..halved.len() - 5]));
    eventually("that the halves are read", || servers.iter().all(Talk::has_read_all));
    scene.ran();
    let agent = Daemon::on(cgroup, &scene, "--policy policy");
    for server in &mut servers {
        assert!(server.ask(&halved[halved.len() - 5..])["result"].is_object());
        assert_refused(&server.ask(&remove_file(2)), DENIED);
        assert!(server.ask(&write_file(3))["result"].is_object());
    }
    assert_refused(&unlisted.ask(&write_file(1)), "deny_stdio");
    assert_eq!(scene.ran(), ["write_file"; 8]);
    drop((servers, unlisted, agent));
}

#[test]
#[ignore = "needs root"]
fn an_idle_one_is_listed_if_its_package_or_its_command_is_known() {
    let (scene, cgroup) = (Scene::new("{}"), Cgroup::new());
    let package = "@modelcontextprotocol/server-everything";
    let packaged =
        scene.start(&cgroup.enter(&format!("npx --offline --no {package}"))).initialized();
    let reader = scene.start(&cgroup.enter("/usr/bin/python3 -c 'input()'"));
    let agent = Daemon::on(cgroup, &scene, "--policy policy");
    eventually("its entry", || !scene.servers().is_empty());
    assert_eq!(scene.only_server()["package"], package);
    drop((packaged, reader, agent));
}

#[test]
#[ignore = "needs root"]
fn a_session_goes_from_the_tap_to_the_relay_and_keeps_its_name() {
    let scene = Scene::new(&format!("mode: shadow\n{TWO_LISTS}"));
    let agent = Daemon::start(&scene, "--policy policy");
    let mut server = scene.start(&agent.cgroup.enter("python server.py")).initialized();
    let mut denied = scene.start(&agent.cgroup.enter(&format!("{BARE} stubborn"))).initialized();
    assert!(server.ask(&remove_file(1))["result"].is_object());
    let halved = write_file(2);
    server.write(&halved[..30]);
    eventually("that the half is read", || server.has_read_all());
    scene.ran();

    agent.reload(
        &scene,
        &format!("{TWO_LISTS}\nstdio: {{deny_list: [{{command: /usr/bin/python3}}]}}"),
    );
    assert!(server.ask(&halved[30..])["result"].is_object());
    assert_refused(&server.ask(&remove_file(3)), DENIED);
    assert!(server.ask(&write_file(4))["result"].is_object());
    assert_eq!(scene.ran(), ["write_file", "write_file"]);
    assert_eq!(denied.next_line(), None);
    denied.await_stderr("rule deny_list");
    server.finish().success();
    agent.stop().success();
    assert_eq!(scene.events_named("mcp_client_connect").len(), 2);
    let mut states: Vec<_> =
        scene.servers().iter().map(|server| text(&server["coverage"]).to_owned()).collect();
    states.sort();
    assert_eq!(states, ["blocked", "enforced"]);
}

#[test]
#[ignore = "needs root"]
fn a_line_that_the_tap_saw_begin_is_judged_if_all_of_it_comes_later() {
    let scene = Scene::new(&format!("mode: shadow\n{TWO_LISTS}"));
    let agent = Daemon::start(&scene, "--policy policy");
    let mut server = scene.start(&agent.cgroup.enter("python server.py")).initialized();
    server.ask(&write_file(1));
    server.write(" ");
    eventually("that the blank is read", || server.has_read_all());
    scene.ran();
    agent.reload(&scene, TWO_LISTS);
    assert_refused(&server.ask(&remove_file(2)), DENIED);
    assert!(scene.ran().is_empty());
}

#[test]
#[ignore = "needs root"]
fn a_refusal_waits_for_the_end_of_a_line_that_the_tap_saw_begin() {
    let scene = Scene::new(&format!("mode: shadow\n{TWO_LISTS}"));
    let agent = Daemon::start(&scene, "--policy policy");
    let mut server = scene.start(&agent.cgroup.enter(BARE)).initialized();
    // It writes the rest once it has been spliced.
    server.send(&call(1, "halve", json!({})));
    eventually("the first half", || scene.read("ran.log").contains("halved"));
    agent.reload(&scene, TWO_LISTS);
    server.send(&remove_file(2));
    assert_eq!(server.receive()["id"], 1);
    assert_refused(&server.receive(), DENIED);
}

#[test]
#[ignore = "needs root"]
fn a_tapped_server_that_is_called_just_after_its_denial_is_killed() {
    let scene = Scene::new("{}");
    let agent = Daemon::start(&scene, "--policy policy");
    let mut server = scene.start(&agent.cgroup.enter(&format!("{BARE} stubborn"))).initialized();
    eventually("its entry", || !scene.servers().is_empty());
    scene.ran();
    agent.reload(&scene, "stdio: {deny_stdio: true}");
    server.send(&write_file(1));
    eventually("its end", || state(server.pid()).is_none());
    assert!(scene.ran().is_empty());
}

#[test]
#[ignore = "needs root"]
fn an_older_https_connection_is_observed() {
    let (scene, cgroup) = (Scene::new(DENY_REMOVE).with_certificates(), Cgroup::new());
    let server = scene.listen("node odd_server.js tls");
    let program = format!(
        "import http.client, sys\nc = http.client.HTTPSConnection('localhost', {})\nfor line in sys.stdin:\n c.request('POST', '/mcp', sys.argv[1], {{'content-type': 'application/json'}}); print(c.getresponse().read().decode(), flush=True)",
        server.port
    );
    let mut client = scene.start(&cgroup.enter(&format!(
        "/usr/bin/python3 -c {} {}",
        quote(&program),
        quote(&remove_file(1))
    )));
    client.ask("go");
    let agent = Daemon::on(cgroup, &scene, "--policy policy --observe");
    client.ask("go");
    eventually("the call's event", || !scene.calls().is_empty());
    assert_eq!(column(&scene.violations(), "url.full"), [server.https("/mcp")]);
    drop((client, agent));
}
