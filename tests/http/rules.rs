//! Connection rules beyond those in `seed`.

use serde_json::json;

use super::*;

fn post(scene: &Scene, url: &str, flags: &str) -> serde_json::Value {
    scene.run(&exec(&format!("{} {flags}", curl(url, &allowed_call())))).json_lines().remove(0)
}

#[test]
#[ignore = "needs root"]
fn forcing_authentication_leaves_oauth_login_working() {
    for mode in ["auto", "2026-07-28"] {
        let scene = Scene::new("http_servers: {force_authentication: true}");
        let server = scene.listen("python http_server.py oauth");
        let steps = json!([["call", "queue_command", {"command": "date"}]]);
        let replies = scene.drive(
            &format!("python driver.py {mode}"),
            steps,
            &(server.url("/odd/path") + " login"),
        );
        assert_eq!(scene.ran(), ["login", "queue_command"], "{replies:?}");
        // A call without a token is never forwarded, and is answered with a 401 of our own.
        assert_eq!(scene.violations().len(), usize::from(mode != "auto"));
        assert_eq!(
            scene.events_named("mcp_client_connect").last().unwrap()["body"]["server"]["auth"],
            true
        );
        assert!(!scene.read("events.jsonl").contains("t0ken"));

        let challenge = scene
            .run(&exec(&format!("{} -i", curl(&server.url("/odd/path"), &initialize()))))
            .success();
        assert!(
            challenge.starts_with("HTTP/1.1 401")
                && challenge.contains("scope=\"openid\"\r\n")
                && challenge.ends_with(r#"{"error":"invalid_token"}"#)
        );
    }
}

#[test]
#[ignore = "needs root"]
fn which_headers_count_as_credentials() {
    let scene = Scene::new(
        "http_servers: {force_authentication: true, authentication_headers: [X-API-Key]}",
    );
    let server = scene.listen("node odd_server.js http");
    for (header, passes) in [
        ("Authorization: Bearer a", true),
        ("x-api-key: a", true),
        ("Authorization: Bearer ", false),
        ("X-Other: a", false),
    ] {
        post(&scene, &server.url("/x"), &format!("-H '{header}'"));
        assert_eq!(!scene.ran().is_empty(), passes, "{header}");
    }
}

#[test]
#[ignore = "needs root"]
fn no_spelling_dodges_the_block_list() {
    let scene = Scene::new("");
    let (bad, good) =
        (scene.listen("node odd_server.js http"), scene.listen("node odd_server.js http"));
    let (port, to_bad) = (bad.port, format!("--connect-to ::127.0.0.1:{}", bad.port));
    let blocked =
        json!([format!("HTTP://MCP.test.:{port}/mcp/"), format!("http://localhost:{port}/mcp")]);
    let policy = json!({"sources": ["shadow_mcp"], "action": "block", "enabled": true, "shadow_mcp_disposition": "allow_all", "shadow_mcp_blocked_urls": blocked});
    scene.write("policy", &policy.to_string());
    for (url, flags) in [
        (format!("http://mcp.test:{port}/mcp"), &*to_bad),
        (format!("http://Mcp.Test.:{port}/MCP/?a=1"), &to_bad),
        (bad.url("//other"), ""),
        (bad.url("/mcp"), "-H host:harmless.test"),
    ] {
        assert_refused(&post(&scene, &url, flags), "shadow_mcp");
    }
    assert!(scene.ran().is_empty());
    assert!(post(&scene, &good.url("/mcp"), "")["result"].is_object());
    // Only MCP is refused.
    scene.run(&exec(&format!("curl -sSf {}", bad.url("/")))).success();
}

#[test]
#[ignore = "needs root"]
fn block_all_admits_its_list_and_no_claim_to_be_on_it() {
    let scene = Scene::new("");
    let (good, bad) =
        (scene.listen("node odd_server.js http"), scene.listen("node odd_server.js http"));
    scene.write(
        "policy",
        &format!(
            "shadow_mcp_allowed_urls: ['{}']\nuser_message: Ask the platform team",
            good.url("/mcp")
        ),
    );
    assert!(post(&scene, &good.url("/mcp/"), "")["result"].is_object());
    let refusal = post(&scene, &bad.url("/mcp"), &format!("-H host:127.0.0.1:{}", good.port));
    assert!(text(&refusal["error"]["message"]).contains("Ask the platform team"), "{refusal}");
    assert_refused(&scene.start(&exec("./native")).ask(&initialize()), "deny_stdio");
}

#[test]
#[ignore = "needs root"]
fn flagging_reports_every_server_and_interrupts_none() {
    let scene = Scene::new("sources: [shadow_mcp]\naction: flag");
    let server = scene.listen("node odd_server.js http");
    assert!(post(&scene, &server.url("/x"), "")["result"].is_object());
    let [flag] = &scene.violations()[..] else { panic!("{:#?}", scene.events()) };
    assert_eq!(
        (&flag["severity_text"], &flag["attributes"]["policy.check"]),
        (&json!("WARN"), &json!("shadow_mcp"))
    );
}

#[test]
fn a_posture_that_contradicts_itself_is_an_error() {
    for (policy, cause) in [
        ("action: flag\nshadow_mcp_disposition: block_all", "`action: block`"),
        (
            "shadow_mcp_disposition: allow_all\nshadow_mcp_allowed_urls: ['https://a.test']",
            "shadow_mcp_blocked_urls",
        ),
        ("shadow_mcp_blocked_urls: ['https://a.test']", "allow_all"),
        ("shadow_mcp_allowed_urls:\n  - a.test/mcp", "policy:2:5"),
    ] {
        Scene::new(policy).run("mcpward policy validate policy").assert_failed(2, cause);
    }
}

#[test]
#[ignore = "needs root"]
fn a_deny_list_under_a_url_is_for_that_url_alone() {
    let scene = Scene::new("");
    let server = scene.listen("node odd_server.js http");
    scene.write(
        "policy",
        &format!("server: {{tools: {{'{}': {{deny_list: [write_file]}}}}}}", server.url("/a")),
    );
    assert_refused(&post(&scene, &server.url("/A/?token=s3cretvalue"), ""), DENIED);
    assert!(post(&scene, &server.url("/b"), "")["result"].is_object());
    assert!(!scene.read("events.jsonl").contains("s3cretvalue"));
}
