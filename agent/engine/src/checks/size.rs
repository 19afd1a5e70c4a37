//! `message_threshold`.

use super::{Check, Effect, Finding, Subject};
use crate::identity::Server;

pub(crate) struct Size {
    pub threshold: usize,
}

impl Check for Size {
    fn inspect(&self, subject: &Subject, _: &Server) -> Option<Finding> {
        let threshold = self.threshold;
        match subject {
            Subject::Size { from, bytes } if *bytes > threshold => Some(Finding {
                check: "check_message_size",
                title: "Message size limit exceeded".into(),
                description: format!(
                    "Message size of {bytes} bytes exceeds threshold of {threshold} bytes, sent by the {from:?}"
                ),
                reason: String::new(),
                location: "message".into(),
                content: "N/A".into(),
                effect: Effect::Warn,
            }),
            _ => None,
        }
    }

    fn explain(&self) -> Vec<String> {
        vec![format!("messages over {} bytes", self.threshold)]
    }
}
