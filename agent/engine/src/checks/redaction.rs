//! Takes personal data, health data and secrets out of a call's arguments.

use std::collections::BTreeSet;

use super::{Check, Effect, Finding, Subject};
use crate::{detect::sensitive, identity::Server};

pub(crate) struct Redaction;

impl Check for Redaction {
    fn inspect(&self, subject: &Subject, _: &Server) -> Option<Finding> {
        let Subject::Outgoing(call) = subject else {
            return None;
        };
        let rewrites = sensitive::redact(call.arguments?);
        let kinds: BTreeSet<_> =
            rewrites.iter().flat_map(|rewrite| &rewrite.kinds).map(|kind| kind.label()).collect();
        let kinds = Some(kinds.into_iter().collect::<Vec<_>>().join(", "))
            .filter(|kinds| !kinds.is_empty())?;
        Some(Finding {
            check: "redact_sensitive_arguments",
            title: "Sensitive data in tool arguments".into(),
            description: format!("The arguments hold: {kinds}"),
            reason: "sensitive data in its arguments is redacted".into(),
            location: "arguments".into(),
            content: kinds,
            effect: Effect::Rewrite(rewrites),
        })
    }

    fn explain(&self) -> Vec<String> {
        vec!["personal data, health data and secrets in tool arguments".into()]
    }
}
