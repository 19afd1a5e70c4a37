//! Framing, sniffing, JSON and the session. A line that starts with `<` is the server's.
#![no_main]

use std::sync::Arc;

use mcpward_engine::{
    identity::Server,
    mcp::{Forward, Framer, Peer, Session},
};
use mcpward_fuzz::{NOW, POLICY, sized};
use serde_json::Value;

/// By another parser's reading.
fn is_denied_call(line: &[u8]) -> bool {
    let is_denied = |message: &Value| {
        message["method"] == "tools/call" && message["params"]["name"] == "remove_file"
    };
    serde_json::from_slice(line).is_ok_and(|root: Value| {
        is_denied(&root) || root.as_array().is_some_and(|batch| batch.iter().any(is_denied))
    })
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (size, stream) = sized(data);
    let mut session = Session::new(Server::default(), Arc::default());
    if size % 2 == 0 {
        session.assume_admitted();
    }
    let mut framers = [Framer::default(), Framer::default()];
    for line in stream.split_inclusive(|&byte| byte == b'\n') {
        let (from, line) =
            line.strip_prefix(b"<").map_or((Peer::Client, line), |line| (Peer::Server, line));
        let _ = mcpward_engine::mcp::sniff(line);
        line.chunks(size).for_each(|piece| framers[from as usize].push(piece));
        while let Some(frame) = framers[from as usize].next_frame() {
            assert_eq!(frame.bytes(), line);
            let verdict = session.judge(&POLICY, from, &frame, NOW);
            let onward = match &verdict.forward {
                Forward::Original => line,
                Forward::Replaced(line) => line,
                _ => &[],
            };
            assert!(from == Peer::Server || !is_denied_call(onward));
            for own in [verdict.to_client, verdict.to_server]
                .concat()
                .split_inclusive(|&byte| byte == b'\n')
            {
                serde_json::from_slice::<serde::de::IgnoredAny>(own).unwrap();
            }
        }
    }
    session.close(NOW);
    session.take_events().for_each(|event| drop(event.record()));
    drop(mcpward_engine::event::Attributes::of(session.server()));
});
