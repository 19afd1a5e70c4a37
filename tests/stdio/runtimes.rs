//! Every pairing of client, launcher and server gets the same protection.

use serde_json::json;

use crate::support::*;

#[track_caller]
fn assert_enforced(client: &str, server: &str) -> Scene {
    let scene = Scene::new(DENY_REMOVE);
    let steps = json!([
        ["call", "remove_file", {"filename": "policy"}],
        ["call", "write_file", {"filename": "a.txt", "content": "€"}],
        ["tools"],
    ]);
    let replies = scene.drive(client, steps, server);
    assert_refused(&replies[0], "check_client_request_allowed");
    assert!(replies[1]["content"].is_array(), "{replies:?}");
    let tools = names(&replies[2]["tools"]);
    assert!(tools.contains(&"write_file") && !tools.contains(&"remove_file"), "{tools:?}");
    assert_eq!(scene.ran(), ["write_file"]);
    assert_eq!(scene.events_named("mcp_request").len(), 2, "{:#?}", scene.events());
    scene
}

macro_rules! pairings {
    ($($name:ident: $client:expr, $server:expr;)*) => {$(
        #[test]
        #[ignore = "needs root"]
        fn $name() {
            assert_enforced(&$client, &$server);
        }
    )*};
}

fn old_python(line: &str) -> String {
    format!("{} {line}", tool("python-old/bin/python"))
}

pairings! {
    python_handshake: "python driver.py legacy", "python server.py";
    python_whose_first_message_is_the_call: "python driver.py 2026-07-28", "python server.py";
    old_python_on_both_sides: old_python("driver.py legacy"), old_python("server.py");
    python_falling_back_for_an_old_server: "python driver.py auto", old_python("server.py");
    python_to_node: "python driver.py auto", "node server.js";
    python_to_a_compiled_server: "python driver.py auto", "./native";
    old_node_on_both_sides: "node driver.js old", "node server.js old";
    node_starting_its_server_twice: "node driver.js auto", "node server.js";
    node_to_python: "node driver.js legacy", "python server.py";
    node_to_a_compiled_server: "node driver.js old", "./native";
    shell_that_stays: "node driver.js old", "sh -c 'cd . && node server.js; true'";
    shells_within_shells: "python driver.py legacy", "env A=1 bash -c 'sh -c \"./native; true\"; true'";
    filters_on_both_sides: "node driver.js old", "sh -c 'cat | ./native | cat'";
    a_logged_pipeline: "node driver.js old", "sh -c 'tee copy.log | node server.js'";
    own_namespaces: "node driver.js old", "unshare --pid --fork --mount-proc --net --ipc --uts --user --map-root-user ./native";
}

#[test]
#[ignore = "needs root"]
fn a_wrapper_and_its_server_are_one_session() {
    let scene = assert_enforced("node driver.js old", "python wrapper.py node server.js");
    assert_eq!(scene.events_named("mcp_client_connect").len(), 1);
}

#[test]
#[ignore = "needs root"]
fn npx_is_identified_by_its_package() {
    let package = "@modelcontextprotocol/server-everything";
    let scene = Scene::new(&format!(
        "stdio: {{deny_stdio: true, exception_list: [{{package: '{package}'}}]}}\nserver: {{tools: {{'{package}': {{deny_list: [get-env]}}}}}}"
    ));
    let steps = json!([["call", "get-env", {}], ["call", "echo", {"message": "hi"}]]);
    let replies =
        scene.drive("python driver.py legacy", steps, &format!("npx --offline --no {package}"));
    assert_refused(&replies[0], "check_client_request_allowed");
    assert_eq!(replies[1]["content"][0]["text"], "Echo: hi");
    let [connect] = &scene.events_named("mcp_client_connect")[..] else {
        panic!("{:#?}", scene.events())
    };
    assert_eq!(connect["body"]["server"]["command"], tool("node/bin/npx"));
    assert_eq!(connect["attributes"]["package.name"], package);
}

#[test]
#[ignore = "needs root"]
fn uvx_is_identified_by_its_package() {
    let scene = Scene::new(
        "stdio: {deny_stdio: true, exception_list: [{package: mcp_server_time}]}\nserver: {tools: {mcp-server-time: {deny_list: [convert_*]}}}",
    );
    let server = format!("env UV_TOOL_DIR={} uvx --offline mcp-server-time", tool("uv/tools"));
    let replies = scene.drive("node driver.js old", json!([["tools"]]), &server);
    assert_eq!(names(&replies[0]["tools"]), ["get_current_time"], "{replies:?}");
}

#[test]
#[ignore = "needs root"]
fn a_request_from_the_server_is_answered() {
    let scene = Scene::new(DENY_REMOVE);
    let replies =
        scene.drive("python driver.py legacy", json!([["call", "ask", {}]]), "python server.py");
    assert_eq!(replies[0]["content"][0]["text"], "plum", "{replies:?}");
}
