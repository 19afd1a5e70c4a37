//! Events in the state database. One that is full or locked costs events there, and nothing else.

use std::time::{Duration, Instant};

use mcpward_engine::{event::Event, policy::Policy};
use opentelemetry_sdk::Resource;

use super::{
    Events,
    entry::{self, Entry},
};
use crate::store;

/// Each try can take the database's whole timeout, which the file and the collector wait out too.
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Writer {
    store: store::Writer,
    /// Events that were not stored, and that no gap event tells of yet.
    lost: u64,
    failed: Option<Instant>,
}

impl Writer {
    pub fn new(store: store::Writer, resource: &Resource) -> Self {
        let mut writer = Self { store, lost: 0, failed: None };
        writer.attempt(|store| store.set_fact("resource", &entry::described(resource)));
        writer
    }

    /// Returns whether it worked.
    fn attempt(&mut self, work: impl FnOnce(&mut store::Writer) -> anyhow::Result<()>) -> bool {
        if self.failed.is_none_or(|failed| failed.elapsed() >= RETRY_AFTER) {
            let result = work(&mut self.store);
            if let (Err(error), None) = (&result, self.failed) {
                tracing::error!("cannot write to the state database: {error:#}");
            }
            self.failed = result.is_err().then(Instant::now);
        }
        self.failed.is_none()
    }

    /// What approvers have decided since the last call.
    pub fn take_decisions(&mut self, events: &Events) -> Vec<Event> {
        let mut decisions = Vec::new();
        self.attempt(|store| store.take_decisions(&events.shared).map(|news| decisions = news));
        decisions
    }

    pub fn write(
        &mut self,
        trail: &Events,
        policy: &Policy,
        events: &[Event],
        entries: &mut [Option<Entry>],
    ) {
        if !self.attempt(|store| store.write(policy, events, entries)) {
            let lost = entries.iter().flatten().count() as u64;
            trail.note_loss("database", lost);
            self.lost += lost;
        }
    }

    /// Returns the events that tell of what the database has lost.
    pub fn keep_up(&mut self, events: &Events, is_last: bool) -> Vec<Event> {
        let mut expired = 0;
        let works = self.attempt(|store| {
            store
                .keep_up(&events.policy(), &events.shared.pins, is_last)
                .map(|count| expired = count)
        });
        events.note_loss("database", expired);
        let lost = if works || is_last { std::mem::take(&mut self.lost) } else { 0 };
        let gaps = [
            ("the state database could not be written", lost),
            ("events waited in the spool for a week, and were never delivered", expired),
        ];
        gaps.into_iter()
            .filter_map(|(words, count)| events.tell_of_loss("database", words, count))
            .collect()
    }
}
