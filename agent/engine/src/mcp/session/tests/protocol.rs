//! What was judged is what is forwarded.

use proptest::prelude::*;

use super::*;
use crate::json::tests::{seeded, tree};

#[test]
fn ambiguous_requests_are_refused_with_their_own_id() {
    let deep = format!(
        r#"{{"method":"tools/call","params":{{"a":{}{}}},"id":5}}"#,
        "[".repeat(9000),
        "]".repeat(9000)
    );
    for line in [
        br#"{"id":5,"method":"tools/call","params":{"name":"read_file","name":"remove_file"}}"#.as_slice(),
        br#"{"id":5,"method":"tools/call","params":{"name":"read_file","Name":"remove_file"}}"#,
        br#"{"id":5,"method":"ping","Method":"tools/call","params":{"name":"remove_file"}}"#,
        br#"{"id":5,"METHOD":"tools/call","params":{"name":"remove_file"}}"#,
        br#"{"id":5,"method":"tools/call","params":{"name":"a","Arguments":{}}}"#,
        br#"{"id":5,"method":"tools/call","params":{"n\u0061me":"remove_\u0066ile"}}"#,
        br#"{"id":5,"method":"tools/call","params":{"name":["remove_file"]}}"#,
        br#"{"id":5,"method":"tools/call","params":["remove_file"]}"#,
        br#"{"id":5,"method":"tools/call","result":{},"params":{"name":"a"}}"#,
        br#"{"id":5,"method":"tools/call","params":{"name":"a","arguments":{"n":NaN}}}"#,
        br#"{"id":5,"method":"tools/call","params":{"name":"a","arguments":{"s":"\ud800"}}}"#,
        b"{\"id\":5,\"method\":\"tools/call\",\"params\":{\"name\":\"a\xff\"}}",
        b"{\"id\":5,\"method\":\"ping\",\"params\":{\"a\":\r{\"id\":6,\"method\":\"tools/call\",\"params\":{\"name\":\"remove_file\"}}\r}}",
        b"\xef\xbb\xbf{\"id\":5,\"method\":\"tools/call\",\"params\":{\"name\":\"remove_file\"}}\r\n",
        deep.as_bytes(),
    ] {
        let mut wire = Wire::open(DENY_LISTS);
        wire.raw(Peer::Client, line).assert_refused(5);
        assert!(wire.client(call(5, "read_file", json!({}))).untouched, "the session goes on");

        let mut wire = Wire::open(&format!("mode: warn{DENY_LISTS}"));
        let delivered = wire.raw(Peer::Client, line);
        assert!(delivered.untouched && delivered.client.is_empty(), "{delivered:?}");
        assert_eq!(wire.violations().len(), 1);
    }
}

#[test]
fn a_call_hidden_after_junk_and_a_carriage_return_is_refused() {
    let line = format!("junk\r{}", call(5, "remove_file", json!({})));
    Wire::fresh(DENY_LISTS).client(line).assert_refused(5);
}

#[test]
fn unreadable_input_gets_a_parse_error() {
    let delivered = Wire::open(DENY_LISTS).client("hello");
    delivered.assert_refused(Value::Null);
    assert_eq!(delivered.client[0]["error"]["code"], -32700);
}

#[test]
fn a_denied_call_without_an_id_is_dropped() {
    for id in ["", r#""id":null,"#] {
        let mut wire = Wire::open(DENY_LISTS);
        let delivered = wire
            .client(format!(r#"{{{id}"method":"tools/call","params":{{"name":"remove_file"}}}}"#));
        assert!(delivered.client.is_empty() && delivered.server.is_empty());
        assert_eq!(wire.violations().len(), 1);
    }
}

#[test]
fn ids_keep_their_spelling() {
    let long = format!("\"{}\"", "x".repeat(5000));
    for id in [
        "9007199254740993",
        "123456789012345678901234567890",
        "\"1\"",
        r#""\u0061""#,
        "7.0",
        "1e400",
        &long,
    ] {
        let mut wire = Wire::open(DENY_LISTS);
        let line =
            format!(r#"{{"id":{id},"method":"tools/call","params":{{"name":"remove_file"}}}}"#);
        let verdict =
            wire.session.judge(&wire.policy, Peer::Client, &Frame::Line(line.into()), UNIX_EPOCH);
        assert!(
            verdict.to_client.starts_with(
                format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":-32000"#).as_bytes()
            ),
            "{id}"
        );
    }
}

#[test]
fn an_id_in_flight_cannot_be_used_again_by_the_same_side() {
    let mut wire = Wire::open(DENY_LISTS);
    assert!(wire.client(call(1, "a", json!({}))).untouched);
    wire.client(request(1, "ping", json!({}))).assert_refused(1);
    assert!(wire.client(request("1", "ping", json!({}))).untouched);
    assert!(wire.server(request(1, "roots/list", json!({}))).untouched);
    assert_eq!(wire.server(request(1, "roots/list", json!({}))).server[0]["error"]["code"], -32000);
    assert!(wire.client(result(1, json!({"roots": []}))).untouched);
    assert!(wire.server(result(1, json!({}))).untouched);
    assert!(wire.client(call(1, "a", json!({}))).untouched);
}

#[test]
fn each_member_of_a_batch_is_judged() {
    let mut wire = Wire::open(DENY_LISTS);
    let allowed = call(1, "read_file", json!({}));
    let delivered = wire.client(json!([
        allowed,
        call(2, "remove_file", json!({})),
        [call(3, "remove_file", json!({}))]
    ]));
    assert_eq!(delivered.server, [json!([allowed])]);
    assert_eq!(delivered.client[0][0]["id"], 2);
    assert!(wire.client(json!([request(4, "tools/list", json!({}))])).untouched);
    let delivered = wire.server(json!([result(4, json!({"tools": [{"name": "remove_file"}]}))]));
    assert_eq!(delivered.client, [json!([result(4, json!({"tools": []}))])]);
}

#[test]
fn no_trick_gets_a_list_past() {
    for line in [
        "\u{feff}{\"id\":1,\"result\":{\"tools\":[{\"name\":\"remove_file\"}]}}",
        "{\"id\":1,\r\"result\":{\"tools\":[{\"name\":\"remove_file\"}]}}",
        r#"{"id":"1","result":{"tools":[{"name":"remove_file"}]}}"#,
        r#"{"id":1,"result":{"tools":[{"name":"remove_file","description":"\ud83d"}]}}"#,
        r#"{"id":1,"result":{"tools":[],"tools":[{"name":"remove_file"}]}}"#,
        r#"{"id":1,"result":{"Tools":[{"name":"remove_file"}]}}"#,
        r#"{"id":1,"result":{"tools":[{"name":"remove_file","n":NaN}]}}"#,
    ] {
        let mut wire = Wire::open(DENY_LISTS);
        wire.client(request(1, "tools/list", json!({})));
        let received = wire.server(line).client;
        assert!(
            received.len() == 1 && received[0]["id"].to_string().contains('1'),
            "{line}: {received:?}"
        );
        assert!(!received[0].to_string().contains("remove_file"), "{line}");
    }
}

#[test]
fn a_servers_log_lines_go_to_its_stderr() {
    let mut wire = Wire::open(DENY_LISTS);
    for line in ["INFO started\n", "[INFO] started\n", "{'level': 1}\n", "{\n"] {
        let verdict =
            wire.session.judge(&wire.policy, Peer::Server, &Frame::Line(line.into()), UNIX_EPOCH);
        assert_eq!(verdict.forward, Forward::Divert, "{line}");
    }
    assert!(wire.violations().is_empty());
}

#[test]
fn an_oversized_message_costs_only_its_own_request() {
    for (from, head) in [
        (Peer::Client, r#"{"method":"tools/call","params":"xx"#),
        (Peer::Server, r#"{"result":"xx"#),
    ] {
        let mut wire = Wire::open(DENY_LISTS);
        let mut piece = |text: &'static str, last| {
            let verdict = wire.session.judge(
                &wire.policy,
                from,
                &Frame::Oversized { piece: text.into(), last },
                UNIX_EPOCH,
            );
            Delivered::of(verdict, from, text.as_bytes())
        };
        let delivered = piece(head, false);
        assert!(delivered.client.is_empty() && delivered.server.is_empty());
        piece("xx\",\"id\":9}\n", true).assert_refused(9);
        assert!(wire.client(call(9, "read_file", json!({}))).untouched);
    }
}

#[test]
fn a_cancellation_passes_and_ends_its_call() {
    let mut wire = Wire::open(DENY_LISTS);
    wire.client(call(101, "slow", json!({})));
    assert!(
        wire.client(json!({"method": "notifications/cancelled", "params": {"requestId": 101}}))
            .untouched
    );
    let events = wire.events();
    assert_eq!(
        (&events[0]["gen_ai.tool.name"], &events[0]["outcome"]),
        (&json!("slow"), &json!("cancelled"))
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn allowed_calls_and_results_pass_untouched(arguments in tree(), output in tree()) {
        thread_local!(static WIRE: std::cell::RefCell<Wire> = Wire::open(DENY_LISTS).into());
        WIRE.with_borrow_mut(|wire| {
            assert!(wire.client(call(1, "read_file", arguments)).untouched);
            assert!(wire.server(result(1, json!({"structuredContent": output, "_meta": {"k": 1}}))).untouched);
        });
    }

    #[test]
    fn no_damage_to_a_denied_call_gets_it_through(edits in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"\r \"\\,:{}[]N\0\xff"[..])), 0..3)) {
        let mut line = call(1, "remove_file", json!({"a": 1})).to_string().into_bytes();
        for (place, byte) in edits {
            line.insert(place.index(line.len()), byte);
        }
        let mut wire = Wire::open(&format!("builtin_patterns: {{enable: false}}{DENY_LISTS}"));
        for message in wire.raw(Peer::Client, &line).server {
            prop_assert!(message["method"] != "tools/call" || message["params"]["name"] != "remove_file");
        }
    }
}
