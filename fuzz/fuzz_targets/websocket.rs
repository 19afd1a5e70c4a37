//! A WebSocket's frames, with compression. The first byte is the size of each read.
#![no_main]

use mcpward_engine::{model::hosted, web::websocket::Reader};
use mcpward_fuzz::sized;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let terms = [(http::header::SEC_WEBSOCKET_EXTENSIONS, "permessage-deflate".parse().unwrap())];
    let ((size, stream), mut reader) = (sized(data), Reader::new(&terms.into_iter().collect()));
    let mut passed = 0;
    for piece in stream.chunks(size) {
        reader.push(piece);
        while let Ok(Some(item)) = reader.next_item() {
            passed += item.frames.len();
            hosted::servers(&item.message.unwrap_or_default());
        }
    }
    assert_eq!(passed + reader.into_rest().len(), stream.len());
});
