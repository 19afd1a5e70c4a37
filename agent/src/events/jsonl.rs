//! Events as JSON Lines.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
};

use mcpward_engine::event::Record;
use opentelemetry_sdk::Resource;
use rustix::event::{PollFd, PollFlags};
use serde::{Serialize, Serializer};
use serde_json::{Value, json, value::RawValue};

use super::{Events, SCOPE};

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    body: &'a Value,
    severity_number: u8,
    severity_text: &'static str,
    attributes: Attributes<'a>,
    scope: Option<&'a RawValue>,
    resource: Option<&'a RawValue>,
}

/// As one JSON object.
pub struct Attributes<'a>(pub &'a [(&'static str, Value)]);

impl Serialize for Attributes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

pub fn described(resource: &Resource) -> Value {
    json!(
        resource
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .collect::<BTreeMap<_, _>>()
    )
}

pub struct Writer {
    file: File,
    scope: Option<Box<RawValue>>,
    resource: Option<Box<RawValue>>,
    /// Events that could not be written, and that no gap event tells of yet.
    lost: u64,
    /// A failed write left half a line.
    torn: bool,
}

impl Writer {
    pub fn new(file: File, resource: &Resource) -> Self {
        let raw = |value: Value| serde_json::value::to_raw_value(&value).ok();
        Self {
            file,
            scope: raw(json!({"name": SCOPE})),
            resource: raw(described(resource)),
            lost: 0,
            torn: false,
        }
    }

    pub fn write(&mut self, events: &Events, records: &[Record]) {
        if records.is_empty() {
            return;
        } else if self.lost > 0 {
            let gap =
                events.gap_event("file", "the event file could not be written".into(), self.lost);
            if self.append(gap.record().as_slice()).is_ok() {
                self.lost = 0;
            }
        }
        if let Err((error, lost)) = self.append(records) {
            if self.lost == 0 {
                tracing::error!("cannot write events: {error}");
            }
            self.lost += lost;
        }
    }

    /// One `write` for whole lines, so that agents can share a file. The error has the number of
    /// records that did not get there.
    fn append(&mut self, records: &[Record]) -> Result<(), (io::Error, u64)> {
        let mut text = if self.torn { vec![b'\n'] } else { Vec::new() };
        for record in records {
            let line = Line {
                time: humantime::format_rfc3339_micros(record.time).to_string(),
                body: &record.body,
                severity_number: record.severity as u8,
                severity_text: record.severity.text(),
                attributes: Attributes(&record.attributes),
                scope: self.scope.as_deref(),
                resource: self.resource.as_deref(),
            };
            serde_json::to_writer(&mut text, &line)
                .map_err(|error| (error.into(), records.len() as u64))?;
            text.push(b'\n');
        }
        let mut rest = &text[..];
        while !rest.is_empty() {
            match self.file.write(rest) {
                Ok(count) => {
                    self.torn = !rest[..count].ends_with(b"\n");
                    rest = &rest[count..];
                }
                // Whoever shares our stdout may have made it non-blocking.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    let _ =
                        rustix::event::poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None);
                }
                Err(error) => {
                    let unwritten = rest.iter().filter(|&&byte| byte == b'\n').count();
                    return Err((error, unwritten.min(records.len()) as u64));
                }
            }
        }
        Ok(())
    }
}
