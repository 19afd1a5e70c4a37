//! A policy: one or more files, compiled to checks.

mod compile;
pub(crate) mod file;
mod network;
mod parse;
#[cfg(test)]
mod tests;
pub(crate) mod values;

use std::{fmt::Write, sync::Arc};

pub(crate) use file::OnViolation;
pub use parse::{PolicyError, Source};

use crate::{
    checks::{Check, Subject, Violation, Watch},
    identity::Server,
    web::{HostPattern, Location, TlsPlan},
};

struct Rule {
    check: Box<dyn Check>,
    enforced: bool,
    /// It is not meant ever to block.
    is_advice: bool,
    on_violation: OnViolation,
    /// The base name of the file it came from. The rules that are on by default have none.
    file: Option<Arc<str>>,
}

#[derive(Clone)]
pub struct Policy {
    rules: Arc<[Rule]>,
    enforces: bool,
    warnings: Vec<String>,
    watch: Watch,
    hosts: network::Hosts,
}

impl Policy {
    /// Compiles each file by itself. With `observe`, nothing enforces, whatever the files say.
    pub fn compile(sources: &[Source], observe: bool) -> Result<Self, PolicyError> {
        let mut compiler = compile::Compiler::new(observe);
        for source in sources {
            compiler.add(source)?;
        }
        Ok(compiler.finish())
    }

    /// The same rules for copies of messages, which it is too late to block.
    pub fn observing(&self) -> Self {
        Self { enforces: false, ..self.clone() }
    }

    /// The JSON Schema of a policy file.
    pub fn schema() -> serde_json::Value {
        schemars::schema_for!(file::File).to_value()
    }

    /// Whether any rule blocks. If none does, no message is ever changed or refused.
    pub fn enforces(&self) -> bool {
        self.enforces
    }

    /// What the files ask for that will not happen.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    pub fn tls_plan(&self, host: &Location) -> TlsPlan {
        self.hosts.plan(host, self.enforces)
    }

    pub(crate) fn enforcing_tls_plan(&self, host: &Location) -> TlsPlan {
        self.hosts.plan(host, true)
    }

    /// What the policy will do, in words.
    pub fn explain(&self) -> String {
        let mut text = String::new();
        for rules in self.rules.chunk_by(|a, b| a.file == b.file) {
            let _ = writeln!(
                text,
                "{}:",
                rules[0].file.as_deref().unwrap_or("By default").escape_debug()
            );
            for rule in rules {
                let (verb, then) = match (rule.enforced, rule.on_violation) {
                    (false, _) => ("Report", ""),
                    (true, OnViolation::Block) => ("Block", ""),
                    (true, OnViolation::KillServer) => ("Block", ", and kill the server"),
                    (true, OnViolation::KillClient) => ("Block", ", and kill the client"),
                };
                for what in rule.check.explain() {
                    let _ = writeln!(
                        text,
                        "  {verb} {}{then}.",
                        what.replace(char::is_control, "\u{fffd}")
                    );
                }
            }
        }
        let named = |hosts: &[HostPattern]| {
            hosts
                .iter()
                .map(HostPattern::to_string)
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect::<Vec<_>>()
                .join(", ")
        };
        let terminated =
            if self.enforces { "TLS is terminated for" } else { "Only connection rules apply to" };
        for (hosts, what) in [
            (&self.hosts.inspect, terminated),
            (&self.hosts.passthrough, "TLS is passed through to"),
            (&self.hosts.ignore, "TLS is left alone for"),
        ] {
            if !hosts.is_empty() {
                let _ = writeln!(text, "{what}: {}.", named(hosts));
            }
        }
        if !self.watch.every_host {
            text += "HTTPS to a host that the policy does not name is seen only where the client uses OpenSSL.\n";
        }
        text + if self.enforces {
            "Messages that are malformed, ambiguous or over a limit are blocked too.\n"
        } else {
            "No rule enforces, so nothing is blocked.\n"
        }
    }

    pub(crate) fn inspect(&self, subject: &Subject, server: &Server) -> Vec<Violation> {
        let violation = |rule: &Rule| {
            let finding = rule.check.inspect(subject, server)?;
            Some(Violation {
                finding,
                enforced: rule.enforced && self.enforces,
                is_advice: rule.is_advice,
                on_violation: rule.on_violation,
                file: rule.file.clone(),
            })
        };
        self.rules.iter().filter_map(violation).collect()
    }
}
