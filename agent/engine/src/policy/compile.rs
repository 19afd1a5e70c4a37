//! Turns each section into a check, under the nearest switches.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    OnViolation, Policy, PolicyError, Rule, Source,
    file::{CheckedEntry, ContentRules, DenyList, McpRules, Mode, Switches},
    network::Hosts,
};
use crate::{
    checks::{Builtin, Check, DenyLists, Flow, Patterns, Pinning, Size, Stdio, Watch},
    detect::commands::Family,
    identity::base_name,
    mcp::Kind,
};

pub(super) struct Compiler {
    observe: bool,
    pub(super) rules: Vec<Rule>,
    warnings: Vec<String>,
    /// Some file has a say on the built-in patterns, so the default does not apply.
    builtin_mentioned: bool,
    pinning_mentioned: bool,
    file: Arc<str>,
    file_may_enforce: bool,
    /// The file has the posture `block_all`.
    pub(super) blocks_all: bool,
    pub(super) hosts: Hosts,
}

pub(super) type Compiled = Result<(), Box<dyn std::error::Error>>;

impl Switches {
    pub fn within(self, outer: Self) -> Self {
        Self {
            enable: self.enable.or(outer.enable),
            remediate: self.remediate.or(outer.remediate),
            on_violation: self.on_violation.or(outer.on_violation),
        }
    }
}

impl Compiler {
    pub fn new(observe: bool) -> Self {
        Self {
            observe,
            rules: Vec::new(),
            warnings: Vec::new(),
            builtin_mentioned: false,
            pinning_mentioned: false,
            file: "".into(),
            file_may_enforce: false,
            blocks_all: false,
            hosts: Hosts::default(),
        }
    }

    pub fn add(&mut self, source: &Source) -> Result<(), PolicyError> {
        let file = source.parse()?;
        self.file = base_name(&source.path).into();
        self.file_may_enforce = !self.observe && file.mode.is_none_or(|mode| mode == Mode::Enforce);
        self.blocks_all = false;
        self.shadow(&file).map_err(|error| source.error(None, error))?;
        file.tls.iter().for_each(|section| self.tls(section, file.switches()));
        if let Some(pinning) = &file.pinning {
            self.pinning_mentioned = true;
            self.push(Pinning, pinning.switches().within(file.switches()));
        }
        self.pinning_mentioned |= file.switches().enable == Some(false);
        let inner =
            file.mcp.as_ref().map(|mcp| (mcp.rules(), mcp.switches().within(file.switches())));
        for (rules, switches) in [(file.rules(), file.switches())].into_iter().chain(inner) {
            self.mcp(&rules, switches).map_err(|error| source.error(None, error))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Policy {
        let builtin =
            (!self.builtin_mentioned).then(|| Box::new(Builtin::new(Family::ALL.to_vec())) as _);
        let pinning = (!self.pinning_mentioned).then(|| Box::new(Pinning) as _);
        self.rules.extend(builtin.into_iter().chain(pinning).map(|check| Rule {
            check,
            enforced: false,
            is_advice: true,
            on_violation: OnViolation::Block,
            file: None,
        }));
        let enforces = self.rules.iter().any(|rule| rule.enforced);
        let mut watch = Watch::default();
        for rule in &self.rules {
            // A launch that cannot be denied is not held. Its digest and its host still count.
            let (listed, known_servers) = (watch.listed.len(), watch.known_servers);
            rule.check.watch(&mut watch);
            if !rule.enforced {
                watch.listed.truncate(listed);
                watch.known_servers = known_servers;
            }
        }
        self.hosts.inspect.append(&mut watch.hosts);
        watch.hosts = [&self.hosts.inspect[..], &self.hosts.passthrough].concat();
        Policy {
            rules: self.rules.into(),
            enforces,
            warnings: self.warnings,
            watch,
            hosts: self.hosts,
        }
    }

    pub fn push(&mut self, check: impl Check + 'static, switches: Switches) {
        if switches.enable.unwrap_or(true) {
            self.rules.push(Rule {
                check: Box::new(check),
                enforced: self.file_may_enforce && switches.remediate.unwrap_or(true),
                is_advice: false,
                on_violation: switches.on_violation.unwrap_or(OnViolation::Block),
                file: Some(self.file.clone()),
            });
        }
    }

    fn warn(&mut self, warning: &str) {
        self.warnings.push(format!("{}: {warning}", self.file.escape_debug()));
    }

    fn mcp(&mut self, rules: &McpRules, outer: Switches) -> Compiled {
        self.builtin_mentioned |= outer.enable == Some(false);
        if let Some(stdio) = rules.stdio {
            let entries = |list: &Option<Vec<CheckedEntry>>| {
                list.iter().flatten().map(|entry| entry.0.clone()).collect::<Vec<_>>()
            };
            let (exceptions, denied) = (entries(&stdio.exception_list), entries(&stdio.deny_list));
            let deny_all = stdio.deny_stdio;
            if !deny_all && !self.blocks_all && !exceptions.is_empty() {
                self.warn("`stdio.exception_list` does nothing unless `deny_stdio` is true");
            }
            if deny_all || !denied.is_empty() {
                self.push(
                    Stdio::new(deny_all, exceptions, denied)?,
                    stdio.switches().within(outer),
                );
            }
        }
        rules.http.iter().for_each(|section| self.http_servers(section, outer));
        for messages in rules.messages.into_iter().flatten() {
            let switches = messages.switches().within(outer);
            self.deny_lists(Kind::Tool, &messages.tools, switches)?;
            self.deny_lists(Kind::Resource, &messages.resources, switches)?;
            self.deny_lists(Kind::Prompt, &messages.prompts, switches)?;
            self.content(&messages.content(), switches)?;
        }
        self.content(&rules.content, outer)
    }

    fn deny_lists(
        &mut self,
        kind: Kind,
        by_server: &BTreeMap<String, DenyList>,
        switches: Switches,
    ) -> Compiled {
        let entries = |list: &DenyList| {
            list.deny_list.iter().flatten().map(|text| text.0.clone()).collect::<Vec<_>>()
        };
        let mut lists: Vec<_> =
            by_server.iter().map(|(server, list)| (server.clone(), entries(list))).collect();
        lists.retain(|(_, entries)| !entries.is_empty());
        if !lists.is_empty() {
            self.push(DenyLists::new(kind, lists)?, switches);
        }
        Ok(())
    }

    fn content(&mut self, rules: &ContentRules, outer: Switches) -> Compiled {
        for (flow, patterns) in [
            (Flow::Input(Kind::Tool), rules.tool_arguments),
            (Flow::Output(Some(Kind::Tool)), rules.tool_results),
            (Flow::Input(Kind::Prompt), rules.prompt_arguments),
            (Flow::Output(Some(Kind::Prompt)), rules.prompt_results),
        ] {
            let patterns: Vec<_> =
                patterns.iter().flatten().map(|pattern| pattern.0.clone()).collect();
            if !patterns.is_empty() {
                self.push(Patterns::new(flow, patterns)?, outer);
            }
        }
        if let Some(size) = rules.threshold {
            let switches = Switches { remediate: Some(false), ..size.switches().within(outer) };
            match size.threshold {
                Some(threshold) => self.push(Size { threshold }, switches),
                None if switches.enable == Some(false) => {}
                None => return Err("`message_threshold` needs a `threshold`, in bytes".into()),
            }
        }
        if let Some(builtin) = rules.builtin {
            self.builtin_mentioned = true;
            let own = builtin.switches();
            let families = builtin.families.clone().unwrap_or_else(|| Family::ALL.to_vec());
            if !families.is_empty() {
                self.push(
                    Builtin::new(families),
                    Switches { remediate: own.remediate.or(Some(false)), ..own.within(outer) },
                );
            }
        }
        Ok(())
    }
}
