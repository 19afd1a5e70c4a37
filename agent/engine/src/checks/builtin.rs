//! `builtin_patterns`.

use super::{Check, Finding, Flow, Subject, content::Hit};
use crate::{
    detect::commands::{Detector, Family},
    identity::Server,
    mcp::Kind,
};

const MAX_PATH: usize = 4096;

pub(crate) struct Builtin {
    families: Vec<Family>,
    detector: Detector,
}

impl Builtin {
    pub fn new(families: Vec<Family>) -> Self {
        Self { detector: Detector::new(&families), families }
    }
}

impl Check for Builtin {
    fn inspect(&self, subject: &Subject, _: &Server) -> Option<Finding> {
        let Subject::Text(content) = subject else {
            return None;
        };
        const WHAT: &str = "a built-in risky pattern";
        let search = |text: &str| {
            let (rule, span) = match content.flow {
                Flow::Input(Kind::Resource) => {
                    let decoded = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
                    (self.detector.in_request(&decoded)?.0, 0..text.len())
                }
                Flow::Input(_) => self.detector.in_request(text).or_else(|| {
                    let is_path =
                        text.len() <= MAX_PATH && (text.contains("//") || text.contains("/./"));
                    let plain = is_path.then(|| text.replace("/./", "/").replace("//", "/"))?;
                    Some((self.detector.in_request(&plain)?.0, 0..text.len()))
                })?,
                Flow::Output(_) => self.detector.in_result(text)?,
            };
            Some(Hit { label: format!("built-in {}/{}", rule.family.key(), rule.name), span })
        };
        let is_request = matches!(content.flow, Flow::Input(_));
        content
            .find(content.flow, WHAT, &search)
            .or_else(|| is_request.then(|| content.find_command(WHAT, &search))?)
    }

    fn explain(&self) -> Vec<String> {
        let families: Vec<_> = self.families.iter().map(|family| family.key()).collect();
        vec![format!("messages that match the built-in patterns ({})", families.join(", "))]
    }
}
