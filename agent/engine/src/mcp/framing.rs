//! Cuts a stdio stream into lines.

use bytes::{Bytes, BytesMut};
/// The longest message that is judged, without its line ending.
pub use mcpward_types::MAX_MESSAGE_BYTES;

use super::{Sniff, sniff};

/// Why a message that is within that limit can be too long.
pub const CROWDED: &str = "its user has too many large messages under way";

/// Every byte of a stream ends up in exactly one frame, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// With its newline, unless the stream ended first.
    Line(Bytes),
    /// A piece of a line that is over the limit.
    Oversized { piece: Bytes, last: bool },
}

impl Frame {
    /// Whether it is JSON by itself, as the rest of a torn line is not.
    pub fn is_whole(&self) -> bool {
        serde_json::from_slice::<serde::de::IgnoredAny>(self.bytes()).is_ok()
    }

    pub fn bytes(&self) -> &Bytes {
        let (Self::Line(bytes) | Self::Oversized { piece: bytes, .. }) = self;
        bytes
    }
}

#[derive(Debug)]
pub struct Framer {
    buffer: BytesMut,
    limit: usize,
    /// How much of `buffer` is known to hold no newline.
    searched: usize,
    /// The length of `buffer` when it was last sniffed without a result.
    sniffed: usize,
    overflowing: bool,
    ended: bool,
}

impl Default for Framer {
    fn default() -> Self {
        Self::with_limit(MAX_MESSAGE_BYTES)
    }
}

impl Framer {
    fn with_limit(limit: usize) -> Self {
        Self {
            buffer: BytesMut::new(),
            limit,
            searched: 0,
            sniffed: 0,
            overflowing: false,
            ended: false,
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The bytes that no frame has yet.
    pub fn pending(&self) -> usize {
        self.buffer.len()
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// Marks the end of the stream, which also ends its last line.
    pub fn end(&mut self) {
        self.ended = true;
    }

    /// Whether the stream has ended and every frame was taken.
    pub fn is_done(&self) -> bool {
        self.ended && self.buffer.is_empty() && !self.overflowing
    }

    /// Takes whatever has arrived, for a stream that is not MCP.
    pub fn take_all(&mut self) -> Bytes {
        self.take(self.buffer.len())
    }

    /// Whether what has arrived is MCP. The work stays linear however slowly a long line comes.
    pub fn sniff(&mut self) -> Sniff {
        const ALWAYS_BELOW: usize = 4096;
        let length = self.buffer.len();
        let newline = memchr::memchr(b'\n', &self.buffer[self.searched..]).is_some();
        let due = newline || self.ended || length < ALWAYS_BELOW || length >= 2 * self.sniffed;
        self.searched = length;
        if !due && length <= self.limit {
            return Sniff::Undecided;
        }
        self.sniffed = length;
        match sniff(&self.buffer) {
            Sniff::Undecided if self.ended => Sniff::Other,
            Sniff::Undecided if length <= self.limit => Sniff::Undecided,
            Sniff::Other => Sniff::Other,
            Sniff::Mcp | Sniff::Undecided => {
                self.searched = 0;
                Sniff::Mcp
            }
        }
    }

    pub fn next_frame(&mut self) -> Option<Frame> {
        let newline = memchr::memchr(b'\n', &self.buffer[self.searched..]);
        let end = newline.map_or(self.buffer.len(), |offset| self.searched + offset + 1);
        let last = newline.is_some() || self.ended;
        let line = &self.buffer[..end];
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let too_long = line.strip_suffix(b"\r").unwrap_or(line).len() > self.limit;
        if too_long || (self.overflowing && (end > 0 || last)) {
            self.overflowing = !last;
            Some(Frame::Oversized { piece: self.take(end), last })
        } else if last && end > 0 {
            Some(Frame::Line(self.take(end)))
        } else {
            self.searched = end;
            None
        }
    }

    fn take(&mut self, length: usize) -> Bytes {
        const KEPT_CAPACITY: usize = 16 * 1024;
        (self.searched, self.sniffed) = (0, 0);
        let taken = self.buffer.split_to(length).freeze();
        // An idle session should not go on owning the space of its largest message.
        if self.buffer.is_empty() && length + self.buffer.capacity() > KEPT_CAPACITY {
            self.buffer = BytesMut::new();
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::json::tests::seeded;

    /// Each line, and whether it came as oversized pieces.
    fn lines(stream: &[u8], chunk: usize) -> Vec<(Vec<u8>, bool)> {
        let mut framer = Framer::with_limit(6);
        let (mut lines, mut pieces) = (Vec::new(), Vec::new());
        for bytes in stream.chunks(chunk).map(Some).chain([None]) {
            match bytes {
                Some(bytes) => framer.push(bytes),
                None => framer.end(),
            }
            while let Some(frame) = framer.next_frame() {
                pieces.extend_from_slice(frame.bytes());
                match frame {
                    Frame::Line(_) => lines.push((std::mem::take(&mut pieces), false)),
                    Frame::Oversized { last: true, .. } => {
                        lines.push((std::mem::take(&mut pieces), true));
                    }
                    Frame::Oversized { .. } => {}
                }
            }
            assert!(framer.buffer.len() <= 7, "an oversized line is not kept");
        }
        assert!(framer.is_done());
        lines
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn frames_are_the_lines_however_the_stream_is_cut(stream in "[a€\r\n]{0,60}", chunk in 1..20usize) {
            let expected: Vec<_> = stream.split_inclusive('\n').map(|line| {
                let bare = line.strip_suffix('\n').unwrap_or(line);
                (line.as_bytes().to_vec(), bare.strip_suffix('\r').unwrap_or(bare).len() > 6)
            }).collect();
            prop_assert_eq!(lines(stream.as_bytes(), chunk), expected);
        }
    }

    #[test]
    fn sniffing_loses_no_line() {
        let mut framer = Framer::default();
        framer.push(b"hello\n{\"meth");
        assert_eq!(framer.sniff(), Sniff::Undecided);
        framer.push(b"od\":\"tools/list\"}\n");
        assert_eq!(framer.sniff(), Sniff::Mcp);
        assert_eq!(framer.next_frame(), Some(Frame::Line("hello\n".into())));
        assert_eq!(framer.next_frame(), Some(Frame::Line("{\"method\":\"tools/list\"}\n".into())));
    }
}
