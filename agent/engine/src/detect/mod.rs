//! Finding things in text, apart from any policy about them.

pub(crate) mod addresses;
pub(crate) mod commands;
pub(crate) mod injection;
pub(crate) mod mask;
pub(crate) mod paths;
pub(crate) mod pii;
pub(crate) mod sensitive;

/// Compiles a pattern that is part of the program.
#[allow(clippy::expect_used, reason = "the tests compile every such pattern")]
pub(crate) fn fixed(pattern: &str) -> regex::Regex {
    regex::Regex::new(pattern).expect("a built-in pattern is valid")
}

#[allow(clippy::expect_used, reason = "the tests compile every such pattern")]
fn fixed_bytes(pattern: &str) -> regex::bytes::Regex {
    regex::bytes::Regex::new(pattern).expect("a built-in pattern is valid")
}

/// Finds the longest of these words that starts first.
#[allow(clippy::expect_used, reason = "the tests build every such search")]
fn literals(words: &[&str], ignores_case: bool) -> aho_corasick::AhoCorasick {
    let mut builder = aho_corasick::AhoCorasick::builder();
    builder
        .match_kind(aho_corasick::MatchKind::LeftmostLongest)
        .kind(Some(aho_corasick::AhoCorasickKind::DFA));
    builder.ascii_case_insensitive(ignores_case).build(words).expect("the words are few")
}
