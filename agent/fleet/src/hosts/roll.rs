//! Hosts that join, and those that are gone.

use anyhow::Result;
use mcpward_engine::fleet::About;

use crate::{
    db::{Link, params},
    failure::{Failure, Outcome},
    fleet::lock_changes,
    inventory::ingest::MAX_AGE,
    values::{Time, random, tidy},
};

const MAX_HOSTS: i64 = 1_000_000;

/// Returns the new count.
fn count(link: &mut Link, more: i64) -> Result<i64> {
    link.number(
        "INSERT INTO counters VALUES ('hosts', ?1) ON CONFLICT (name) DO UPDATE SET value = counters.value + ?1 RETURNING value",
        params![more],
    )
}

/// It does nothing for a credential that is known. `former` is the one that this host had before.
pub fn add(link: &mut Link, credential: &str, former: Option<&str>, about: &About) -> Outcome<()> {
    former.map(|_| lock_changes(link)).transpose()?;
    let added: Option<String> = link.first(
        "INSERT INTO hosts (id, credential, name, own_labels, agent, enrolled_at, last_contact) VALUES (?1, ?2, '', ?3, '', ?4, ?4) ON CONFLICT (credential) DO NOTHING RETURNING id",
        params![random(8), credential, super::stored_labels(&about.labels)?, Time::now()],
    )?;
    let Some(new) = added else { return Ok(()) };
    // A copy of a state folder has the same credential, and must not put out its original.
    let lock = "UPDATE hosts SET sequence = sequence WHERE credential = ?1 AND id != ?2 AND (name = ?3 OR revoked_at IS NOT NULL) RETURNING id";
    match link.first::<String>(lock, params![former, new, tidy(&about.name, 253)])? {
        Some(old) => Ok(succeed(link, &old, &new)?),
        None if count(link, 1)? > MAX_HOSTS => {
            Err(Failure::forbidden(format!("{MAX_HOSTS} hosts have enrolled already")))
        }
        None => Ok(()),
    }
}

/// The host will report its whole history again, which must count once. It gets a new id all the
/// same, since the key to its links follows from that.
fn succeed(link: &mut Link, old: &str, new: &str) -> Result<()> {
    for sql in [
        "UPDATE tallies SET name = ?2 WHERE kind = 'host' AND name = ?1 AND server IN (SELECT server FROM sightings WHERE host = ?1)",
        "UPDATE sightings SET host = ?2 WHERE host = ?1",
        "UPDATE violations SET host = ?2 WHERE host = ?1",
        "UPDATE hosts SET (labels, sequence, sightings, gaps, last_gap) = (SELECT labels, sequence, sightings, gaps, last_gap FROM hosts WHERE id = ?1) WHERE id = ?2",
    ] {
        link.run(sql, params![old, new])?;
    }
    remove(link, old)
}

fn remove(link: &mut Link, host: &str) -> Result<()> {
    link.run("DELETE FROM reviews WHERE host = ?1", params![host])?;
    link.run("DELETE FROM hosts WHERE id = ?1", params![host])
}

/// Forgets hosts that have been silent for longer than the inventory remembers. Returns whether there
/// were any.
pub fn expire(link: &mut Link) -> Outcome<bool> {
    lock_changes(link)?;
    let gone: Vec<String> = link.all(
        "DELETE FROM hosts WHERE sightings = 0 AND id IN (SELECT id FROM hosts WHERE last_contact < ?1 AND sightings = 0 LIMIT 256) RETURNING id",
        params![Time::now().0 - MAX_AGE],
    )?;
    gone.iter().try_for_each(|host| remove(link, host))?;
    count(link, -(gone.len() as i64))?;
    Ok(!gone.is_empty())
}
