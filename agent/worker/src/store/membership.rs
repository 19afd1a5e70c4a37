//! The host's credential at its fleet, and the last policy that it had from there.

use anyhow::Result;
use mcpward_engine::fleet::{Enrolled, Signed, digest};
use rusqlite::{Connection, OptionalExtension, params};
use serde_json::to_string;

use super::json;

pub struct Membership {
    pub credential: String,
    pub enrolled: Option<Enrolled>,
    /// With its files.
    pub policy: Option<(Signed, String)>,
}

pub fn load(database: &Connection) -> Result<Option<Membership>> {
    let read = |row: &rusqlite::Row| {
        let policy = json::<Option<_>>(row, 2)?.zip(row.get(3)?);
        Ok(Membership { credential: row.get(0)?, enrolled: json(row, 1)?, policy })
    };
    Ok(database
        .query_one("SELECT credential, enrolled, signed, files FROM fleet", [], read)
        .optional()?)
}

/// Another agent in this folder may have been first, and then its credential stays.
pub fn begin(database: &Connection, credential: &str) -> Result<()> {
    database
        .execute("INSERT OR IGNORE INTO fleet (only, credential) VALUES (1, ?)", [credential])?;
    Ok(())
}

pub fn set_enrolled(database: &Connection, enrolled: &Enrolled) -> Result<()> {
    database.execute("UPDATE fleet SET enrolled = ?", [to_string(enrolled)?])?;
    Ok(())
}

pub fn set_policy(database: &Connection, counter: i64, signed: &Signed, files: &str) -> Result<()> {
    database.execute(
        "UPDATE fleet SET counter = ?1, signed = ?2, files = ?3 WHERE counter <= ?1",
        params![counter, to_string(signed)?, files],
    )?;
    Ok(())
}

/// The digest of the credential that it was last enrolled with, before it left.
pub fn former(database: &Connection) -> Result<Option<String>> {
    let sql = "SELECT value FROM facts WHERE name = 'former credential'";
    Ok(database.query_one(sql, [], |row| row.get(0)).optional()?)
}

/// Returns whether it was in a fleet. The next one is told the whole history.
pub fn leave(database: &Connection) -> Result<bool> {
    if let Some(left) = load(database)?.filter(|left| left.enrolled.is_some()) {
        let sql = "INSERT OR REPLACE INTO facts VALUES ('former credential', ?)";
        database.execute(sql, [digest(left.credential)])?;
    }
    database.execute("UPDATE sightings SET reported = 0", [])?;
    Ok(database.execute("DELETE FROM fleet", [])? > 0)
}
