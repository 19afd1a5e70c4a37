//! Events in the state database. One that is full or locked costs events there, and nothing else.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mcpward_engine::{
    event::{Event, Record},
    policy::Policy,
};
use opentelemetry_sdk::Resource;

use super::{Events, jsonl};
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
        writer.attempt(|store| store.set_fact("resource", &jsonl::described(resource)));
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

    /// Adds what approvers have decided since the last call.
    pub fn add_decisions(&mut self, events: &Events, batch: &mut Vec<Event>) {
        self.attempt(|store| {
            store.take_decisions(&events.shared).map(|news| drop(batch.splice(..0, news)))
        });
    }

    pub fn write(&mut self, policy: &Policy, events: &[Event], records: &[Option<Record>]) {
        if !self.attempt(|store| store.write(policy, events, records)) {
            self.lost += records.iter().flatten().count() as u64;
        }
    }

    /// Returns a gap event that it is too late to queue.
    pub fn keep_up(
        &mut self,
        events: &Events,
        policy: &Arc<Policy>,
        is_last: bool,
    ) -> Option<Event> {
        let works = self.attempt(|store| store.keep_up(policy, &events.shared.pins, is_last));
        let lost = ((works || is_last) && self.lost > 0).then(|| std::mem::take(&mut self.lost))?;
        let gap =
            events.gap_event("database", "the state database could not be written".into(), lost);
        events.extend([gap.clone()].into_iter());
        is_last.then_some(gap)
    }
}
