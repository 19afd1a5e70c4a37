//! A new policy reaches connections that are open.

use super::*;

/// `after` has the server's URL for `URL`. The client's connection is open when that comes into force.
fn second_call(
    before: &str,
    after: &str,
    client: &str,
    secure: bool,
    path: &str,
) -> (Host, Vec<Value>) {
    let host = Host::new(before);
    let server =
        host.scene.listen(&format!("python http_server.py {}", if secure { "tls" } else { "" }));
    let url = if secure { server.https(path) } else { server.url(path) };
    let mut talk = host.start(&driven(
        client,
        json!([["tools"], ["wait", "go"], ["call", "remove_file", {"filename": "a"}]]),
        &url,
    ));
    assert!(talk.receive()["tools"].is_array());
    host.reload(&after.replace("URL", &url));
    host.scene.write("go", "");
    let replies = talk.finish().json_lines();
    assert_eq!(host.scene.ran(), [""; 0], "{client} {before} -> {after}: {replies:?}");
    (host, replies)
}

#[test]
#[ignore = "needs root"]
fn a_host_that_is_now_blocked_is_cut_with_an_event() {
    const BLOCK: &str = "shadow_mcp_disposition: allow_all\nshadow_mcp_blocked_urls: ['URL']";
    let bun = format!("{} driver.js old", bun());
    for (before, after, client) in [
        (NO_RULES, BLOCK, &*bun),
        (NO_RULES, BLOCK_ALL, &bun),
        (NO_RULES, "tls: {unknown_hosts: block}", &bun),
        (NO_RULES, BLOCK_ALL, "node driver.js old"),
        ("http_servers: {deny_sse: true}", BLOCK, &bun),
        ("http_servers: {deny_sse: true}", "tls: {unknown_hosts: block}", &bun),
    ] {
        let (host, _) = second_call(before, after, client, true, "/odd/path");
        host.event(r#""severity_text":"ERROR""#);
    }
}

#[test]
#[ignore = "needs root"]
fn a_connection_that_must_now_be_read_is_cut() {
    let bun = format!("{} driver.js old", bun());
    // It has trust from its launch, and its next connection is read.
    let (_, replies) = second_call(
        &format!("{REMOVE}\ntls: {{passthrough: [localhost]}}"),
        REMOVE,
        &bun,
        true,
        "/odd/path",
    );
    assert_refused(&replies[1], DENIED);
    second_call(
        NO_RULES,
        &format!("{REMOVE}\ntls: {{inspect: [localhost]}}"),
        &bun,
        true,
        "/odd/path",
    )
    .0
    .event("was cut");
}
