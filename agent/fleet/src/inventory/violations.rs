//! Recent violations and gaps. The whole audit trail belongs in the OTLP collector.

use std::collections::BTreeMap;

use anyhow::Result;
use mcpward_engine::fleet::Violation;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    db::{Link, params},
    failure::Outcome,
    fleet::{Work, lock_changes},
    values::{DAY, HOUR, Time, tidy},
};

const MAX_AGE: i64 = 30 * DAY;
const MAX_PER_HOST: i64 = 1000;
const KINDS: [&str; 3] = ["blocked", "reported", "gap"];

/// `sequence` is that of the last one that the host has on record here.
pub fn store(
    link: &mut Link,
    host: &str,
    mut sequence: i64,
    violations: Vec<Violation>,
) -> Result<()> {
    let mut totals: BTreeMap<(i64, &str), i64> = BTreeMap::new();
    for violation in violations {
        let kind = KINDS.into_iter().find(|kind| *kind == violation.kind);
        let Some(kind) = kind.filter(|_| violation.sequence > sequence) else { continue };
        let (time, short) = (Time::reported(violation.time), |text: Option<String>| {
            text.map(|text| tidy(&text, 256))
        });
        sequence = violation.sequence;
        link.run(
            "INSERT INTO violations VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)",
            params![
                host,
                sequence,
                time,
                kind,
                short(violation.server),
                short(violation.user),
                tidy(&violation.rule, 64),
                short(violation.tool),
                tidy(&violation.reason, 600)
            ],
        )?;
        if kind == "gap" {
            link.run(
                "UPDATE hosts SET gaps = gaps + 1, last_gap = ?2 WHERE id = ?1",
                params![host, time],
            )?;
        }
        *totals.entry((time.0 / HOUR, kind)).or_default() += 1;
    }
    if !totals.is_empty() {
        link.run("UPDATE hosts SET sequence = ?2 WHERE id = ?1", params![host, sequence])?;
        link.run(
            "DELETE FROM violations WHERE host = ?1 AND sequence <= (SELECT sequence FROM violations WHERE host = ?1 ORDER BY sequence DESC LIMIT 1 OFFSET ?2)",
            params![host, MAX_PER_HOST],
        )?;
    }
    totals.into_iter().try_for_each(|((hour, kind), total)| {
        link.run("INSERT INTO trend VALUES (?1, ?2, ?3) ON CONFLICT (hour, kind) DO UPDATE SET total = trend.total + ?3", params![hour, kind, total])
    })
}

/// Returns whether there may be more to do.
pub fn expire(link: &mut Link) -> Outcome<bool> {
    // A host that enrols again moves its rows, in another order.
    lock_changes(link)?;
    let before = Time::now().0 - MAX_AGE;
    link.run("DELETE FROM trend WHERE hour < ?1", params![before / HOUR])?;
    let sql = "DELETE FROM violations WHERE (host, sequence) IN (SELECT host, sequence FROM violations WHERE time < ?1 LIMIT 2000) RETURNING sequence";
    Ok(!link.all::<i64>(sql, params![before])?.is_empty())
}

#[derive(Default, Deserialize, JsonSchema)]
pub struct ViolationQuery {
    pub host_id: Option<String>,
    /// 100 if absent, and at most 1,000.
    pub limit: Option<i64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Recorded {
    pub time: Time,
    /// `blocked`, `reported` or `gap`.
    pub kind: String,
    pub host_id: String,
    pub host: String,
    pub person: Option<String>,
    pub server_id: Option<String>,
    pub server: Option<String>,
    pub rule: String,
    pub tool: Option<String>,
    pub reason: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Violations {
    /// The latest first.
    pub violations: Vec<Recorded>,
}

pub fn list(work: &mut Work, query: ViolationQuery) -> Outcome<Violations> {
    let of_host = if query.host_id.is_some() { "host = ?1" } else { "?1 IS NULL" };
    let sql = format!(
        "SELECT time, kind, host AS host_id, hosts.name AS host, person, servers.id AS server_id, place AS server, rule, tool, reason
        FROM (SELECT * FROM violations WHERE {of_host} ORDER BY time DESC LIMIT ?2) AS recent JOIN hosts ON hosts.id = host
        LEFT JOIN servers ON servers.id = (SELECT server FROM sightings WHERE host = recent.host AND local_id = recent.local_id ORDER BY last_seen DESC LIMIT 1)
        ORDER BY time DESC"
    );
    Ok(Violations {
        violations: work
            .link
            .all(&sql, params![query.host_id, query.limit.unwrap_or(100).clamp(1, 1000)])?,
    })
}
