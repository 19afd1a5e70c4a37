//! The one place where JSON-RPC errors are worded.

use std::sync::Arc;

use serde_json::json;

use crate::checks::Violation;

const DENIED: i32 = -32000;
const PARSE_ERROR: i32 = -32700;

/// Why something was refused. It names the rule and the event, never the content.
#[derive(Clone, Debug)]
pub(super) struct Refusal {
    rule: &'static str,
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
        let error = json!({
            "code": if id.is_some() { DENIED } else { PARSE_ERROR },
            "message": self.line(),
            "data": {"blocked": true, "rule": self.rule, "event_id": self.event},
        });
        format!(r#"{{"jsonrpc":"2.0","id":{},"error":{error}}}"#, id.unwrap_or("null"))
    }
}
