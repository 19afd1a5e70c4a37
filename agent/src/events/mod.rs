//! The audit trail. A relay only queues an event; wording and writing it happen on other threads.

mod jsonl;
mod otlp;

use std::{
    fs::File,
    io,
    sync::{Arc, Condvar, Mutex, PoisonError, mpsc},
    thread,
    time::{Duration, SystemTime},
};

use mcpward_engine::event::{Event, EventIds, Record};
use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;

use crate::lock;

/// Events that may wait for the writer. Further ones are counted, and the count is reported.
const MAX_QUEUED: usize = 64 * 1024;
/// The writer lets events gather for this long, so that a busy relay seldom has to wake it.
const GATHER: Duration = Duration::from_millis(20);
/// How long an exiting agent waits for the file and the collector.
const FLUSH: Duration = Duration::from_secs(4);
const SCOPE: &str = "mcpward";

#[derive(Default)]
pub struct Events {
    pub ids: Arc<EventIds>,
    queue: Mutex<Queue>,
    filled: Condvar,
}

#[derive(Default)]
struct Queue {
    events: Vec<Event>,
    dropped: u64,
    closed: bool,
}

impl Events {
    /// Never waits for I/O.
    pub fn extend(&self, events: impl Iterator<Item = Event>) {
        for event in events {
            let mut queue = lock(&self.queue);
            if queue.events.len() == MAX_QUEUED {
                queue.dropped += 1;
                continue;
            }
            queue.events.push(event);
            if queue.events.len() == 1 {
                self.filled.notify_one();
            }
        }
    }

    pub fn gap(&self, cause: &'static str, description: String, count: u64) {
        self.extend([self.gap_event(cause, description, count)].into_iter());
    }

    fn gap_event(&self, cause: &'static str, description: String, count: u64) -> Event {
        Event::gap(&self.ids, SystemTime::now(), cause, description, count)
    }

    /// Waits for events. `None` once the trail is closed and nothing is left.
    fn next_batch(&self) -> Option<Vec<Event>> {
        let idle = |queue: &mut Queue| queue.events.is_empty() && !queue.closed;
        let queue =
            self.filled.wait_while(lock(&self.queue), idle).unwrap_or_else(PoisonError::into_inner);
        let gathered = self.filled.wait_timeout_while(queue, GATHER, |queue| !queue.closed);
        let (mut queue, _) = gathered.unwrap_or_else(PoisonError::into_inner);
        let mut batch = std::mem::take(&mut queue.events);
        if queue.dropped > 0 {
            let description = "events came faster than they could be written".into();
            batch.push(self.gap_event("queue", description, std::mem::take(&mut queue.dropped)));
        }
        (!batch.is_empty()).then_some(batch)
    }
}

/// The threads behind [`Events`]. Dropping it flushes them.
pub struct Trail {
    pub events: Arc<Events>,
    finished: mpsc::Receiver<()>,
}

impl Trail {
    pub fn start(file: File) -> io::Result<Self> {
        let events = Arc::new(Events::default());
        let (finishing, finished) = mpsc::channel();
        let queue = events.clone();
        thread::Builder::new().name("events".into()).spawn(move || {
            write(&queue, file);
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

fn write(events: &Arc<Events>, file: File) {
    let resource = resource();
    let mut file = jsonl::Writer::new(file, &resource);
    let collector = otlp::Exporter::from_environment(events, resource);
    while let Some(batch) = events.next_batch() {
        // Small pieces stay in the processor's cache.
        for piece in batch.chunks(256) {
            let records: Vec<Record> = piece.iter().map(Event::record).collect();
            file.write(events, &records);
            collector.iter().for_each(|collector| collector.offer(&records));
        }
    }
    if let Some(gap) = collector.and_then(otlp::Exporter::finish) {
        file.write(events, &[gap.record()]);
    }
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
