//! The first-send gate's look at an HTTP request: is it worth taking the connection over for?
//!
//! This only spares bystanders a relay. Whether the request is MCP is decided in userspace.

use crate::scan::{Scan, ends_with};

/// Bytes of a head, and then of a body, that are looked at.
const HEAD_WINDOW: u32 = 16 * 1024;
const BODY_WINDOW: u32 = 2048;
/// A body that has shown this much of itself is not waited for.
const ENOUGH_BODY: u32 = 512;
/// How near the start of a body `"params"` makes it JSON-RPC.
const PARAMS_REACH: u32 = 48;
/// A longer body would wrap the arithmetic on sequence numbers.
const MAX_LENGTH: u32 = 200_000_000;

/// What was seen, as bits.
mod seen {
    pub const POST: u32 = 1;
    pub const GET: u32 = 1 << 1;
    pub const CONNECT: u32 = 1 << 2;
    pub const PORT_443: u32 = 1 << 3;
    /// A header that only MCP has.
    pub const MCP: u32 = 1 << 4;
    pub const EVENT_STREAM: u32 = 1 << 5;
    pub const JSON: u32 = 1 << 6;
    pub const CHUNKED: u32 = 1 << 7;
    pub const EXPECT: u32 = 1 << 8;
    /// What follows the request cannot be located.
    pub const OPEN_END: u32 = 1 << 9;
    pub const IN_LENGTH: u32 = 1 << 10;
    pub const RPC: u32 = 1 << 11;
    pub const METHOD: u32 = 1 << 12;
    /// A line of the body ended with a closing bracket.
    pub const CLOSED: u32 = 1 << 13;
    pub const GRPC: u32 = 1 << 14;
    /// A key by which a request to a model names a server for the vendor to call.
    pub const HOSTED: u32 = 1 << 15;
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    #[default]
    Method,
    Target,
    Headers,
    ChunkSize,
    Body,
    Foreign,
    Preface,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Not HTTP.
    Foreign,
    /// Not MCP. The next request begins `size` bytes after this one did, if that is not zero.
    Pass {
        size: u32,
    },
    /// More bytes would tell. Without them, only the relay can.
    Unfinished,
    /// A body is due, and nothing says that it will be JSON. Without it, this is `Pass`.
    Bodiless {
        size: u32,
    },
    Possible,
    Certain,
    /// A tunnel to the host that ends at this offset. Node tunnels plain HTTP too, so only port 443
    /// says that TLS will follow.
    Tunnel {
        host_end: u32,
        is_for_tls: bool,
    },
    Http2,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestScan {
    /// The last sixteen bytes of the head, the newest lowest. Header lines are in lower case.
    recent: u64,
    older: u64,
    body: Scan,
    part: Part,
    seen: u32,
    scanned: u32,
    head_length: u32,
    content_length: u32,
    host_end: u32,
}

impl RequestScan {
    #[inline(always)]
    fn note(&mut self, bit: u32, is_so: bool) {
        self.seen |= bit * u32::from(is_so);
    }

    #[inline(always)]
    fn has(&self, bits: u32) -> bool {
        self.seen & bits != 0
    }

    /// Returns whether it wants another byte.
    #[inline(always)]
    pub fn step(&mut self, byte: u8) -> bool {
        self.scanned += 1;
        self.older = self.older << 8 | self.recent >> 56;
        let kept = if self.part == Part::Headers { byte.to_ascii_lowercase() } else { byte };
        self.recent = self.recent << 8 | u64::from(kept);
        match self.part {
            Part::Method => self.in_method(byte),
            Part::Target => self.in_target(byte),
            Part::Headers => self.in_headers(byte),
            Part::ChunkSize if byte == b'\n' => self.part = Part::Body,
            Part::Body => self.in_body(byte),
            _ => {}
        }
        match self.part {
            Part::Foreign | Part::Preface => false,
            Part::ChunkSize | Part::Body => !self.has_seen_enough(),
            _ => self.scanned < HEAD_WINDOW,
        }
    }

    #[inline(always)]
    fn in_method(&mut self, byte: u8) {
        if byte == b' ' && self.scanned > 3 {
            self.note(seen::POST, ends_with(self.recent, b"POST "));
            self.note(seen::GET, ends_with(self.recent, b"GET "));
            self.note(seen::CONNECT, ends_with(self.recent, b"CONNECT "));
            self.part = Part::Target;
        } else if self.scanned > 16
            || !(byte.is_ascii_uppercase() || byte == b'\r' || byte == b'\n')
        {
            self.part = Part::Foreign;
        }
    }

    #[inline(always)]
    fn in_target(&mut self, byte: u8) {
        if byte == b':' {
            self.host_end = self.scanned - 1;
        } else if ends_with(self.recent, b":443 ") {
            self.seen |= seen::PORT_443;
        } else if ends_with(self.recent, b"/sse ") || ends_with(self.recent, b"/sse?") {
            // Some clients of legacy SSE send no `Accept`.
            self.seen |= seen::EVENT_STREAM;
        } else if ends_with(self.recent, b" HTTP/1.") {
            self.part = Part::Headers;
        } else if ends_with(self.recent, b"* HTTP/2") {
            self.part = Part::Preface;
        } else if byte == b'\n' {
            self.part = Part::Foreign;
        }
    }

    #[inline(always)]
    fn in_headers(&mut self, byte: u8) {
        let recent = self.recent;
        if self.has(seen::IN_LENGTH) && byte.is_ascii_digit() {
            self.content_length =
                (self.content_length * 10 + u32::from(byte - b'0')).min(MAX_LENGTH);
        } else if byte == b'\n' {
            self.seen &= !seen::IN_LENGTH;
            if ends_with(recent, b"\n\r\n") || ends_with(recent, b"\n\n") {
                self.head_length = self.scanned;
                self.part = if self.has(seen::CHUNKED) { Part::ChunkSize } else { Part::Body };
            }
        } else if ends_with(recent, b"-length:") && ends_with(self.older, b"\ncontent") {
            self.content_length = 0;
            self.seen |= seen::IN_LENGTH;
        } else {
            self.note(
                seen::MCP,
                // The last is the end of `Sec-WebSocket-Protocol`.
                ends_with(recent, b"\nmcp-ses")
                    || ends_with(recent, b"\nmcp-met")
                    || ends_with(recent, b"col: mcp"),
            );
            self.note(seen::EVENT_STREAM, ends_with(recent, b"nt-strea"));
            self.note(seen::JSON, ends_with(recent, b"json"));
            self.note(seen::CHUNKED | seen::OPEN_END, ends_with(recent, b"\ntransfe"));
            self.note(seen::EXPECT, ends_with(recent, b"\nexpect:"));
            self.note(seen::OPEN_END, ends_with(recent, b"\nupgrade"));
        }
    }

    #[inline(always)]
    fn in_body(&mut self, byte: u8) {
        self.body.step(byte);
        let (recent, early) = (self.recent, self.scanned - self.head_length < PARAMS_REACH);
        self.note(
            seen::RPC,
            ends_with(recent, b"\"jsonrpc") || (early && ends_with(recent, b"\"params\"")),
        );
        self.note(seen::METHOD, self.body.has_method());
        self.note_hosted();
        self.note(seen::CLOSED, matches!(recent as u16, 0x7d0a | 0x7d0d | 0x5d0a | 0x5d0d));
    }

    #[inline(always)]
    fn note_hosted(&mut self) {
        let is = |start: &[u8; 4], end: &[u8; 8]| {
            ends_with(self.older, start) && ends_with(self.recent, end)
        };
        self.note(seen::HOSTED, is(b"mcp_", b"servers\"") || is(b"\"ser", b"ver_url\""));
    }

    #[inline(always)]
    fn body_is_whole(&self) -> bool {
        if self.has(seen::CHUNKED) {
            self.has(seen::CLOSED)
        } else {
            self.scanned - self.head_length >= self.content_length
        }
    }

    #[inline(always)]
    fn has_seen_enough(&self) -> bool {
        let is_foreign = self.body.first() != 0 && !self.body.opens_like_json();
        let is_whole = !self.has(seen::CHUNKED) && self.body_is_whole();
        is_foreign
            || is_whole
            || self.has(seen::MCP)
            || self.body.is_mcp()
            || self.scanned - self.head_length >= BODY_WINDOW
    }

    #[inline(always)]
    pub fn verdict(&self) -> Verdict {
        // The POST of Streamable HTTP accepts both.
        let hinted = self.has(seen::EVENT_STREAM) && self.has(seen::JSON);
        let word = self.recent as u32;
        match self.part {
            Part::Foreign => Verdict::Foreign,
            Part::Preface => Verdict::Http2,
            Part::Method if matches!(word, 0x50 | 0x504f | 0x504f53 | 0x504f_5354) => {
                Verdict::Unfinished
            }
            Part::Method => Verdict::Foreign,
            _ if self.has(seen::MCP) || self.body.is_mcp() => Verdict::Certain,
            Part::Target | Part::Headers if self.has(seen::POST | seen::CONNECT) => {
                Verdict::Unfinished
            }
            _ if self.has(seen::GET) && self.has(seen::EVENT_STREAM) => Verdict::Possible,
            Part::Target | Part::Headers => Verdict::Pass { size: 0 },
            _ if self.has(seen::CONNECT) => {
                Verdict::Tunnel { host_end: self.host_end, is_for_tls: self.has(seen::PORT_443) }
            }
            _ if self.has(seen::HOSTED) => Verdict::Possible,
            _ if self.body_is_whole() => self.pass(),
            // Only the head, or blanks.
            _ if self.body.first() == 0 && !self.has(seen::JSON) && self.has(seen::EXPECT) => {
                self.pass()
            }
            _ if self.body.first() == 0 && !self.has(seen::JSON) => {
                Verdict::Bodiless { size: self.size() }
            }
            _ if self.body.first() == 0 && self.has(seen::EXPECT) => Verdict::Possible,
            _ if self.body.first() == 0 => Verdict::Unfinished,
            // Perhaps compressed.
            _ if !self.body.opens_like_json() => {
                if hinted {
                    Verdict::Possible
                } else {
                    self.pass()
                }
            }
            _ if self.has(seen::METHOD) => self.pass(),
            _ if self.has(seen::RPC) || hinted => Verdict::Possible,
            _ if self.scanned - self.head_length < ENOUGH_BODY => Verdict::Unfinished,
            _ => self.pass(),
        }
    }

    #[inline(always)]
    fn pass(&self) -> Verdict {
        Verdict::Pass { size: self.size() }
    }

    #[inline(always)]
    fn size(&self) -> u32 {
        let is_known = !self.has(seen::OPEN_END) && self.content_length < MAX_LENGTH;
        if is_known { self.head_length + self.content_length } else { 0 }
    }

    #[inline(always)]
    pub fn head_length(&self) -> u32 {
        self.head_length
    }

    /// Takes a byte of HTTP/2 frames, whose headers are compressed and whose bodies are not.
    #[inline(always)]
    pub fn step_in_frames(&mut self, byte: u8) {
        self.older = self.older << 8 | self.recent >> 56;
        self.recent = self.recent << 8 | u64::from(byte);
        self.body.step(byte);
        self.note(
            seen::RPC,
            ends_with(self.recent, b"\"jsonrpc") || ends_with(self.recent, b"{\"params"),
        );
        self.note_hosted();
        // The end of `application/grpc`, plain and in HPACK's Huffman code.
        self.note(
            seen::GRPC,
            ends_with(self.recent, b"ion/grpc")
                || ends_with(self.recent, b"\x62\x0d\x26\x3d\x4c\x4d\x65\x64"),
        );
    }

    #[inline(always)]
    pub fn verdict_on_frames(&self) -> Verdict {
        if self.has(seen::GRPC) {
            Verdict::Foreign
        } else if self.has(seen::RPC) && self.body.is_mcp() {
            Verdict::Certain
        } else if self.has(seen::HOSTED) || (self.has(seen::RPC) && !self.body.has_method()) {
            Verdict::Possible
        } else {
            Verdict::Unfinished
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::{format, string::String};

    use super::*;

    const CALL: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}}"#;
    const JSON: &str = "Content-Type: application/json\r\n";

    fn post(headers: &str, body: &str) -> String {
        format!(
            "POST /a HTTP/1.1\r\nHost: a\r\n{headers}CONTENT-LENGTH: {}\r\n\r\n{body}",
            body.len()
        )
    }

    fn verdict(packet: &str) -> Verdict {
        let mut scan = RequestScan::default();
        packet.bytes().all(|byte| scan.step(byte));
        scan.verdict()
    }

    #[test]
    fn no_prefix_of_an_mcp_request_passes() {
        let padded =
            format!(r#"{{"params":{{"pad":"{}"}},"method":"tools/call"}}"#, "x".repeat(3000));
        let chunked = format!(
            "POST / HTTP/1.1\r\n{JSON}Transfer-Encoding: chunked\r\n\r\n3\r\n{}\r\n41\r\n{}\r\n",
            &CALL[..3],
            &CALL[3..]
        );
        let opener = r#"{"method":"initialize","params":{"protocolVersion":"2025-11-25"}}"#;
        for request in [
            post(JSON, CALL),
            post(JSON, &padded),
            post(JSON, opener),
            chunked,
            post("Mcp-Session-Id: 1\r\n", "{}"),
        ] {
            for end in 1..=request.len() {
                let found = verdict(&request[..end]);
                assert!(
                    matches!(found, Verdict::Unfinished | Verdict::Possible | Verdict::Certain),
                    "{found:?} for {}",
                    &request[..end]
                );
            }
            assert_ne!(verdict(&request), Verdict::Unfinished);
        }
        let undeclared = post("", CALL).replace("POST", "PUT");
        assert_eq!(verdict(&undeclared), Verdict::Certain);
        assert_eq!(
            verdict(&undeclared.replace(CALL, "")),
            Verdict::Bodiless { size: undeclared.len() as u32 }
        );
        assert_eq!(
            verdict("GET /sse HTTP/1.1\r\nAccept: text/event-stream\r\n\r\n"),
            Verdict::Possible
        );
    }

    #[test]
    fn ordinary_requests_pass_and_their_end_is_known() {
        let streaming = format!("{JSON}Accept: text/event-stream\r\n");
        for request in [
            "GET /tools/call HTTP/1.1\r\nAccept: application/octet-stream\r\n\r\n".into(),
            post(&streaming, r#"{"model":"m","stream":true}"#),
            post(
                JSON,
                &format!(
                    r#"{{"jsonrpc":"2.0","method":"eth_call","params":["{}"]}}"#,
                    "0".repeat(9000)
                ),
            ),
            post(JSON, &format!(r#"{{"id":1,"text":"{}"}}"#, "x".repeat(9000))),
            post("", &format!("a capture: {}", post(JSON, CALL))),
        ] {
            assert_eq!(
                verdict(&request),
                Verdict::Pass { size: request.len() as u32 },
                "{request}"
            );
        }
    }

    #[test]
    fn other_ways_to_a_server_are_noticed() {
        let upgrade = "GET / HTTP/1.1\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: mcp\r\n\r\n";
        assert_eq!(verdict(upgrade), Verdict::Certain);
        assert_eq!(verdict(&upgrade.replace("mcp", "chat")), Verdict::Pass { size: 0 });
        assert_eq!(verdict("GET /a/sse?b HTTP/1.1\r\n\r\n"), Verdict::Possible);
        for body in [r#"{"model":"m","mcp_servers":[]}"#, r#"{"tools":[{"server_url":"a"}]}"#] {
            assert_eq!(verdict(&post(JSON, body)), Verdict::Possible, "{body}");
        }
    }

    #[test]
    fn other_protocols_are_told_apart() {
        for packet in [
            "EHLO a.test\r\n",
            "GET key\r\n",
            "SSH-2.0-x\r\n",
            "HTTP/1.1 200 OK\r\n",
            "PING",
            "\0\0\0\x08",
            "CONNECT {}\r\n",
        ] {
            assert_eq!(verdict(packet), Verdict::Foreign, "{packet}");
        }
        assert_eq!(verdict("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"), Verdict::Http2);
        assert_eq!(
            verdict("CONNECT a.test:443 HTTP/1.1\r\n\r\n"),
            Verdict::Tunnel { host_end: 14, is_for_tls: true }
        );
        assert_eq!(
            verdict("CONNECT a.test:80 HTTP/1.1\r\n\r\n"),
            Verdict::Tunnel { host_end: 14, is_for_tls: false }
        );
    }
}
