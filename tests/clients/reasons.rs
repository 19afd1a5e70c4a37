//! The person at the client learns why.

use super::*;

#[test]
#[ignore = "needs root"]
fn a_blocked_stdio_server_gives_its_reason_every_time() {
    let host = Host::new(BLOCK_ALL);
    for client in [
        "node driver.js old",
        "node driver.js auto",
        "python driver.py auto",
        &format!("{} driver.js old", bun()),
    ] {
        let reply = host.run(&driven(client, both_calls(), BARE)).json_lines().remove(0);
        assert!(
            text(&reply["error"]["message"]).contains("Ask the platform team"),
            "{client}: {reply}"
        );
    }
    assert_eq!(host.scene.ran(), ["started"]);
}

#[test]
#[ignore = "needs root"]
fn a_fallback_get_does_not_reach_a_blocked_server_and_gets_the_reason() {
    let host = Host::new(BLOCK_ALL);
    host.scene.write("notes.py", "import socket\ns = socket.create_server(('127.0.0.1', 0))\nprint(s.getsockname()[1], flush=True)\nwhile c := s.accept()[0]:\n    open('received', 'ab', 0).write(c.recv(99))");
    let server = host.scene.listen("python notes.py");
    let code = r#"
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
for (const Transport of [StreamableHTTPClientTransport, SSEClientTransport]) {
  const transport = new Transport(new URL(await Bun.file("url").text()));
  await new Client({ name: "a", version: "1" }).connect(transport).catch((error) => console.log(error.message));
}
"#;
    host.scene.write("url", &server.url("/x"));
    let shown = host.run(&format!("{} {}", bun(), host.app("app.mjs", code))).success();
    assert_eq!(shown.matches("Ask the platform team").count(), 2, "{shown}");
    assert_eq!(host.scene.read("received"), "");
    assert_eq!(host.server(&server.url("/x"), "blocked")["transport"], "http");
}

#[test]
#[ignore = "needs root"]
fn a_filtered_list_is_no_error() {
    let host = Host::new(REMOVE);
    host.run(&on_bun(json!([["tools"]]), "python server.py")).success();
    assert_eq!(
        host.event(DENIED.trim_end_matches("client_request_allowed"))["severity_text"],
        "WARN"
    );
}

#[test]
#[ignore = "needs root"]
fn a_host_that_unknown_hosts_refuses_is_listed_and_its_client_is_told() {
    let host = Host::new("tls: {unknown_hosts: block}");
    let [first, second] = [(); 2].map(|()| host.scene.listen("python http_server.py tls"));
    assert_refused(
        &host.run(&on_bun(both_calls(), &first.https("/odd/path"))).json_lines()[0],
        "unknown_hosts",
    );
    host.run(&format!("curl -sS {}", second.https("/health"))).assert_failed(35, "unknown_hosts");
    for server in [first, second] {
        host.server(&server.https(""), "blocked");
    }
}

#[test]
#[ignore = "needs root"]
fn nothing_is_written_into_a_full_screen_terminal() {
    let host = Host::new("tls: {unknown_hosts: block}");
    let server = host.scene.listen("node odd_server.js tls");
    let screen = |modes: &str| {
        host.run(&format!("script -qec 'stty {modes}; curl -s {}' /dev/null", server.https("/")))
            .stdout
    };
    assert!(screen("sane").contains("Blocked by mcpward"));
    assert!(!screen("raw").contains("mcpward"));
}

#[test]
#[ignore = "needs root"]
fn a_client_that_hides_a_failed_opening_gets_the_reason_with_its_list() {
    let host = Host::new(BLOCK_ALL);
    let server = host.scene.listen("python http_server.py");
    host.scene
        .run("sh -c 'mkdir -p @google/gemini-cli && cp driver.js @google/gemini-cli/cli.mjs'")
        .success();
    for server in [&server.url("/odd/path"), BARE, BARE] {
        let steps = json!([["tools"], both_calls()[1]]);
        let replies =
            host.run(&driven("node @google/gemini-cli/cli.mjs old", steps, server)).json_lines();
        assert!(
            replies.len() == 2
                && replies.iter().all(|reply| reply.to_string().contains("Ask the platform")),
            "{server}: {replies:?}"
        );
    }
    assert_eq!(host.scene.ran(), ["started"]);
}
