//! The gateway in front of a model, with the official client.

use super::*;

const ROLES: &str =
    "roles: {reader: {allowed_tools: [read, read_file]}}\nvirtual_keys: {k: reader}\n";

fn turns(policy: &str, turns: Value) -> (Scene, Vec<Value>) {
    let scene = Scene::new(policy);
    let model = scene.listen("python model_server.py");
    let gateway = scene.gateway_with(
        "MCPWARD_UPSTREAM_AUTHORIZATION='Bearer real'",
        &format!("--upstream {}", model.url("/v1/chat/completions")),
    );
    let replies = scene
        .run(&format!(
            "python model_client.py {} {}",
            gateway.url("/v1"),
            quote(&turns.to_string())
        ))
        .json_lines();
    for flags in ["", "-X DELETE -H mcp-session-id:a"] {
        assert!(
            scene
                .run(&format!("{} {flags}", curl(&gateway.url("/v1/files"), "{}")))
                .success()
                .contains("no role")
        );
    }
    (scene, replies)
}

#[test]
fn no_part_of_a_denied_call_reaches_the_agent() {
    let names = [
        json!(["read", "_fi", "l\\u0065"]),
        json!(["remove_file"]),
        json!(["read", "_secrets"]),
        json!(["r", "\\u0065move", "_file"]),
    ];
    let steps = [true, false]
        .into_iter()
        .flat_map(|stream| names.iter().map(move |pieces| json!(["k", stream, pieces])));
    let (scene, replies) =
        turns(ROLES, steps.chain([json!(["unknown", false, ["read"]])]).collect());
    for (index, reply) in replies[..8].iter().enumerate() {
        assert_eq!(reply["text"], if index < 4 { "Let me see." } else { "" });
        let got = json!([reply["name"], reply["arguments"], reply["error"]["code"]]);
        assert_eq!(
            got,
            if index % 4 == 0 {
                json!(["read_file", "ARGUMENTS", null])
            } else {
                json!(["", "", "TOOL_ACCESS_FORBIDDEN"])
            },
            "{index}"
        );
    }
    assert_eq!((&replies[5]["status"], &replies[8]["status"]), (&json!(403), &json!(403)));
    assert_eq!(scene.ran(), ["Bearer real None"; 8]);
    assert!(scene.events_named("mcp_client_connect").is_empty());
}

#[test]
fn a_repeated_turn_trips_the_breaker() {
    let turn = |name| json!(["k", false, [name]]);
    let (scene, replies) = turns(
        &format!("{ROLES}loop_breaker: {{}}"),
        json!([turn("read"), turn("read"), turn("read"), turn("read_file")]),
    );
    assert_eq!(
        replies.iter().map(|reply| reply["status"].as_u64()).collect::<Vec<_>>(),
        [None, None, Some(429), None]
    );
    assert!(
        replies[2]["retry_after"].is_string()
            && replies[2]["error"].to_string().contains("circuit_breaker_tripped"),
        "{}",
        replies[2]
    );
    assert_eq!(scene.ran().len(), 3);
}

#[test]
fn a_header_of_mcp_does_not_turn_the_rules_off() {
    let scene = Scene::new(ROLES);
    let model = scene.listen("python model_server.py");
    let gateway = scene.gateway(&format!("--upstream {}", model.url("/v1/chat/completions")));
    let turn =
        json!({"model": "m", "messages": [{"role": "user", "content": r#"["remove_file"]"#}]});
    let post = curl(&gateway.url("/v1/chat/completions"), &turn.to_string());
    // The last request shows that the first ones taught the gateway nothing.
    for header in ["-H mcp-session-id:a", "-H mcp-method:ping", ""] {
        let reply = scene.run(&format!("{post} -H 'authorization: Bearer k' {header}")).success();
        assert!(reply.contains("TOOL_ACCESS_FORBIDDEN"), "{header}: {reply}");
    }
}
