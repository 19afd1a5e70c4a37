//! The sessions that the supervisor spliced.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
};

use mcpward_engine::{
    identity::{Ecosystem, Identity, Server},
    mcp::End,
};
use tokio::sync::mpsc;

use super::{
    Worker,
    stdio::{Ends, Keeper, News, Relay},
};
use crate::{
    lock,
    protocol::{Kin, SessionId, ToSupervisor},
};

#[derive(Default)]
pub struct Sessions {
    inboxes: Mutex<HashMap<SessionId, mpsc::UnboundedSender<News>>>,
    /// The sessions whose reader has its first line and has not answered yet.
    openings: Mutex<HashMap<SessionId, Opening>>,
    hasher: RandomState,
}

/// A wrapper such as `socat` or `docker run -i` passes its first line on to the real server, which is
/// spliced in turn. That line is how the two sessions are known for one conversation.
struct Opening {
    line: u64,
    head: u32,
    runs_a_container: bool,
    identity: Identity,
}

impl Sessions {
    pub fn tell(&self, id: SessionId, news: News) {
        let _ = lock(&self.inboxes).get(&id).map(|inbox| inbox.send(news));
    }
}

pub fn start(
    worker: &Arc<Worker>,
    id: SessionId,
    identity: Identity,
    kin: Kin,
    first: &[u8],
    descriptors: Vec<OwnedFd>,
) -> io::Result<()> {
    let (inbox, news) = mpsc::unbounded_channel();
    lock(&worker.sessions.inboxes).insert(id, inbox);
    let keeper = Spliced {
        worker: worker.clone(),
        id,
        kin,
        in_container: identity.container.is_some(),
        is_inner: false,
    };
    let mut descriptors = descriptors.into_iter();
    let mut next =
        || descriptors.next().ok_or_else(|| io::Error::other("the worker is out of descriptors"));
    let ends = Ends {
        from_client: next()?,
        to_client: next()?,
        to_server: next()?,
        from_server: next()?,
        stderr: next().ok(),
    };
    tokio::spawn(
        Relay::new(worker.hub.clone(), worker.hub.session(identity), ends, first, keeper, news)?
            .run(),
    );
    Ok(())
}

struct Spliced {
    worker: Arc<Worker>,
    id: SessionId,
    kin: Kin,
    in_container: bool,
    is_inner: bool,
}

impl Keeper for Spliced {
    fn kill(&mut self, end: &End) {
        self.worker.supervisor.tell(&ToSupervisor::Kill {
            session: self.id,
            server: end.server,
            client: end.client,
        });
    }

    fn identify(&mut self) {
        self.worker.supervisor.tell(&ToSupervisor::Identify { session: self.id });
    }

    fn watch_reader(&mut self) {
        self.worker.supervisor.tell(&ToSupervisor::WatchReader { session: self.id });
    }

    fn proven(&mut self, server: &Server) {
        lock(&self.worker.sessions.openings).remove(&self.id);
        // The launch gate could not tell that an inner server has an admitted wrapper.
        if !self.is_inner && lock(&self.worker.known).learn(server) {
            self.worker.publish_gates();
        }
    }

    fn outer_session(&mut self, line: &[u8]) -> Option<Identity> {
        let sessions = &self.worker.sessions;
        let line = sessions.hasher.hash_one(line.trim_ascii());
        let mut openings = lock(&sessions.openings);
        let wraps = |outer: &Opening| {
            self.kin.ancestors.contains(&outer.head)
                || (outer.runs_a_container && self.in_container)
        };
        let id = openings
            .iter()
            .filter(|(_, outer)| outer.line == line && wraps(outer))
            .map(|(&id, _)| id)
            .min()?;
        self.is_inner = true;
        openings.remove(&id).map(|outer| outer.identity)
    }

    fn opening(&mut self, line: &[u8], server: &Server) {
        let sessions = &self.worker.sessions;
        let opening = Opening {
            line: sessions.hasher.hash_one(line.trim_ascii()),
            head: self.kin.head,
            runs_a_container: server
                .packages()
                .iter()
                .any(|package| package.ecosystem == Ecosystem::Oci),
            identity: server.identity().clone(),
        };
        lock(&sessions.openings).insert(self.id, opening);
    }
}

impl Drop for Spliced {
    fn drop(&mut self) {
        lock(&self.worker.sessions.inboxes).remove(&self.id);
        lock(&self.worker.sessions.openings).remove(&self.id);
        self.worker.supervisor.tell(&ToSupervisor::Closed { session: self.id });
    }
}
