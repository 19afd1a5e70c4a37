//! What hosts last said of themselves. Thousands say it at once, so it is written in batches.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use mcpward_engine::fleet::About;

use crate::{
    db::{Access, Link, params},
    failure::{Failure, Outcome},
    fleet::Fleet,
    lock,
    values::{Time, tidy},
};

const WRITE_EVERY: Duration = Duration::from_millis(200);
/// An admin's change waits for one batch.
const MAX_BATCH: usize = 500;

#[derive(Default)]
pub struct Contacts(Mutex<BTreeMap<String, (Time, About)>>);

impl Contacts {
    pub fn note(&self, host: &str, about: About) {
        lock(&self.0).insert(host.into(), (Time::now(), about));
    }
}

pub fn store(link: &mut Link, host: &str, time: Time, about: &About) -> Outcome<()> {
    let mode = if about.is_enforcing { "enforcing" } else { "observing" };
    let error = about.error.as_deref().map(|error| tidy(error, 1024));
    Ok(link.run(
        "UPDATE hosts SET last_contact = ?2, name = coalesce(nullif(?3, ''), name), own_labels = coalesce(?4, own_labels), agent = ?5, mode = ?6, version = ?7, error = ?8 WHERE id = ?1 AND last_contact <= ?2",
        params![host, time, tidy(&about.name, 253), super::stored_labels(&about.labels).ok(), tidy(&about.agent, 64), mode, about.version, error],
    )?)
}

/// One that is lost is made good by that host's next check-in.
pub async fn flush(fleet: &'static Fleet) {
    let mut waiting = std::mem::take(&mut *lock(&fleet.contacts.0)).into_iter();
    while waiting.len() > 0 {
        let contacts: Vec<_> = waiting.by_ref().take(MAX_BATCH).collect();
        let write = move |link: &mut Link| {
            crate::fleet::lock_changes(link)?;
            contacts.iter().try_for_each(|(host, (time, about))| store(link, host, *time, about))
        };
        let _ = fleet.database.run(Access::Write, write).await.inspect_err(Failure::log);
    }
}

pub async fn keep_writing(fleet: &'static Fleet) {
    loop {
        tokio::time::sleep(WRITE_EVERY).await;
        flush(fleet).await;
    }
}
