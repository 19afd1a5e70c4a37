//! The one place where JSON-RPC errors are worded.

use std::sync::Arc;

use serde_json::json;

use super::session::HEADER_CHECK;
use crate::checks::Violation;

const DENIED: i32 = -32000;
const HEADER_MISMATCH: i32 = -32020;
const INTERNAL_ERROR: i32 = -32603;
const PARSE_ERROR: i32 = -32700;

/// Why something was refused. It names the rule and the event, never the content.
#[derive(Clone, Debug)]
pub(super) struct Refusal {
    pub rule: &'static str,
    file: Option<Arc<str>>,
    reason: String,
    event: u64,
}

impl Refusal {
    pub fn new(violation: &Violation, event: u64) -> Self {
        Self {
            rule: violation.finding.check,
            file: violation.file.clone(),
            reason: violation.finding.reason.clone(),
            event,
        }
    }

    pub fn line(&self) -> String {
        let Self { rule, reason, event, .. } = self;
        let place = self.file.as_ref().map(|file| format!(" in {}", file.escape_debug()));
        let place = place.unwrap_or_default();
        format!("Blocked by mcpward: {reason} (rule {rule}{place}, event {event})")
    }

    /// The error response to the request whose id was written as `id`.
    pub fn response(&self, id: Option<&str>) -> String {
        id.map_or_else(|| self.error("null", PARSE_ERROR), |id| self.error(id, DENIED))
    }

    /// For an HTTP request that holds no JSON-RPC request to answer.
    pub fn notice(&self) -> String {
        self.error("null", DENIED)
    }

    fn error(&self, id: &str, code: i32) -> String {
        let code = if self.rule == HEADER_CHECK { HEADER_MISMATCH } else { code };
        let data = json!({"blocked": true, "rule": self.rule, "event_id": self.event});
        response(id, json!({"code": code, "message": self.line(), "data": data}))
    }
}

/// An error that is not policy's doing.
pub(super) fn failure(id: &str, why: &str) -> String {
    response(id, json!({"code": INTERNAL_ERROR, "message": why}))
}

fn response(id: &str, error: serde_json::Value) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#)
}
