//! Programs that are not known to trust the CA are never terminated.

use super::*;

fn post(url: &str, tool: &str) -> String {
    curl(url, &call(1, tool, json!({})))
}

#[test]
#[ignore = "needs root"]
fn a_readable_programs_first_request_waits_for_its_verdict() {
    let host = Host::new(REMOVE);
    let server = host.scene.listen("node odd_server.js tls");
    let url = server.https("/x");
    for version in ["--http1.1", "--http2"] {
        let denied = host.run(&format!("{} {version}", post(&url, "remove_file")));
        assert!(denied.status != 0, "{denied:?}");
        let allowed = host.run(&format!("{} {version} -v", post(&url, "write_file")));
        assert!(
            allowed.stdout.contains("done") && allowed.stderr.contains("the server's own CA"),
            "{allowed:?}"
        );
        assert_eq!(host.scene.ran(), ["write_file"]);
    }
    host.server(&url, "gated");
    assert_eq!(host.event(DENIED)["severity_text"], "ERROR");
}

#[test]
#[ignore = "needs root"]
fn fifty_first_requests_at_once_and_a_sender_that_does_not_wait() {
    let host = Host::new(REMOVE);
    let server = host.scene.listen("node odd_server.js tls");
    let hasty = r#"
import socket, ssl, sys
body = sys.argv[2]
tls = ssl.create_default_context().wrap_socket(socket.create_connection(("localhost", sys.argv[1])), server_hostname="localhost")
tls.sendall(f"POST /x HTTP/1.1\r\nHost: localhost:{sys.argv[1]}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
tls.close()
"#;
    let lines = [
        post(&server.https("/x"), "write_file"),
        post(&server.https("/x"), "remove_file"),
        format!("/usr/bin/python3 - {} {}", server.port, quote(&call(1, "remove_file", json!({})))),
    ];
    let mut started: Vec<_> = (0..51).map(|index| host.start(&lines[index % 3])).collect();
    started.iter_mut().skip(2).step_by(3).for_each(|python| python.write(hasty));
    started.into_iter().for_each(|client| drop(client.finish()));
    // TCP offers what a closed socket had left once more in this time.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(host.scene.ran(), ["write_file"; 17]);
}

#[test]
#[ignore = "needs root"]
fn a_rule_on_stdio_alone_leaves_https_as_it_is() {
    let host = Host::new(DENY_STDIO);
    let server = host.scene.listen("python http_server.py tls");
    for _ in 0..2 {
        let finished =
            host.run(&driven("node driver.js old", json!([["tools"]]), &server.https("/odd/path")));
        assert!(finished.json_lines()[0]["tools"].is_array(), "{finished:?}");
    }
    host.server(&server.https("/odd/path"), "observed");
}

#[test]
#[ignore = "needs root"]
fn a_client_older_than_the_agent_is_gated_or_else_under_host_rules() {
    let (scene, cgroup) = (Scene::new(REMOVE).with_certificates(), Cgroup::new());
    let server = scene.listen("python http_server.py tls");
    let steps = json!([["tools"], ["wait", "go"], ["call", "remove_file", {"filename": "a"}]]);
    let url = server.https("/odd/path");
    let [mut readable, mut unreadable] =
        [driven("node driver.js old", steps.clone(), &url), on_bun(steps, &url)].map(|line| {
            scene.start(&cgroup.enter(&format!(
                "{OWN_TRUST} {}",
                line.replace("go", if line.contains("bun") { "later" } else { "go" })
            )))
        });
    assert!(readable.receive()["tools"].is_array() && unreadable.receive()["tools"].is_array());
    let host = Host::on(cgroup, scene);

    host.scene.write("go", "");
    let finished = readable.finish();
    assert!(
        finished.json_lines()[0]["tools"].is_array() && finished.stderr.contains(DENIED),
        "{finished:?}"
    );
    host.row("clients", |row| {
        row["runtime"] == "bun"
            && row["coverage"] == "opaque"
            && text(&row["reason"]).contains("restarted")
    });
    host.run(&on_bun(json!([]), &url)).success();
    host.row("clients", |row| {
        row["coverage"] == "enforced" && row["to_restart"] == json!([unreadable.pid()])
    });
    host.reload(BLOCK_ALL);
    host.scene.write("later", "");
    let finished = unreadable.finish();
    assert!(finished.json_lines().iter().all(|reply| reply["error"].is_object()), "{finished:?}");
    assert_eq!(host.scene.ran(), [""; 0]);
}
