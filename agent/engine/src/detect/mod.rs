//! Finding things in text, apart from any policy about them.

pub(crate) mod addresses;
pub(crate) mod commands;
pub(crate) mod mask;
pub(crate) mod sensitive;

/// Compiles a pattern that is part of the program.
#[allow(clippy::expect_used, reason = "the tests compile every such pattern")]
pub(crate) fn fixed(pattern: &str) -> regex::Regex {
    regex::Regex::new(pattern).expect("a built-in pattern is valid")
}
