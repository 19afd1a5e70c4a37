use loona_hpack::Encoder;
use proptest::prelude::*;

use super::*;
use crate::{
    json::tests::seeded,
    mcp::Peer::{Client, Server},
};

/// What the parts say, with each body's pieces joined. An empty call stands for lost bytes.
fn read(calls: &[(Peer, Vec<u8>)], chunk: usize) -> String {
    let (mut wire, mut text, mut is_lost) = (Wire::default(), String::new(), false);
    for (from, bytes) in calls {
        is_lost |= bytes.is_empty();
        let (start, rest) = bytes.split_at(bytes.len().min(9));
        for piece in [start].into_iter().chain(rest.chunks(chunk)).filter(|piece| !piece.is_empty())
        {
            for part in wire.feed(*from, piece, std::mem::take(&mut is_lost)) {
                text += &match part {
                    Part::Request(stream, head) => {
                        format!("[{stream} {} {}]", head.method(), head.uri())
                    }
                    Part::Response(stream, head) => {
                        format!("[{stream} {}]", head.status().as_u16())
                    }
                    Part::Data(.., bytes) => String::from_utf8_lossy(&bytes).into_owned(),
                    Part::End(..) => ".".into(),
                    Part::Reset(_) => String::new(),
                    other => format!("<{other:?}>"),
                };
            }
        }
    }
    text
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

fn block(encoder: &mut Encoder, path: &str) -> Vec<u8> {
    let headers = [
        (":method", "POST"),
        (":scheme", "https"),
        (":authority", "a.test"),
        (":path", path),
        ("x-a", "b"),
    ];
    encoder.encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())))
}

const POST: &str = "POST /a HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc";
const STREAM: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nde\r\n1\r\nf\r\n";

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn http1_reads_the_same_however_it_is_cut(chunk in 1..40usize) {
        let calls = [
            (Client, POST.to_owned()),
            (Server, format!("HTTP/1.1 100 Continue\r\n\r\n{STREAM}0\r\nA: b\r\n\r\n")),
            (Client, "HEAD /b HTTP/1.1\r\n\r\n".into()),
            (Server, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into()),
            (Client, "POST /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\ng\r\n".into()),
            (Server, "HTTP/1.0 202 Accepted\r\n\r\nh".into()),
            (Client, "0\r\n\r\n".into()),
        ];
        let expected = "[1 POST /a]abc.[1 200]def.[2 HEAD /b].[2 200].[3 POST /c]g.[3 202]h";
        prop_assert_eq!(read(&calls.map(|(from, text)| (from, text.into())), chunk), expected);
    }

    #[test]
    fn http2_reads_the_same_however_it_is_cut(chunk in 1..40usize) {
        let mut encoder = Encoder::new();
        let (first, second) = (block(&mut encoder, "/a"), block(&mut encoder, "/b"));
        let requests = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            frame(4, 0, 0, b""),
            frame(1, 0x20, 1, &[&[0; 5], &first[..4]].concat()),
            frame(9, 4, 1, &first[4..]),
            frame(1, 5, 3, &second),
            frame(0, 9, 1, b"\x02abc\0\0"),
        ];
        let calls = [(Client, requests.concat()), (Server, [frame(1, 4, 3, &[0x88]), frame(0, 1, 3, b"de")].concat())];
        prop_assert_eq!(read(&calls, chunk), "[1 POST https://a.test/a][3 POST https://a.test/b].abc.[3 200]de.");
    }

    #[test]
    fn no_bytes_are_a_panic(
        start in prop::sample::select(vec![POST, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "\0"]),
        frames in prop::collection::vec((any::<bool>(), 0..10u8, any::<u8>(), prop::collection::vec(any::<u8>(), 0..20)), 0..12),
    ) {
        let frames = frames.iter().map(|(is_client, kind, flags, payload)| (if *is_client { Client } else { Server }, frame(*kind, *flags, 1, payload)));
        let calls: Vec<_> = [(Client, start.into())].into_iter().chain(frames).collect();
        prop_assert_eq!(read(&calls, 99).starts_with("[1 POST /a]abc."), start == POST);
    }
}

#[test]
fn the_next_message_is_found_after_a_loss() {
    let calls = [
        (Client, POST),
        (Server, STREAM),
        (Server, ""),
        (Server, "g"),
        (Client, ""),
        (Client, "bc"),
        (Client, POST),
        (Server, STREAM),
    ];
    let expected =
        "[1 POST /a]abc.[1 200]def<Lost(Server)>g<Lost(Client)>[2 POST /a]abc.[2 200]def";
    assert_eq!(read(&calls.map(|(from, text)| (from, text.into())), 99), expected);

    let mut encoder = Encoder::new();
    let [_missed, later] = ["/a", "/b"].map(|path| block(&mut encoder, path));
    assert_eq!(read(&[(Client, frame(1, 5, 3, &later))], 99), "[3 POST https://a.test/b].");
}
