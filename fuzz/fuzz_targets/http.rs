//! HTTP/1.1 and HTTP/2 as the taps read them, event streams, and a request's headers.
//! The byte 0xfe ends a call, and the next byte says whose the following one is.
#![no_main]

use std::sync::Arc;

use mcpward_engine::{
    identity::Server,
    mcp::{Peer, Session},
    web::{
        self, Location, Remote, sse,
        wire::{Part, Wire},
    },
};
use mcpward_fuzz::{NOW, POLICY, sized};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut wire, mut headers) = (Wire::default(), http::HeaderMap::new());
    let remote = Remote::opaque(Location::parse("http://a.test/mcp").unwrap());
    let mut session = Session::remote(Server::default().at(remote), Arc::default());
    for (flags, bytes) in data.split(|&byte| byte == 0xfe).map(sized) {
        for part in wire.feed(
            if flags % 2 == 1 { Peer::Client } else { Peer::Server },
            bytes,
            flags % 16 > 13,
        ) {
            match part {
                Part::Request(_, head) => headers = head.into_parts().0.headers,
                Part::Data(Peer::Client, _, body)
                    if web::may_be_mcp(&headers, &body, false)
                        && web::is_mcp(&headers, &body, true) =>
                {
                    drop((
                        web::opens_a_session(&body),
                        session.judge_request(&POLICY, &headers, &body, NOW),
                    ))
                }
                _ => {}
            }
        }
    }
    wire.close();

    let ((size, stream), mut framer, mut whole) = (sized(data), sse::Framer::default(), Vec::new());
    for piece in stream.chunks(size) {
        framer.push(piece);
        while let Some(block) = framer.next_block() {
            drop((block.is_endpoint(), block.with_data(Some(&block.data()))));
            whole.extend_from_slice(&block.raw);
        }
    }
    whole.extend_from_slice(&framer.rest().raw);
    assert_eq!(whole, stream);
});
