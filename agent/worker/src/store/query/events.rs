//! Stored events, a page at a time.
//!
//! A filter reads the table from end to end. At the size that retention allows, that is quick, and
//! it spares every write the upkeep of indexes.

use anyhow::Result;
use mcpward_engine::event::Severity;
use rusqlite::{Connection, OptionalExtension, Row, params_from_iter, types::Value as Sql};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::store::{self, json};

const PAGE: i64 = 2000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Filter {
    pub since: Option<i64>,
    pub until: Option<i64>,
    /// Any of these ids.
    pub servers: Option<Vec<String>>,
    /// A name or a number.
    pub user: Option<String>,
    pub tool: Option<String>,
    /// With or without a version.
    pub package: Option<String>,
    /// This or higher.
    pub severity: Option<u8>,
    pub name: Option<String>,
    pub id: Option<u64>,
    /// Leave out all but the newest so many.
    pub last: Option<u32>,
    /// Where the previous page ended.
    pub after: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    /// As in the event file.
    pub events: Vec<Value>,
    /// For [`Filter::after`].
    pub end: i64,
    pub has_more: bool,
    /// [`Filter::last`] left some out.
    pub is_cut: bool,
}

impl Filter {
    /// The conditions on a row of `events`, and their values in order.
    fn conditions(&self, viewer: Option<u32>) -> (String, Vec<Sql>) {
        let text = |value: &Option<String>| {
            value.as_deref().map(|value| Sql::from(value.trim().to_owned()))
        };
        let (mut sql, mut values) = (String::new(), Vec::new());
        let mut add = |sql: &mut String, condition: &str, value: Option<Sql>| {
            if let Some(value) = value {
                values.push(value);
                *sql += &format!(" AND {}", condition.replace('?', &format!("?{}", values.len())));
            }
        };
        add(&mut sql, "time >= ?", self.since.map(Sql::from));
        add(&mut sql, "time <= ?", self.until.map(Sql::from));
        add(&mut sql, "tool = ? COLLATE NOCASE", text(&self.tool));
        add(&mut sql, "name = ? COLLATE NOCASE", text(&self.name));
        add(&mut sql, "events.id = ?", self.id.map(|id| Sql::from(id as i64)));
        // The first half is what lets SQLite use the index of warnings.
        let severity = self.severity.filter(|&severity| severity > Severity::Info as u8);
        add(&mut sql, "severity > 9 AND severity >= ?", severity.map(Sql::from));
        let mut shared = String::new();
        add(&mut shared, "uid = ?", viewer.map(Sql::from));
        add(
            &mut shared,
            "server IN (SELECT value FROM json_each(?))",
            self.servers.as_ref().map(|ids| json!(ids).to_string().into()),
        );
        add(&mut shared, "? IN (user, CAST(uid AS TEXT))", text(&self.user));
        let package = "lower(?) IN (lower(package), lower(package || '@' || version), lower(package || '==' || version), lower(package || ':' || version))";
        add(&mut shared, package, text(&self.package));
        if !shared.is_empty() {
            sql += &format!(" AND session IN (SELECT id FROM sessions WHERE true{shared})");
        }
        (sql, values)
    }
}

pub fn page(database: &Connection, viewer: Option<u32>, filter: &Filter) -> Result<Page> {
    let _one_view = database.unchecked_transaction()?;
    let newest: i64 =
        database
            .query_one("SELECT coalesce(max(sequence), 0) FROM events", [], |row| row.get(0))?;
    let (conditions, values) = filter.conditions(viewer);
    let (order, limit) = filter.last.map_or(("ASC", PAGE), |last| ("DESC", i64::from(last)));
    let sql = format!(
        "SELECT sequence FROM events WHERE sequence > {}{conditions} ORDER BY sequence {order} LIMIT {limit} + 1",
        filter.after
    );
    let mut found: Vec<i64> = database
        .prepare(&sql)?
        .query_map(params_from_iter(values), |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    let is_cut = filter.last.is_some() && found.len() as i64 > limit;
    if filter.last.is_some() {
        found.truncate(limit as usize);
        found.reverse();
    }
    let has_more = found.len() as i64 > PAGE;
    found.truncate(PAGE as usize);

    let resource = database
        .query_one("SELECT value FROM facts WHERE name = 'resource'", [], |row| {
            json::<Value>(row, 0)
        })
        .optional()?;
    let mut select = database.prepare(&format!("SELECT {COLUMNS} FROM events LEFT JOIN sessions ON sessions.id = session WHERE sequence = ?"))?;
    let read = |row: &Row| read(row, &resource);
    let events = found
        .iter()
        .map(|sequence| select.query_one([sequence], read))
        .collect::<Result<_, _>>()?;
    let end = found.last().copied().filter(|_| has_more).unwrap_or(newest.max(filter.after));
    Ok(Page { events, end, has_more, is_cut })
}

pub const COLUMNS: &str =
    "time, severity, coalesce(body, json_quote(name)), events.attributes, sessions.attributes";

/// From a row that begins with [`COLUMNS`] to the event as its line has it.
pub fn read(row: &Row, resource: &Option<Value>) -> rusqlite::Result<Value> {
    let (severity, mut attributes): (u8, Map<String, Value>) = (row.get(1)?, json(row, 3)?);
    attributes.extend(json::<Option<Map<_, _>>>(row, 4)?.into_iter().flatten());
    Ok(json!({
        "time": humantime::format_rfc3339_micros(store::time(row.get(0)?)).to_string(),
        "body": json::<Value>(row, 2)?,
        "severity_number": severity,
        "severity_text": Severity::of(severity).text(),
        "attributes": attributes,
        "scope": {"name": crate::events::SCOPE},
        "resource": resource,
    }))
}
