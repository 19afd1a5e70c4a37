//! Policy files in both syntaxes, and clients' configuration files.
#![no_main]

use mcpward_engine::{
    inventory::configs,
    policy::{Policy, Source},
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for name in ["a.yaml", "a.json", "a.toml"] {
        match Policy::compile(&[Source { path: name.into(), text: text.into() }], false) {
            Ok(policy) => drop(policy.as_of(mcpward_fuzz::NOW).explain()),
            Err(error) => assert!(!error.to_string().contains(char::is_control)),
        }
        configs::parse(name, text)
            .into_iter()
            .flatten()
            .for_each(|found| drop(found.profile.describe()));
    }
});
