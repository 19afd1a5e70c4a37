//! The state database: the inventory, recent events, the pins and the approvals.

pub mod approvals;
pub mod chain;
pub mod clients;
pub mod membership;
pub mod outbox;
pub mod pins;
pub mod query;
mod retention;
pub mod spool;
mod writer;

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use mcpward_os::database_folder;
use rusqlite::{Connection, OpenFlags, Row, TransactionBehavior, types::Type};
use serde::de::DeserializeOwned;

pub use self::writer::Writer;

pub const FILE: &str = database_folder::FILE;

/// The format's version is the number of these that were applied. One that was released never changes.
const MIGRATIONS: [&str; 3] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
    include_str!("migrations/3.sql"),
];
/// How long one writer waits for another.
const BUSY: Duration = Duration::from_secs(3);

/// Opens the database in `folder`, making it or bringing it up to date.
pub fn open(folder: &Path) -> Result<Connection> {
    open_as(folder, folder)
}

/// The same for the worker, which has the database of the folder `state` mounted at `folder`.
pub fn open_as(folder: &Path, state: &Path) -> Result<Connection> {
    try_open(folder).with_context(|| format!("cannot open {}", state.join(FILE).display()))
}

fn try_open(folder: &Path) -> Result<Connection> {
    let folder = database_folder::locate(folder).canonicalize()?;
    let path = folder.join(FILE);
    // SQLite does not wait for a lock while it changes the journal mode.
    let turn = File::open(&folder)?;
    turn.lock()?;
    // Its other files get the same mode.
    let _ = File::options().write(true).create_new(true).mode(0o600).open(&path);
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE
        | OpenFlags::SQLITE_OPEN_NO_MUTEX
        | OpenFlags::SQLITE_OPEN_NOFOLLOW;
    let mut database = Connection::open_with_flags(&path, flags)?;
    database.busy_timeout(BUSY)?;
    let version = |database: &Connection| {
        database.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))
    };
    let found = version(&database)? as usize;
    ensure!(
        found <= MIGRATIONS.len(),
        "it has format {found}, from a later mcpward than this one, which reads up to {}",
        MIGRATIONS.len()
    );
    database.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY;
         PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 16777216;",
    )?;
    for (migration, next) in MIGRATIONS.iter().zip(1u32..).skip(found) {
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", next)?;
        transaction.commit()?;
    }
    Ok(database)
}

/// Stands in for a database that nobody has made yet.
pub fn empty() -> Result<Connection> {
    let database = Connection::open_in_memory()?;
    MIGRATIONS.iter().try_for_each(|migration| database.execute_batch(migration))?;
    Ok(database)
}

pub fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().try_into().unwrap_or(i64::MAX)
}

pub fn time(micros: i64) -> SystemTime {
    // The last moment of the year 9999, past which a time cannot be written.
    UNIX_EPOCH + Duration::from_micros(micros.clamp(0, 253_402_300_799_999_999) as u64)
}

/// A column that holds JSON. SQL's NULL reads as JSON's.
fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    let text = row.get_ref(column)?.as_str_or_null()?.unwrap_or("null");
    serde_json::from_str(text).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
    })
}
