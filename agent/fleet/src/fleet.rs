//! What one replica holds. All of it is a copy of the database, or on its way there.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::{
    hmac,
    signature::{Ed25519KeyPair, KeyPair},
};
use tokio::sync::Semaphore;

use crate::{
    access::{self, Actor, oidc::Oidc},
    cli::variable,
    db::{Access, Database, Link, params, wait_for},
    failure::{Failure, Outcome},
    hosts::{contacts::Contacts, news::News, roll},
    inventory,
    policies::{
        Definitions,
        release::{Release, Releases},
    },
    values::{Time, random},
};

const TIDY_EVERY: Duration = Duration::from_secs(60);

pub struct Fleet {
    pub database: Database,
    pub signing_key: Ed25519KeyPair,
    link_secret: hmac::Key,
    pub public_url: Option<String>,
    /// Browsers reach it by HTTPS.
    pub is_secure: bool,
    pub oidc: Option<Oidc>,
    pub releases: Releases,
    pub news: News,
    pub contacts: Contacts,
    /// Thousands of hosts queue here, so that a person's request is never behind more than a few.
    host_turns: [Semaphore; 2],
}

/// One person's request, within one transaction.
pub struct Work<'a> {
    pub link: &'a mut Link,
    pub fleet: &'a Fleet,
    pub actor: &'a Actor,
    /// For the audit log.
    pub summary: Option<String>,
    /// The policy before the change, and after it.
    pub change: Option<(Arc<Release>, Definitions)>,
}

impl Fleet {
    pub fn open(
        database: Database,
        public_url: Option<String>,
        is_secure: bool,
        oidc: Option<Oidc>,
    ) -> Result<Self> {
        let seeded = database.transact(Access::Write, |link| {
            next_generation(link)?;
            Releases::seed(link)?;
            Ok((signing_seed(link)?, access::seed(link)?))
        });
        let ((seed, signing_key), made) = seeded.map_err(Failure::into_cause)?;
        for line in made {
            eprintln!("mcpward-fleet: {line}");
        }
        Ok(Self {
            link_secret: hmac::Key::new(hmac::HMAC_SHA256, format!("links {seed}").as_bytes()),
            signing_key,
            database,
            public_url,
            is_secure,
            oidc,
            releases: Releases::default(),
            news: News::default(),
            contacts: Contacts::default(),
            host_turns: [Semaphore::new(2), Semaphore::new(2)],
        })
    }

    pub fn link_key(&self, host: &str) -> String {
        hex::encode(hmac::sign(&self.link_secret, host.as_bytes()))
    }

    pub async fn for_host<T: Send + 'static>(
        &'static self,
        access: Access,
        work: impl FnOnce(&mut Link) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let _turn = wait_for(&self.host_turns[access as usize]).await?;
        self.database.run(access, work).await
    }

    /// Removes what is past its time, a little at once. Any number of replicas may.
    pub async fn keep_tidy(&'static self) {
        loop {
            for chore in [
                inventory::ingest::expire,
                inventory::violations::expire,
                roll::expire,
                access::sessions::expire,
            ] {
                while self
                    .for_host(Access::Write, chore)
                    .await
                    .inspect_err(Failure::log)
                    .unwrap_or(false)
                {}
            }
            tokio::time::sleep(TIDY_EVERY).await;
        }
    }
}

/// Takes the lock that all changes share. It comes before that of any row.
pub fn lock_changes(link: &mut Link) -> Result<()> {
    link.run("UPDATE counters SET value = value WHERE name = 'generation'", &[])
}

/// Takes the same lock. Generations follow the clock, so that they go on rising
/// after the database is restored from a backup.
pub fn next_generation(link: &mut Link) -> Result<i64> {
    link.number(
        "UPDATE counters SET value = CASE WHEN value < ?1 THEN ?1 ELSE value + 1 END WHERE name = 'generation' RETURNING value",
        params![Time::now()],
    )
}

pub fn secret(link: &mut Link, name: &str) -> Result<Option<String>> {
    link.first("SELECT value FROM secrets WHERE name = ?1", params![name])
}

pub fn set_secret(link: &mut Link, name: &str, value: &str) -> Result<()> {
    link.run(
        "INSERT INTO secrets VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2",
        params![name, value],
    )
}

fn signing_seed(link: &mut Link) -> Result<(String, Ed25519KeyPair)> {
    let (public, given) = (secret(link, "public key")?, variable("MCPWARD_SIGNING_KEY"));
    let seed = match given.clone().or(secret(link, "signing key")?) {
        Some(seed) => seed.to_ascii_lowercase(),
        None => public
            .is_none()
            .then(|| random(32))
            .context("this database's signing key is kept outside it; set MCPWARD_SIGNING_KEY")?,
    };
    let pair = hex::decode(&seed)
        .ok()
        .filter(|seed| seed.len() == 32)
        .and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok());
    let pair = pair.ok_or_else(|| anyhow!("MCPWARD_SIGNING_KEY takes 64 hexadecimal digits"))?;
    let own = hex::encode(pair.public_key());
    ensure!(
        public.is_none_or(|public| public == own),
        "MCPWARD_SIGNING_KEY is not the key that this fleet's hosts trust"
    );
    set_secret(link, "public key", &own)?;
    if given.is_none() {
        set_secret(link, "signing key", &seed)?;
    }
    Ok((seed, pair))
}
