//! Connection rules: who is admitted, and how early the others die.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::*;

/// Whether a server gets to answer a call.
fn is_admitted(scene: &Scene, line: &str) -> bool {
    let mut talk = scene.start(&exec(line));
    talk.send(&call(1, "write_file", json!({})));
    let finished = talk.finish();
    let ran = scene.ran().contains(&"write_file".into());
    assert_eq!(finished.stderr.contains("Blocked by mcpward"), !ran, "{finished:?}");
    ran
}

fn exception(entry: &str) -> Scene {
    Scene::new(&format!("stdio: {{deny_stdio: true, exception_list: [{entry}]}}"))
}

#[test]
#[ignore = "needs root"]
fn a_listed_server_dies_before_its_first_instruction() {
    let scene = Scene::new("stdio: {deny_list: [{command: rogue}]}");
    scene.write("rogue", "#!/bin/sh\necho started >> ran.log\n");
    fs::set_permissions(scene.path("rogue"), fs::Permissions::from_mode(0o755)).unwrap();
    let finished = scene.run(&exec("sh -c 'for i in $(seq 50); do ./rogue; done'"));
    assert!(scene.ran().is_empty());
    assert_eq!(finished.stderr.matches("is on a deny list (rule deny_list in policy").count(), 50);
    assert_eq!(scene.violations().len(), 50);
}

#[test]
#[ignore = "needs root"]
fn a_server_that_answered_once_dies_at_its_next_launch() {
    let scene = Scene::new(DENY_STDIO);
    let mut first = scene.start(&exec(BARE));
    assert_refused(&first.ask(&initialize()), "deny_stdio");
    assert_eq!(first.finish().status, 137);
    assert_eq!(scene.ran(), ["started"]);

    scene.run(&exec(BARE)).assert_failed(137, "rule deny_stdio");
    assert!(scene.ran().is_empty());
    // Another user's launch, and another script, are not the same server.
    scene.run(&exec("--user 54321 /usr/bin/python3 -c pass")).success();
    fs::set_permissions(scene.path("ran.log"), fs::Permissions::from_mode(0o666)).unwrap();
    scene.run(&exec(&format!("--user 54321 {BARE}"))).success();
    scene.write("bare_server.py", "print('no longer a server')");
    assert_eq!(scene.run(&exec(BARE)).success(), "no longer a server\n");
}

#[test]
#[ignore = "needs root"]
fn a_runner_that_names_a_known_server_never_starts() {
    let scene = Scene::new(DENY_STDIO);
    scene
        .run(&exec("npx --offline --no @modelcontextprotocol/server-everything"))
        .assert_failed(137, "rule deny_stdio");
    assert!(!scene.path(".npm").exists());
    scene.run(&exec("npx --version")).success();
}

#[test]
#[ignore = "needs root"]
fn a_denied_server_never_gets_a_call_even_as_its_first_message() {
    let scene = Scene::new(DENY_STDIO);
    let replies = scene.drive(
        "python driver.py 2026-07-28",
        json!([["call", "remove_file", {"filename": "policy"}]]),
        "python server.py",
    );
    assert_refused(&replies[0], "deny_stdio");
    assert!(scene.ran().is_empty());
}

#[test]
#[ignore = "needs root"]
fn an_exception_matches_anywhere_in_the_chain_and_never_by_argv0() {
    let chained = format!("sh -c '{BARE}; true'");
    assert!(is_admitted(&exception("{command: python3, args: bare_server.py}"), &chained));
    assert!(is_admitted(
        &exception(&format!("{{command: sh, args: [-c, '{BARE}; true']}}")),
        &chained
    ));
    assert!(!is_admitted(&exception("{command: python3, args: other.py}"), &chained));
    assert!(!is_admitted(&exception("{command: approved}"), "bash -c 'exec -a approved ./native'"));
}

#[test]
#[ignore = "needs root"]
fn user_and_digest_narrow_an_exception() {
    let by_user = "{command: /usr/bin/python3, user: 54321}";
    assert!(is_admitted(&exception(by_user), &format!("--user 54321 {BARE}")));
    assert!(!is_admitted(&exception(by_user), BARE));

    let script = fs::read_to_string(root().join("tests/fixtures/bare_server.py")).unwrap();
    let scene = exception(&format!(
        "{{command: python3, sha256: '{}'}}",
        hex::encode(Sha256::digest(&script))
    ));
    assert!(is_admitted(&scene, BARE));
    assert!(is_admitted(&scene, "/usr/bin/python3 -W ignore bare_server.py"));
    assert!(!is_admitted(&scene, "/usr/bin/python3 -X pycache_prefix=. bare_server.py"));
    let denying = Scene::new(&format!(
        "stdio: {{deny_list: [{{sha256: '{}'}}]}}",
        hex::encode(Sha256::digest(&script))
    ));
    denying
        .run(&exec("/usr/bin/python3 -X pycache_prefix=. bare_server.py"))
        .assert_failed(137, "rule deny_list");
    scene.write("bare_server.py", &(script + "# edited\n"));
    assert!(!is_admitted(&scene, BARE));
}
