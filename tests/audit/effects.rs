//! What a call did.

use super::*;

#[test]
#[ignore = "needs root"]
fn a_call_is_linked_to_what_it_ran_and_connected_to() {
    let scene = Scene::new(DENY_REMOVE);
    let page = scene.listen("node odd_server.js http");
    let url = page.url("/?page=hello&token=hunter2-hunter2");
    let steps = json!([["call", "fetch", {"url": url}], ["call", "knock", {"port": page.port}]]);
    for agent in [observe, exec] {
        for (mode, server) in [
            ("2026-07-28", "python fetch_server.py"),
            ("legacy", "python wrapper.py python fetch_server.py"),
        ] {
            scene.forget_events();
            let replies = scene
                .run(&agent(&driven(&format!("python driver.py {mode}"), steps.clone(), server)))
                .json_lines();
            assert_eq!(replies[0]["content"][0]["text"], "hello");
            let effects = scene.events_named("mcp_tool_effect");
            let expected = [
                format!(
                    "tool `fetch` ran `curl -sS {}`",
                    url.replace("hunter2-hunter2", "[REDACTED]")
                ),
                format!("tool `fetch` ran `curl`, which connected to 127.0.0.1:{}", page.port),
                format!("tool `knock` connected to 127.0.0.1:{}", page.port),
            ];
            assert_eq!(column(&effects, "description"), expected, "{server}");
            assert_eq!(
                column(&effects[1..], "source_event_id"),
                column(&scene.calls(), "event_id")
            );
            assert_eq!(column(&effects, "link"), ["certain"; 3]);
            assert!(scene.words("events --tool fetch").contains(&expected[1]));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn overlapping_calls_make_the_link_uncertain() {
    let scene = Scene::new(DENY_REMOVE);
    let page = scene.listen("node odd_server.js http");
    for agent in [observe, exec] {
        scene.forget_events();
        let mut server = scene.start(&agent("python fetch_server.py")).initialized();
        server.send(&call(1, "idle", json!({})));
        server.ask(&call(2, "knock", json!({"port": page.port})));
        server.finish();
        let effects = scene.events_named("mcp_tool_effect");
        assert_eq!(column(&effects, "link"), ["uncertain"]);
        assert!(
            column(&effects, "description")[0].starts_with("tool `knock` or `idle` connected to")
        );
        assert!(scene.words("events -n 3").contains("uncertain: these calls overlapped"));
    }
}
