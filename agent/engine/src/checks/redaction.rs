//! Takes personal data, health data and secrets out of a call's arguments.

use super::{Check, Effect, Finding, Subject};
use crate::{
    detect::sensitive::{self, Redactor},
    identity::Server,
};

pub(crate) struct Redaction;

impl Check for Redaction {
    fn inspect(&self, subject: &Subject, _: &Server) -> Option<Finding> {
        let Subject::Outgoing(call) = subject else {
            return None;
        };
        let rewrites = Some(Redactor::CONNECTORS.redact(call.arguments?))
            .filter(|rewrites| !rewrites.is_empty())?;
        let kinds = sensitive::kinds_of(&rewrites).words();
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
