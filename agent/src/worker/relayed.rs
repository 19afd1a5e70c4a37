//! The connections that the network gates handed over.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use mcpward_engine::{identity::Identity, web::Location};
use tokio::sync::oneshot;

use super::{
    Worker,
    http::{self, Conduit, Link},
    stderr::Stderr,
};
use crate::{
    lock,
    protocol::{Favour, SessionId, ToSupervisor},
};

/// The supervisor's own time limits on a favour add up to less.
const PATIENCE: Duration = Duration::from_secs(20);

/// The bytes and the descriptor that came with an answer.
type Goods = (Vec<u8>, Option<OwnedFd>);

/// The favours that await the supervisor.
#[derive(Default)]
pub struct Requests {
    waiting: Mutex<HashMap<u64, oneshot::Sender<Result<Goods, String>>>>,
    next: AtomicU64,
}

impl Requests {
    pub fn granted(&self, id: u64, goods: Result<Goods, String>) {
        let _ = lock(&self.waiting).remove(&id).map(|asker| asker.send(goods));
    }
}

pub struct Relayed {
    worker: Arc<Worker>,
    id: SessionId,
    /// The cookie of the caller's network namespace.
    pub network: u64,
    stderr: Mutex<Option<OwnedFd>>,
    learned: Once,
}

pub fn locate(destination: SocketAddr) -> Location {
    Location {
        tls: false,
        host: destination.ip().to_string(),
        port: destination.port(),
        path: String::new(),
    }
}

pub fn start(
    worker: &Arc<Worker>,
    id: SessionId,
    caller: Identity,
    (network, destination): (u64, SocketAddr),
    first: &[u8],
    descriptors: Vec<OwnedFd>,
) -> io::Result<()> {
    let mut descriptors = descriptors.into_iter();
    let (client, stderr) = (descriptors.next(), Mutex::new(descriptors.next()));
    let link =
        Link::Kernel(Relayed { worker: worker.clone(), id, network, stderr, learned: Once::new() });
    let client = std::net::TcpStream::from(
        client.ok_or_else(|| io::Error::other("the worker is out of descriptors"))?,
    );
    let (conduit, first) =
        (Conduit::new(worker.web.clone(), link, caller, locate(destination)), first.into());
    worker.web.spawn(client, |client| async {
        http::front::serve(conduit, http::tune(client)?, first).await
    });
    Ok(())
}

impl Relayed {
    pub async fn request(&self, favour: Favour) -> io::Result<Goods> {
        let requests = &self.worker.requests;
        let (id, (asker, answer)) =
            (requests.next.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&requests.waiting).insert(id, asker);
        self.worker.supervisor.tell(&ToSupervisor::Request { id, connection: self.id, favour });
        let answer = tokio::time::timeout(PATIENCE, answer).await;
        lock(&requests.waiting).remove(&id);
        answer?.map_err(io::Error::other)?.map_err(io::Error::other)
    }

    /// Its destination serves MCP.
    pub fn learn(&self) {
        self.learned.call_once(|| {
            self.worker.supervisor.tell(&ToSupervisor::Learn { connection: self.id })
        });
    }

    pub fn kill_caller(&self) {
        self.worker.supervisor.tell(&ToSupervisor::Kill {
            session: self.id,
            server: false,
            client: true,
        });
    }

    pub async fn say(&self, line: &str) {
        let stderr = lock(&self.stderr).take();
        Stderr::new(stderr).line(line).await;
    }

    /// Whoever reads the caller's stderr should not have to wait for this connection.
    pub fn release_stderr(&self) {
        lock(&self.stderr).take();
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        self.worker.supervisor.tell(&ToSupervisor::Closed { session: self.id });
    }
}
