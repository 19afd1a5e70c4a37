//! What every relay shares: the policy in force, the audit trail, and the word to stop.

use std::{sync::Arc, time::Duration};

use mcpward_engine::{
    identity::{Identity, Server},
    mcp::Session,
    policy::{Policy, Source},
};
use tokio::sync::watch;

use crate::{events::Events, policy_files};

/// How long a stopping agent lets its relays deliver what they have.
const DRAIN: Duration = Duration::from_secs(5);

pub struct Hub {
    pub events: Arc<Events>,
    observe: bool,
    orders: watch::Sender<Orders>,
}

/// Each relay holds a receiver of these for as long as it runs.
#[derive(Clone)]
pub struct Orders {
    pub policy: Arc<Policy>,
    pub stop: bool,
}

impl Hub {
    pub fn new(policy: Arc<Policy>, observe: bool, events: Arc<Events>) -> Arc<Self> {
        let orders = watch::Sender::new(Orders { policy, stop: false });
        Arc::new(Self { events, observe, orders })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.orders.borrow().policy.clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Orders> {
        self.orders.subscribe()
    }

    pub fn server(&self, identity: Identity) -> Server {
        Server::new(uuid::Uuid::new_v4().to_string(), identity)
    }

    pub fn session(&self, identity: Identity) -> Session {
        Session::new(self.server(identity), self.events.shared.clone())
    }

    /// Puts a changed policy in force and calls `spread`, or returns why the last good one stays.
    pub fn reload(
        &self,
        sources: Result<Vec<Source>, String>,
        spread: impl FnOnce(),
    ) -> Option<String> {
        let reloaded = sources.and_then(|sources| {
            policy_files::compile(&sources, self.observe).map_err(|error| error.0)
        });
        let policy = match reloaded {
            Ok(policy) => Arc::new(policy),
            Err(error) => {
                tracing::error!("{error}; the last good policy stays in force");
                return Some(error);
            }
        };
        self.events.set_policy(policy.clone());
        self.orders.send_modify(|orders| orders.policy = policy);
        spread();
        tracing::info!("the policy was reloaded");
        None
    }

    /// Returns once every relay has delivered what it has.
    pub async fn stop(&self) {
        self.orders.send_modify(|orders| orders.stop = true);
        let _ = tokio::time::timeout(DRAIN, self.orders.closed()).await;
    }
}
