//! From a week of observing to a policy that enforces.

use super::*;

#[test]
#[ignore = "needs root"]
fn the_suggested_policy_admits_what_was_seen_and_nothing_else() {
    let scene = Scene::new("{}").with_certificates();
    let [seen, secure, unseen] =
        ["", "tls", ""].map(|habits| scene.listen(&format!("python http_server.py {habits}")));
    let admitted = [
        format!("{BARE} --token hunter2-hunter2"),
        "sh -c 'node server.js'".into(),
        "npx --offline --no @modelcontextprotocol/server-everything".into(),
        seen.url("/odd/path"),
        secure.https("/odd/path"),
    ];
    let list =
        |server: &str| scene.drive("python driver.py legacy", json!([["tools"]]), server).remove(0);
    admitted.iter().for_each(|server| assert!(list(server)["tools"].is_array()));

    let draft = scene.words("policy suggest");
    assert!(
        draft.contains("# FileServer: /usr/bin/python3 bare_server.py")
            && !draft.contains("hunter2"),
        "{draft}"
    );
    scene.write("policy.json", &scene.words("policy suggest --json"));
    scene.write("policy", &draft);
    let explained =
        |file| scene.run(&format!("mcpward policy validate {file}")).success().replace(file, "");
    assert_eq!(explained("policy.json").replace("policy", ""), explained("policy"));
    let rehearsed = scene.report("policy replay policy");
    assert_eq!((&rehearsed["outcomes"], &rehearsed["servers"]), (&json!([]), &json!(5)));
    assert_eq!(rehearsed["terminated_hosts"], json!([format!("localhost:{}", secure.port)]));

    admitted
        .iter()
        .for_each(|server| assert!(list(server)["tools"].is_array(), "{server}\n{draft}"));
    assert_refused(&list("node server.js old"), "deny_stdio");
    assert_refused(&list(&unseen.url("/odd/path")), "shadow_mcp");
    // A later draft does not let those in.
    assert_eq!(
        scene.report("policy suggest").to_string(),
        serde_json::from_str::<Value>(&scene.read("policy.json")).unwrap().to_string()
    );
    scene.write("bare_server.py", &(scene.read("bare_server.py") + "# changed\n"));
    assert_refused(&list(&admitted[0]), "deny_stdio");
}

#[test]
#[ignore = "needs root"]
fn replay_says_what_would_be_blocked_by_server_and_user() {
    let scene = Scene::new("{}");
    let remote = scene.listen("python http_server.py");
    for (flags, server) in [
        ("--record-content", "python server.py"),
        ("", "python server.py"),
        ("", &remote.url("/odd/path")),
    ] {
        scene
            .run(&exec(&format!(
                "{flags} {}",
                driven("python driver.py legacy", file_steps(), server)
            )))
            .success();
    }
    std::fs::remove_file(scene.path("ran.log")).unwrap();
    let mut other =
        scene.start(&exec(&format!("--user 54321 --record-content {BARE}"))).initialized();
    other.ask(&call(1, "write_file", json!({"password": "hunter2", "size": 3})));
    other.finish().success();

    let replay = |policy: &str| {
        scene.write("next", policy);
        let report = scene.report("policy replay next");
        let row = |outcome: &Value| {
            format!(
                "{} {} {} {} {}",
                text(&outcome["server"]),
                text(&outcome["user"]),
                outcome["target"].as_str().unwrap_or("*"),
                outcome["calls"],
                outcome["blocks"]
            )
        };
        let mut rows: Vec<_> = report["outcomes"].as_array().unwrap().iter().map(row).collect();
        rows.sort();
        rows
    };
    let url = remote.url("/odd/path");
    assert_eq!(
        replay(DENY_REMOVE),
        [
            format!("{url} root remove_file 1 true"),
            "python server.py root remove_file 2 true".into()
        ]
    );
    assert_eq!(replay("stdio: {deny_list: [{user: 54321}]}"), [format!("{BARE} 54321 * 1 true")]);
    assert_eq!(
        replay("http_servers: {force_authentication: true, remediate: false}"),
        [format!("{url} root * 2 false")]
    );
    assert_eq!(
        replay(
            "forbidden_tool_argument_patterns: [SECRET]\nforbidden_tool_response_patterns: [xxx]"
        ),
        [
            format!("{BARE} 54321 write_file 1 true"),
            "python server.py root write_file 1 true".into()
        ]
    );
    let words = scene.words("policy replay next");
    assert!(
        words.contains("not tried on 4 calls") && words.contains("masked in 1 call"),
        "{words}"
    );
    assert!(
        !String::from_utf8_lossy(&std::fs::read(scene.path("state/state.db")).unwrap())
            .contains("hunter2")
    );
    assert_eq!(scene.report("policy replay next --since 2999-01-01")["calls"], 0);
}

#[test]
#[ignore = "needs root"]
fn content_is_not_kept_unless_asked_for() {
    let scene = Scene::new("{}");
    scene.drive("python driver.py legacy", file_steps(), "python server.py");
    assert_eq!(scene.only_server()["calls"], 2);
    assert_eq!(scene.run("grep -r -l SECRET state events.jsonl").stdout, "");
}
