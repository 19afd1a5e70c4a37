//! How a replica hears of changes: it reads one row ten times a second.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde::Deserialize;
use tokio::sync::{Notify, watch};

use crate::{
    db::{Access, Link, params},
    failure::Outcome,
    fleet::Fleet,
    policies::release::Release,
    values::SECOND,
};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Longer than any check-in waits.
const RECENT: i64 = 120 * SECOND;

pub struct Latest {
    pub generation: i64,
    pub release: Arc<Release>,
    /// The generations of recent changes for single hosts.
    pub touched: HashMap<String, i64>,
}

#[derive(Default)]
pub struct News {
    pub latest: watch::Sender<Option<Arc<Latest>>>,
    /// This replica made a change, and need not wait for its next look.
    pub is_due: Notify,
}

pub fn generation(link: &mut Link) -> anyhow::Result<i64> {
    link.number("SELECT value FROM counters WHERE name = 'generation'", &[])
}

fn look(fleet: &Fleet, link: &mut Link) -> Outcome<()> {
    #[derive(Deserialize)]
    struct Touched {
        id: String,
        generation: i64,
    }
    let generation = generation(link)?;
    if fleet.news.latest.borrow().as_ref().is_none_or(|latest| latest.generation != generation) {
        let touched: Vec<Touched> = link.all(
            "SELECT id, generation FROM hosts WHERE generation > ?1",
            params![generation - RECENT],
        )?;
        let touched = touched.into_iter().map(|host| (host.id, host.generation)).collect();
        fleet.news.latest.send_replace(Some(
            Latest { generation, release: fleet.releases.latest(link)?, touched }.into(),
        ));
    }
    Ok(())
}

pub async fn follow(fleet: &'static Fleet) {
    let mut is_failing = false;
    loop {
        let looked = fleet.database.run(Access::Read, |link| look(fleet, link)).await;
        looked.as_ref().err().filter(|_| !is_failing).inspect(|failure| failure.log());
        is_failing = looked.is_err();
        let _ = tokio::time::timeout(LOOK_EVERY, fleet.news.is_due.notified()).await;
    }
}
