//! The audit trail. A relay only queues an event; wording and writing it happen on other threads.

mod database;
mod jsonl;
mod otlp;

use std::{
    fs::File,
    sync::{Arc, Condvar, Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use mcpward_engine::{
    event::{Event, Record, Shared},
    policy::Policy,
};
use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;

pub use self::jsonl::Attributes;
use crate::{lock, store};

/// Events that may wait for the writer. Further ones are counted, and the count is reported.
const MAX_QUEUED: usize = 64 * 1024;
/// The writer lets events gather for this long, so that a busy relay seldom has to wake it.
const GATHER: Duration = Duration::from_millis(20);
/// How long an exiting agent waits for the file and the collector.
const FLUSH: Duration = Duration::from_secs(4);
/// Recorded content that may wait too.
const MAX_QUEUED_BYTES: usize = 64 << 20;
/// How often an idle writer looks for pins and approvals that another process has changed.
const LOOK_EVERY: Duration = Duration::from_millis(250);
pub const SCOPE: &str = "mcpward";

pub struct Events {
    pub shared: Arc<Shared>,
    /// The policy in force, by which a server's coverage goes.
    policy: Mutex<Arc<Policy>>,
    queue: Mutex<Queue>,
    filled: Condvar,
}

#[derive(Default)]
struct Queue {
    events: Vec<Event>,
    bytes: usize,
    dropped: u64,
    closed: bool,
}

impl Events {
    /// Never waits for I/O.
    pub fn extend(&self, events: impl Iterator<Item = Event>) {
        for event in events {
            let mut queue = lock(&self.queue);
            if queue.events.len() == MAX_QUEUED || queue.bytes + event.weight() > MAX_QUEUED_BYTES {
                queue.dropped += 1;
                continue;
            }
            queue.bytes += event.weight();
            queue.events.push(event);
            if queue.events.len() == 1 {
                self.filled.notify_one();
            }
        }
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        *lock(&self.policy) = policy;
    }

    pub fn gap(&self, cause: &'static str, description: String, count: u64) {
        self.extend([self.gap_event(cause, description, count)].into_iter());
    }

    fn gap_event(&self, cause: &'static str, description: String, count: u64) -> Event {
        Event::gap(&self.shared, SystemTime::now(), cause, description, count)
    }

    /// Waits a while for events. Also returns whether these are the last.
    fn next_batch(&self) -> (Vec<Event>, bool) {
        let idle = |queue: &mut Queue| queue.events.is_empty() && !queue.closed;
        let (queue, _) = self
            .filled
            .wait_timeout_while(lock(&self.queue), LOOK_EVERY, idle)
            .unwrap_or_else(PoisonError::into_inner);
        let gathered = self
            .filled
            .wait_timeout_while(queue, GATHER, |queue| !queue.closed && !queue.events.is_empty());
        let (mut queue, _) = gathered.unwrap_or_else(PoisonError::into_inner);
        let mut batch = std::mem::take(&mut queue.events);
        queue.bytes = 0;
        if queue.dropped > 0 {
            let description = "events came faster than they could be written".into();
            batch.push(self.gap_event("queue", description, std::mem::take(&mut queue.dropped)));
        }
        (batch, queue.closed)
    }
}

pub struct Keeping {
    pub policy: Arc<Policy>,
    pub records_content: bool,
    /// The policy holds for every server in the inventory.
    pub is_daemon: bool,
}

/// The threads behind [`Events`]. Dropping it flushes them.
pub struct Trail {
    pub events: Arc<Events>,
    finished: mpsc::Receiver<()>,
}

impl Trail {
    pub fn start(
        file: File,
        database: Option<rusqlite::Connection>,
        keeping: Keeping,
    ) -> Result<Self> {
        let shared = Arc::new(Shared::new(keeping.records_content));
        let store = database
            .map(|database| store::Writer::new(database, keeping.is_daemon, &shared.pins))
            .transpose()?;
        let events = Arc::new(Events {
            shared,
            policy: Mutex::new(keeping.policy),
            queue: Mutex::default(),
            filled: Condvar::new(),
        });
        let (finishing, finished) = mpsc::channel();
        let queue = events.clone();
        thread::Builder::new().name("events".into()).spawn(move || {
            write(&queue, file, store);
            drop(finishing);
        })?;
        Ok(Self { events, finished })
    }
}

impl Drop for Trail {
    fn drop(&mut self) {
        lock(&self.events.queue).closed = true;
        self.events.filled.notify_one();
        if self.finished.recv_timeout(FLUSH) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::error!("the last events were not written within {FLUSH:?}");
        }
    }
}

fn write(events: &Arc<Events>, file: File, store: Option<store::Writer>) {
    let resource = resource();
    let mut file = jsonl::Writer::new(file, &resource);
    let mut database = store.map(|store| database::Writer::new(store, &resource));
    let collector = otlp::Exporter::from_environment(events, resource);
    let mut is_last = false;
    while !is_last {
        let mut batch;
        (batch, is_last) = events.next_batch();
        database.iter_mut().for_each(|database| database.add_decisions(events, &mut batch));
        let policy = lock(&events.policy).clone();
        // Small pieces stay in the processor's cache.
        for piece in batch.chunks(1024) {
            let records: Vec<Option<Record>> = piece.iter().map(Event::record).collect();
            database.iter_mut().for_each(|database| database.write(&policy, piece, &records));
            let records: Vec<_> = records.into_iter().flatten().collect();
            file.write(events, &records);
            collector.iter().for_each(|collector| collector.offer(&records));
        }
        let gap = database.as_mut().and_then(|database| database.keep_up(events, &policy, is_last));
        file.write(events, gap.and_then(|gap| gap.record()).as_slice());
    }
    file.write(
        events,
        collector.and_then(otlp::Exporter::finish).and_then(|gap| gap.record()).as_slice(),
    );
}

/// What `OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES` say, over our defaults.
fn resource() -> Resource {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = std::env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty());
    Resource::builder_empty()
        .with_service_name(SCOPE)
        .with_attributes([
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("host.name", host),
        ])
        .with_detector(Box::new(opentelemetry_sdk::resource::EnvResourceDetector::new()))
        .with_attributes(name.map(|name| KeyValue::new("service.name", name)))
        .build()
}
