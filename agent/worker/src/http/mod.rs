//! The HTTP relay, for connections that the gates hand over and for `mcpward gateway`.
//!
//! A connection starts in [`front`], which copies whatever is not MCP. TLS goes through [`tls`] and
//! back. From its first MCP request on, hyper serves it, and each request is an [`exchange`].

mod answer;
mod bodies;
mod conversations;
mod discovered;
mod events;
mod exchange;
pub mod front;
mod held;
mod keys;
mod model;
mod place;
mod streams;
pub mod tapped;
mod tls;
mod trust;
mod upstream;

use std::{
    convert::Infallible,
    io,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use mcpward_engine::{identity::Identity, web::Location};
use tokio::{net::TcpStream, sync::Semaphore};
use tokio_util::task::LocalPoolHandle;

use self::{conversations::Conversations, place::Place, upstream::Pool};
pub use self::{
    keys::bearer,
    streams::{Stream, tune},
    trust::{HTTP1, HTTP2, Trust, provider},
};
use super::{claim::Claim, hub::Hub, relayed::Relayed};

const MAX_HEADERS: usize = 256;
const MAX_HEAD_BYTES: usize = 256 * 1024;
const MAX_OWN_POSTS: usize = 16;
/// Large enough that flow control does not slow a message down.
const WINDOW_BYTES: u32 = 16 << 20;
/// How long the gateway keeps a connection that sends no request.
pub const GATEWAY_IDLE: Duration = Duration::from_secs(300);

/// After that, nothing more would be judged.
fn upgrades_to_http2(headers: &http::HeaderMap) -> bool {
    let names_it = |protocols: &http::HeaderValue| {
        protocols.as_bytes().windows(2).any(|part| part.eq_ignore_ascii_case(b"h2"))
    };
    headers.get_all(http::header::UPGRADE).iter().any(names_it)
}

/// What every connection shares.
pub struct Web {
    pub hub: Arc<Hub>,
    trust: Trust,
    conversations: Conversations,
    certificates: tls::Certificates,
    pub discovered: discovered::Discovered,
    /// One for each core. A connection and its upstream stay on one, so neither wakes another.
    threads: LocalPoolHandle,
}

impl Web {
    pub fn new(hub: Arc<Hub>, trust: Trust) -> Arc<Self> {
        Arc::new(Self {
            hub,
            trust,
            conversations: Default::default(),
            certificates: Default::default(),
            discovered: Default::default(),
            threads: LocalPoolHandle::new(
                std::thread::available_parallelism().map_or(1, usize::from),
            ),
        })
    }

    /// Serves a client until its connection ends or the agent stops.
    pub fn spawn<F: Future<Output = io::Result<()>> + 'static>(
        &self,
        client: std::net::TcpStream,
        serve: impl FnOnce(TcpStream) -> F + Send + 'static,
    ) {
        // A stopping agent waits until this is dropped.
        let mut orders = self.hub.subscribe();
        self.threads.spawn_pinned(move || async move {
            // A task of its own, so that traffic does not poll the word to stop, which has a lock.
            let mut serving = tokio::task::spawn_local(async {
                client.set_nonblocking(true)?;
                serve(TcpStream::from_std(client)?).await
            });
            tokio::select! {
                result = &mut serving => tracing::debug!("a connection ended: {result:?}"),
                () = async { drop(orders.wait_for(|orders| orders.stop).await) } => {
                    serving.abort();
                    let _ = serving.await;
                }
            }
        });
    }

    /// Records the calls that are still unanswered.
    pub fn close(&self) {
        self.conversations.clear();
    }
}

/// How a connection reached the relay.
pub enum Link {
    Kernel(Relayed),
    /// It did not: this is a copy of it.
    Tap {
        network: u64,
    },
    Gateway {
        peer: IpAddr,
        has_tls: bool,
        rewrite_host: bool,
        /// What the upstream gets in place of the client's.
        authorization: Option<http::HeaderValue>,
    },
}

/// One client's connection, and the way on to its server.
pub struct Conduit {
    web: Arc<Web>,
    link: Link,
    caller: Identity,
    /// What is dialled: an address, the far end of a tunnel, a TLS server name or the gateway's
    /// upstream.
    target: Location,
    /// The `CONNECT` requests that lead to it.
    tunnels: Vec<Bytes>,
    pool: Pool,
    /// For our answers to requests of the server's.
    own_posts: Arc<Semaphore>,
    /// Nearly every request on a connection goes where the last one did.
    last_place: Mutex<Option<Arc<Place>>>,
}

impl Conduit {
    pub fn new(web: Arc<Web>, link: Link, caller: Identity, target: Location) -> Self {
        Self {
            web,
            link,
            caller,
            target,
            tunnels: Vec::new(),
            pool: Pool::default(),
            own_posts: Semaphore::new(MAX_OWN_POSTS).into(),
            last_place: Mutex::default(),
        }
    }

    fn relayed(&self) -> Option<&Relayed> {
        match &self.link {
            Link::Kernel(relayed) => Some(relayed),
            Link::Gateway { .. } | Link::Tap { .. } => None,
        }
    }

    fn claim(&self) -> Claim {
        Claim::new(&self.caller)
    }

    fn is_gateway(&self) -> bool {
        matches!(self.link, Link::Gateway { .. })
    }

    /// Serves the connection until either side ends it.
    pub async fn serve(self, client: Stream) {
        let mut server = auto::Builder::new(TokioExecutor::new());
        let idle = self.is_gateway().then_some(GATEWAY_IDLE);
        server
            .http1()
            .writev(false)
            .preserve_header_case(true)
            .auto_date_header(false)
            .max_headers(MAX_HEADERS)
            .timer(TokioTimer::new())
            .header_read_timeout(idle);
        server
            .http2()
            .auto_date_header(false)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .initial_connection_window_size(WINDOW_BYTES);
        let conduit = Arc::new(self);
        let service = service_fn(move |request| {
            let conduit = conduit.clone();
            async move { Ok::<_, Infallible>(exchange::serve(conduit, request).await) }
        });
        if let Err(error) =
            server.serve_connection_with_upgrades(TokioIo::new(client), service).await
        {
            tracing::debug!("a client's connection failed: {error}");
        }
    }
}
