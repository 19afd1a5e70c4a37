//! What `api`, `gateway` and the metrics have in common.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use mcpward_os::Invalid;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};

pub async fn addresses(listen: &str) -> Result<Vec<SocketAddr>, Invalid> {
    let found = tokio::net::lookup_host(listen).await;
    found
        .map(Iterator::collect)
        .map_err(|error| Invalid(format!("--listen needs an address and a port: {error}")))
}

pub async fn next(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// While `most` clients keep their permits, further ones wait in the listener's backlog.
pub async fn accept(
    listener: TcpListener,
    most: usize,
    serve: impl Fn(TcpStream, SocketAddr, OwnedSemaphorePermit),
) {
    let room = Arc::new(Semaphore::new(most));
    while let Ok(place) = room.clone().acquire_owned().await {
        let (client, peer) = next(&listener).await;
        serve(client, peer, place);
    }
}
