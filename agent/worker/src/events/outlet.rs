//! The way of events to the file or the collector. Each has a thread, so that neither delays the
//! other. What one cannot take waits in the spool, and what the spool cannot take is counted.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use mcpward_engine::event::Event;
use mcpward_os::lock;

use super::{Events, queue::Receipt};
use crate::store::spool::Spool;

/// A sink that is this far behind has further events spooled.
const SPOOL_AFTER_BYTES: usize = 4 << 20;
/// For when the spool cannot be written either.
const MAX_QUEUED_BYTES: usize = 32 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub struct Undelivered {
    /// The offset of the first line that did not arrive.
    pub from: usize,
    pub why: String,
}

pub trait Sink: Send + 'static {
    fn deliver(&mut self, lines: &str) -> Result<(), Undelivered>;
}

#[derive(Clone)]
pub struct Batch {
    pub lines: Arc<str>,
    pub _receipt: Option<Arc<Receipt>>,
}

impl Batch {
    fn count(&self) -> u64 {
        memchr::memchr_iter(b'\n', self.lines.as_bytes()).count() as u64
    }
}

#[derive(Default)]
struct State {
    queue: VecDeque<Batch>,
    bytes: usize,
    /// The thread is delivering the first of the queue, or else a batch from the spool.
    has_first: bool,
    is_busy: bool,
    is_failing: bool,
    may_have_spooled: bool,
    /// No gap event tells of these yet.
    lost: u64,
}

pub struct Outlet {
    /// As a gap event names it.
    cause: &'static str,
    events: Arc<Events>,
    /// With this sink's key.
    spool: Option<(Arc<Spool>, String)>,
    state: Mutex<State>,
    changed: Condvar,
}

impl Outlet {
    pub fn start(
        cause: &'static str,
        sink: impl Sink,
        events: &Arc<Events>,
        spool: Option<(Arc<Spool>, String)>,
    ) -> io::Result<Arc<Self>> {
        let state = Mutex::new(State { may_have_spooled: true, ..State::default() });
        let outlet =
            Arc::new(Self { cause, events: events.clone(), spool, state, changed: Condvar::new() });
        let own = outlet.clone();
        thread::Builder::new().name(cause.into()).spawn(move || own.run(sink)).map(|_| outlet)
    }

    /// Returns whether it is in the spool now.
    fn put_by(&self, batch: &Batch) -> bool {
        self.spool.as_ref().is_some_and(|(spool, key)| spool.put(key, &batch.lines, batch.count()))
    }

    pub fn offer(&self, batch: Batch) {
        let is_behind = |state: &State| state.is_failing || state.bytes > SPOOL_AFTER_BYTES;
        let is_behind = is_behind(&lock(&self.state));
        let is_spooled = is_behind && self.put_by(&batch);
        let mut state = lock(&self.state);
        if is_spooled {
            state.may_have_spooled = true;
        } else if state.bytes < MAX_QUEUED_BYTES {
            state.bytes += batch.lines.len();
            state.queue.push_back(batch);
        } else {
            state.lost += batch.count();
            self.events.note_loss(self.cause, batch.count());
        }
        self.changed.notify_all();
    }

    /// With its row, if it is from the spool.
    fn next(&self) -> Option<(Batch, Option<i64>)> {
        let mut state = lock(&self.state);
        state.is_busy = false;
        self.changed.notify_all();
        let is_idle = |state: &mut State| state.queue.is_empty() && !state.may_have_spooled;
        let (mut state, _) = self
            .changed
            .wait_timeout_while(state, LOOK_EVERY, is_idle)
            .unwrap_or_else(PoisonError::into_inner);
        (state.is_busy, state.has_first) = (true, !state.queue.is_empty());
        if let Some(first) = state.queue.front() {
            return Some((first.clone(), None));
        }
        state.may_have_spooled = false;
        drop(state);
        let (spool, key) = self.spool.as_ref()?;
        let (row, lines) = spool.claim(key)?;
        lock(&self.state).may_have_spooled = true;
        Some((Batch { lines: lines.into(), _receipt: None }, Some(row)))
    }

    fn run(&self, mut sink: impl Sink) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let Some((batch, row)) = self.next() else { continue };
            let failure = sink.deliver(&batch.lines).err();
            let rest = failure.as_ref().map(|failure| Batch {
                lines: batch.lines[failure.from..].into(),
                ..batch.clone()
            });
            if let Some(((spool, _), row)) = self.spool.as_ref().zip(row) {
                spool.release(row, rest.as_ref().map(|rest| (&*rest.lines, rest.count())));
            }
            let mut state = lock(&self.state);
            if std::mem::take(&mut state.has_first) && state.queue.pop_front().is_some() {
                state.bytes = state.bytes - batch.lines.len()
                    + rest.as_ref().map_or(0, |rest| rest.lines.len());
                rest.into_iter().for_each(|rest| state.queue.push_front(rest));
            }
            let was_failing = std::mem::replace(&mut state.is_failing, failure.is_some());
            let Some(Undelivered { why, .. }) = failure else {
                pause = SHORTEST_PAUSE;
                continue;
            };
            if !was_failing {
                tracing::warn!("{why}; they wait, and are tried again");
            }
            self.spool_queue(&mut state);
            state.is_busy = false;
            self.changed.notify_all();
            drop(state);
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn spool_queue(&self, state: &mut State) {
        while let Some(batch) = state.queue.pop_front_if(|batch| self.put_by(batch)) {
            (state.bytes, state.may_have_spooled, state.has_first) =
                (state.bytes - batch.lines.len(), true, false);
        }
    }

    fn gap(&self, state: &mut State) -> Option<Event> {
        let words = match self.cause {
            "file" => "events did not reach the event file, and the spool could not keep them",
            _ => "events did not reach the OTLP collector, and the spool could not keep them",
        };
        self.events.tell_of_loss(self.cause, words, std::mem::take(&mut state.lost))
    }

    /// The event that tells of what is lost, once the sink can hear of that itself.
    pub fn take_gap(&self) -> Option<Event> {
        let mut state = lock(&self.state);
        (!state.is_failing && state.bytes < MAX_QUEUED_BYTES).then(|| self.gap(&mut state))?
    }

    /// Delivers what it can by `deadline`, and spools the rest. Returns the event that tells of what
    /// is lost.
    pub fn finish(&self, deadline: Instant) -> Option<Event> {
        let has_more = |state: &mut State| {
            state.is_busy
                || (!state.is_failing && (!state.queue.is_empty() || state.may_have_spooled))
        };
        let waited = self.changed.wait_timeout_while(
            lock(&self.state),
            deadline.saturating_duration_since(Instant::now()),
            has_more,
        );
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        self.spool_queue(&mut state);
        if let Some((spool, key)) = self.spool.as_ref().filter(|_| state.may_have_spooled) {
            spool.give_up_claims();
            if let waiting @ 1.. = spool.waiting(Some(key)) {
                tracing::warn!("{waiting} events wait in the spool for the next start");
            }
        }
        state.bytes = 0;
        let left = state.queue.drain(..).map(|batch| batch.count()).sum();
        self.events.note_loss(self.cause, left);
        state.lost += left;
        if state.lost > 0 {
            tracing::error!("{} events are lost", state.lost);
        }
        self.gap(&mut state)
    }
}
