//! The database: SQLite for one server, or PostgreSQL for any number.

mod link;

use std::{fs::File, os::unix::fs::OpenOptionsExt, path::PathBuf, sync::Mutex, time::Duration};

use anyhow::{Context, Result, ensure};
use rusqlite::functions::FunctionFlags;
use tokio::sync::Semaphore;
use tokio_postgres_rustls::MakeRustlsConnect;

pub(crate) use self::link::params;
pub use self::link::{Bind, Link};
use crate::{
    failure::{Failure, Outcome},
    lock,
};

/// The format's version is the number of these that were applied. One that was released never changes.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
/// How long work waits for its turn, for a connection or for a lock.
const PATIENCE: Duration = Duration::from_secs(20);

enum Place {
    File(PathBuf),
    Server(Box<postgres::Config>, MakeRustlsConnect),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

pub struct Database {
    place: Place,
    idle: Mutex<Vec<Link>>,
    readers: Semaphore,
    writers: Semaphore,
}

impl Database {
    /// Makes the database, or brings it up to date. It blocks.
    pub fn open(name: &str) -> Result<Self> {
        let name = name.trim();
        let (place, writers) =
            if ["postgres://", "postgresql://"].iter().any(|start| name.starts_with(start)) {
                (server(name).context("--database is not a usable PostgreSQL URL")?, 6)
            } else {
                let path = name.strip_prefix("sqlite://").unwrap_or(name);
                ensure!(
                    !path.contains("://") && !matches!(path, "" | ":memory:"),
                    "--database takes a file, or a URL that starts with postgres://"
                );
                // It holds the signing key. SQLite's other files get the same mode.
                File::options()
                    .append(true)
                    .create(true)
                    .mode(0o600)
                    .open(path)
                    .with_context(|| format!("cannot open {path}"))?;
                (Place::File(path.into()), 1)
            };
        let database = Self {
            place,
            idle: Mutex::default(),
            readers: Semaphore::new(6),
            writers: Semaphore::new(writers),
        };
        database
            .transact(Access::Write, migrate)
            .map_err(Failure::into_cause)
            .context("cannot open the database")?;
        Ok(database)
    }

    fn connect(&self) -> Result<Link> {
        match &self.place {
            Place::File(path) => {
                let database = rusqlite::Connection::open(path)?;
                database.busy_timeout(PATIENCE)?;
                // Its own knows only ASCII.
                database.create_scalar_function(
                    "lower",
                    1,
                    FunctionFlags::SQLITE_DETERMINISTIC,
                    |call| Ok(call.get::<Option<String>>(0)?.map(|text| text.to_lowercase())),
                )?;
                database.set_prepared_statement_cache_capacity(128);
                database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA cache_size = -16384; PRAGMA journal_size_limit = 67108864")?;
                Ok(Link::Sqlite(database))
            }
            Place::Server(config, tls) => {
                let mut client = config.connect(tls.clone())?;
                // A replica that hangs must not keep the others from their locks.
                client.batch_execute("SET lock_timeout = '20s'; SET idle_in_transaction_session_timeout = '60s'; SET jit = off; SET client_min_messages = warning")?;
                Ok(Link::Postgres(client.into(), Default::default()))
            }
        }
    }

    fn begin(&self, access: Access) -> Result<Link> {
        let begin = match (&self.place, access) {
            (Place::File(_), Access::Write) => "BEGIN IMMEDIATE",
            (Place::Server(..), Access::Read) => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            (Place::Server(..), Access::Write) => "BEGIN ISOLATION LEVEL READ COMMITTED",
            (Place::File(_), Access::Read) => "BEGIN",
        };
        // The server may have closed the idle ones.
        while let Some(mut link) = { lock(&self.idle).pop() } {
            if link.script(begin).is_ok() {
                return Ok(link);
            }
        }
        let mut link = self.connect()?;
        link.script(begin).map(|()| link)
    }

    /// It blocks. What `work` did stays only if it succeeds.
    pub fn transact<T>(
        &self,
        access: Access,
        work: impl FnOnce(&mut Link) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut link = self.begin(access)?;
        let outcome = work(&mut link);
        link.script(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" })?;
        lock(&self.idle).push(link);
        outcome
    }

    pub async fn run<T: Send + 'static>(
        &'static self,
        access: Access,
        work: impl FnOnce(&mut Link) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let turn =
            wait_for(if access == Access::Read { &self.readers } else { &self.writers }).await?;
        tokio::task::spawn_blocking(move || {
            let _turn = turn;
            self.transact(access, work)
        })
        .await?
    }
}

pub async fn wait_for(turns: &Semaphore) -> Outcome<tokio::sync::SemaphorePermit<'_>> {
    Ok(tokio::time::timeout(PATIENCE, turns.acquire())
        .await
        .map_err(|_| Failure::unavailable("the server is too busy; try again"))??)
}

fn server(url: &str) -> Result<Place> {
    // Any TLS is verified here, so libpq's two stricter modes are the same as `require`.
    let mut config: postgres::Config = url
        .replace("sslmode=verify-full", "sslmode=require")
        .replace("sslmode=verify-ca", "sslmode=require")
        .parse()?;
    config.connect_timeout(PATIENCE).tcp_user_timeout(PATIENCE).application_name("mcpward-fleet");
    let is_local = |host: &postgres::config::Host| match host {
        postgres::config::Host::Tcp(name) => crate::values::is_loopback(name),
        postgres::config::Host::Unix(_) => true,
    };
    // libpq's default lets whoever is in between turn TLS off.
    if config.get_ssl_mode() == postgres::config::SslMode::Prefer {
        let has_no_way = config.get_hosts().iter().all(is_local);
        config.ssl_mode(if has_no_way {
            postgres::config::SslMode::Disable
        } else {
            postgres::config::SslMode::Require
        });
    }
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let tls = rustls::ClientConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()?
    .with_root_certificates(roots)
    .with_no_client_auth();
    Ok(Place::Server(config.into(), MakeRustlsConnect::new(tls)))
}

fn migrate(link: &mut Link) -> Outcome<()> {
    if matches!(link, Link::Postgres(..)) {
        // Replicas start at the same time.
        link.script("SELECT pg_advisory_xact_lock(hashtext('mcpward-fleet'))")?;
    }
    link.script(
        "CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL)",
    )?;
    let (found, known) = (
        link.number("SELECT value FROM counters WHERE name = 'format'", &[])?,
        MIGRATIONS.len() as i64,
    );
    if found > known {
        return Err(anyhow::anyhow!("it has format {found}, from a later mcpward-fleet than this one, which reads up to {known}").into());
    }
    MIGRATIONS.iter().skip(found as usize).try_for_each(|migration| link.script(migration))?;
    Ok(link.run(
        "INSERT INTO counters VALUES ('format', ?1) ON CONFLICT (name) DO UPDATE SET value = ?1",
        params![known],
    )?)
}
