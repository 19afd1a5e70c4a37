//! The `Mcp-*` headers that repeat part of a request. A router may act on them while policy reads
//! the body, so the two must agree.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderValue};

use super::recognise::METHOD;
use crate::json::Value;

/// The name of a header that says what `message` does not.
pub(crate) fn disagreement(headers: &HeaderMap, message: Value) -> Option<&'static str> {
    let text = |path| message.text(path).ok().flatten();
    headers.iter().find_map(|(name, value)| {
        let (shown, agrees) = match name.as_str() {
            _ if name == METHOD => {
                ("Mcp-Method", text(&["method"]).is_some_and(|method| value == method))
            }
            "mcp-name" => {
                let key: &[_] = match text(&["method"]) {
                    Some("tools/call" | "prompts/get") => &["params", "name"],
                    Some("resources/read") => &["params", "uri"],
                    Some(method) if method.starts_with("tasks/") => &["params", "taskId"],
                    _ => return None,
                };
                ("Mcp-Name", decode(value).is_some_and(|name| Some(&*name) == text(key)))
            }
            // Only the tool's schema says which argument it is, so any will do.
            name if name.starts_with("mcp-param-") => {
                let arguments = message.path(&["params", "arguments"]).ok().flatten();
                (
                    "Mcp-Param",
                    decode(value)
                        .zip(arguments)
                        .is_some_and(|(mirrored, arguments)| holds(arguments, &mirrored)),
                )
            }
            _ => return None,
        };
        (!agrees).then_some(shown)
    })
}

fn decode(value: &HeaderValue) -> Option<String> {
    let text = str::from_utf8(value.as_bytes()).ok()?;
    match text.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(STANDARD.decode(encoded).ok()?).ok(),
        None => Some(text.to_owned()),
    }
}

fn holds(value: Value, mirrored: &str) -> bool {
    match value.as_str() {
        Some(text) => text == mirrored,
        None if value.is_object() => value.entries().any(|(_, member)| holds(member, mirrored)),
        None => {
            value.raw() == mirrored
                || value.raw().parse::<f64>().is_ok_and(|number| mirrored.parse() == Ok(number))
        }
    }
}
