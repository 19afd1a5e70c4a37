//! The readings of the policy's files that no worker has accepted.

use std::collections::VecDeque;

use mcpward_types::Source;

/// A worker says nothing of those that it refuses, so they would pile up.
const MAX_KEPT: usize = 16;

/// A policy's files, or why they cannot be read.
pub type Reading = Result<Vec<Source>, String>;

#[derive(Default)]
pub struct Proposals {
    count: u64,
    /// With their serials. A broken save can follow a good one that is still being compiled.
    open: VecDeque<(u64, Reading)>,
}

impl Proposals {
    /// Returns its serial.
    pub fn add(&mut self, reading: Reading) -> u64 {
        self.count += 1;
        if self.open.len() == MAX_KEPT {
            self.open.pop_front();
        }
        self.open.push_back((self.count, reading));
        self.count
    }

    /// Also forgets those before it.
    pub fn accept(&mut self, serial: u64) -> Option<Vec<Source>> {
        let place = self.open.iter().position(|(known, _)| *known == serial)?;
        self.open.drain(..=place).next_back()?.1.ok()
    }

    pub fn open(&self) -> Vec<(u64, Reading)> {
        self.open.clone().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_save_does_not_hide_the_good_one_before_it() {
        let mut proposals = Proposals::default();
        let [older, good, broken] = ["older", "good", "broken"]
            .map(|text| proposals.add(Ok(vec![Source { path: "a".into(), text: text.into() }])));
        assert_eq!(proposals.accept(good).unwrap()[0].text, "good");
        assert!(proposals.accept(older).is_none());
        assert!(matches!(proposals.open()[..], [(serial, _)] if serial == broken));
    }
}
