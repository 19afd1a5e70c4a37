//! Accepts connections, with or without TLS, until told to stop.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    args::Serve,
    fleet::Fleet,
    hosts::{contacts, news},
};

/// Further clients wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 100_000;
/// The kernel cuts it down to `net.core.somaxconn`. Every host connects anew after a restart.
const BACKLOG: i32 = 65_535;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also how long a connection may be idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 * 1024;

pub struct Door {
    addresses: Vec<SocketAddr>,
    tls: Option<TlsAcceptor>,
}

impl Door {
    pub fn new(flags: &Serve) -> Result<Self> {
        let addresses = flags
            .listen
            .trim()
            .to_socket_addrs()
            .context("--listen needs an address and a port")?
            .collect();
        let tls = flags.tls_cert.as_ref().zip(flags.tls_key.as_ref()).map(|(chain, key)| {
            let chain = CertificateDer::pem_file_iter(chain)
                .and_then(Iterator::collect)
                .context("cannot read --tls-cert")?;
            let key = PrivateKeyDer::from_pem_file(key).context("cannot read --tls-key")?;
            let config = rustls::ServerConfig::builder_with_provider(
                rustls::crypto::aws_lc_rs::default_provider().into(),
            )
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .context("--tls-cert and --tls-key are unusable")?;
            anyhow::Ok(Arc::new(config).into())
        });
        Ok(Self { addresses, tls: tls.transpose()? })
    }

    pub fn listen(&self) -> Result<std::net::TcpListener> {
        let listener = std::net::TcpListener::bind(&self.addresses[..])
            .with_context(|| format!("cannot listen on {:?}", self.addresses))?;
        rustix::net::listen(&listener, BACKLOG)?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    pub async fn serve(self, listener: std::net::TcpListener, fleet: &'static Fleet) -> Result<()> {
        let (listener, mut terminate, mut interrupt) = (
            TcpListener::from_std(listener)?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        tokio::spawn(news::follow(fleet));
        tokio::spawn(contacts::keep_writing(fleet));
        tokio::spawn(fleet.keep_tidy());
        let address = listener.local_addr()?;
        if !fleet.is_secure && !address.ip().is_loopback() {
            tracing::warn!(
                "hosts on other machines accept only HTTPS; give --tls-cert, or --public-url behind a proxy that has TLS"
            );
        }
        eprintln!(
            "mcpward-fleet: ready: listening on {}://{address}",
            if self.tls.is_some() { "https" } else { "http" }
        );
        let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
        tokio::select! {
            () = self.accept(listener, super::router(fleet)) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        contacts::flush(fleet).await;
        Ok(())
    }

    async fn accept(&self, listener: TcpListener, router: Router) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (tls, router) = (self.tls.clone(), router.clone());
            tokio::spawn(async move {
                let (_place, _) = (place, client.set_nodelay(true));
                match tls {
                    None => converse(client, router).await,
                    Some(tls) => {
                        if let Ok(Ok(client)) =
                            tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(tls.accept(client)))
                                .await
                        {
                            converse(Box::new(client), router).await;
                        }
                    }
                }
            });
        }
    }
}

async fn converse(client: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let _ = server.serve_connection(TokioIo::new(client), TowerToHyperService::new(router)).await;
}
