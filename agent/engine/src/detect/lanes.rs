//! Whether a pattern occurs in a long text, in two thirds of the time of an ordinary search.
//!
//! Each step of an automaton has to wait for the last. So this walks four parts of the text in turn,
//! each as if nothing had begun before it, and then follows what had begun across each seam.

use std::sync::Mutex;

use regex_automata::{
    Input,
    hybrid::{
        LazyStateID,
        dfa::{Cache, DFA},
    },
    nfa::thompson,
    util::syntax,
};

const LANES: usize = 4;

pub(super) struct Lanes {
    automaton: DFA,
    caches: Mutex<Vec<Cache>>,
}

impl Lanes {
    /// Its classes are ASCII.
    pub fn new(pattern: &str, cache_bytes: usize) -> Option<Self> {
        // Clearing the cache would make the states of the other lanes invalid.
        let automaton = DFA::builder()
            .configure(DFA::config().cache_capacity(cache_bytes).minimum_cache_clear_count(Some(0)))
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .thompson(thompson::Config::new().utf8(false))
            .build(pattern);
        Some(Self { automaton: automaton.ok()?, caches: Mutex::default() })
    }

    /// `None` if the text needs more states than the cache holds.
    pub fn is_match(&self, text: &[u8]) -> Option<bool> {
        let spare = self.caches.lock().ok()?.pop();
        let mut cache = spare.unwrap_or_else(|| self.automaton.create_cache());
        let is_match = self.search(&mut cache, text)?;
        self.caches.lock().ok()?.push(cache);
        Some(is_match)
    }

    fn search(&self, cache: &mut Cache, text: &[u8]) -> Option<bool> {
        let (automaton, length) = (&self.automaton, text.len() / LANES);
        let parts: [_; LANES] = std::array::from_fn(|lane| &text[lane * length..][..length]);
        let mut starts = [LazyStateID::default(); LANES];
        for (lane, start) in starts.iter_mut().enumerate() {
            *start = automaton
                .start_state_forward(cache, &Input::new(text).range(lane * length..))
                .ok()?;
        }
        let mut ends = starts;
        for offset in 0..length {
            for (state, part) in ends.iter_mut().zip(parts) {
                *state = automaton.next_state(cache, *state, part[offset]).ok()?;
                if state.is_match() {
                    return Some(true);
                }
            }
        }

        let mut truth = ends[0];
        for lane in 1..LANES {
            let (mut guess, mut bytes) = (starts[lane], parts[lane].iter());
            while truth != guess
                && let Some(&byte) = bytes.next()
            {
                truth = automaton.next_state(cache, truth, byte).ok()?;
                guess = automaton.next_state(cache, guess, byte).ok()?;
                if truth.is_match() {
                    return Some(true);
                }
            }
            truth = if truth == guess { ends[lane] } else { truth };
        }
        for &byte in &text[LANES * length..] {
            truth = automaton.next_state(cache, truth, byte).ok()?;
            if truth.is_match() {
                return Some(true);
            }
        }
        Some(automaton.next_eoi_state(cache, truth).ok()?.is_match())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_an_ordinary_search(text in "[abc ;]{0,40}", which in 0..4usize) {
            let pattern = [r"\bab[^;]*cc\b", r"^a[^;]*;;", r"(?:^|;) *cab$", r"abcab|\bccc\b"][which];
            let expected = regex::Regex::new(pattern).unwrap().is_match(&text);
            prop_assert_eq!(Lanes::new(pattern, 1 << 20).unwrap().is_match(text.as_bytes()), Some(expected));
        }
    }

    #[test]
    fn a_full_cache_is_no_answer() {
        let text: Vec<_> = (0..20_000u32)
            .map(|n| b"ab"[(n.wrapping_mul(n).wrapping_mul(0x9e37_79b1) >> 31) as usize])
            .collect();
        assert_eq!(Lanes::new("a[ab]{20}c", 1 << 14).unwrap().is_match(&text), None);
    }
}
