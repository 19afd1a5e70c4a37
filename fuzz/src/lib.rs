//! What the targets share.

use std::{sync::LazyLock, time::SystemTime};

use mcpward_engine::policy::{Policy, Source};

pub const NOW: SystemTime = SystemTime::UNIX_EPOCH;

/// Every check that reads a message is on, and the tool `remove_file` is denied.
pub static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    let text = "
server: {tools: {'*': {deny_list: [remove_file]}}, resources: {'*': {deny_list: ['config://*']}}}
forbidden_tool_argument_patterns: [DROP]
forbidden_tool_response_patterns: [PRIVATE]
builtin_patterns: {remediate: true}
pinning: {}
pii_action: warn
default_action: allow
block_egress: true
domain_allowlist: ['*.example.com']
file_path_allowlist: [/srv]
scan: {}";
    Policy::compile(&[Source { path: "a.yaml".into(), text: text.into() }], false).unwrap()
});

/// The first byte chooses a size, and the rest is the input.
pub fn sized(data: &[u8]) -> (usize, &[u8]) {
    data.split_first().map_or((1, data), |(&size, rest)| (usize::from(size) + 1, rest))
}
