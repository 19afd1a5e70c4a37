//! `mcpward pins` and `pins accept`.

use anyhow::Result;
use mcpward_os::Invalid;
use mcpward_worker::store::{
    pins,
    pins::Stored,
    query::{Query, Sighting},
};
use serde::Serialize;

use super::{Source, find_servers, servers::indented, show};
use crate::cli::table::{count, plain, short, table, timestamp};

#[derive(Serialize)]
struct Shown {
    server_id: String,
    server: String,
    user: Option<String>,
    tool: String,
    /// `pinned` or `changed`.
    state: &'static str,
    digest: String,
    pinned_at: String,
    changed_at: Option<String>,
    diff: Option<String>,
}

fn shown(pin: &Stored, sightings: &[Sighting]) -> Shown {
    let sighting = sightings
        .iter()
        .find(|sighting| (&sighting.profile.id, sighting.profile.uid()) == (&pin.server, pin.uid));
    let described = sighting.map(|sighting| sighting.profile.describe()).unwrap_or_default();
    Shown {
        server_id: pin.server.clone(),
        server: described.name.clone().unwrap_or_else(|| described.place()),
        user: sighting.and_then(|sighting| sighting.profile.user()),
        tool: pin.tool.clone(),
        state: if pin.diff.is_some() { "changed" } else { "pinned" },
        digest: pin.digest.clone(),
        pinned_at: timestamp(pin.pinned_at),
        changed_at: pin.changed_at.map(timestamp),
        diff: pin.diff.clone(),
    }
}

/// Those of one server, or of all.
fn select(source: &Source, server: Option<&str>) -> Result<(Vec<Stored>, Vec<Sighting>)> {
    let (mut pins, sightings): (Vec<Stored>, Vec<_>) =
        (source.ask(Query::Pins)?, source.ask(Query::Sightings)?);
    let ids = server.map(|wanted| find_servers(&sightings, wanted)).transpose()?;
    pins.retain(|pin| ids.as_ref().is_none_or(|ids| ids.contains(&pin.server)));
    Ok((pins, sightings))
}

fn diffs(pins: &[Shown]) -> String {
    let diff = |pin: &Shown| {
        Some(format!(
            "\n{}\n{}",
            plain(&format!("{} on {} ({}):", pin.tool, pin.server, pin.server_id)),
            indented(pin.diff.as_ref()?)
        ))
    };
    pins.iter().filter_map(diff).collect()
}

pub fn list(source: &Source, server: Option<&str>, json: bool) -> Result<()> {
    let (pins, sightings) = select(source, server)?;
    show(json, &pins.iter().map(|pin| shown(pin, &sightings)).collect::<Vec<_>>(), |pins| {
        let row = |pin: &Shown| {
            let since = pin.changed_at.as_ref().unwrap_or(&pin.pinned_at).clone();
            vec![
                pin.server_id.clone(),
                short(&pin.server, 32),
                pin.user.clone().unwrap_or_default(),
                short(&pin.tool, 48),
                pin.state.into(),
                since,
            ]
        };
        table(&["ID", "SERVER", "USER", "TOOL", "STATE", "SINCE"], pins.iter().map(row))
            + &diffs(pins)
    })
}

pub fn accept(source: &Source, server: Option<&str>, tools: &[String], json: bool) -> Result<()> {
    let database = source.database()?;
    let (pins, sightings) = select(source, server)?;
    let changed = || pins.iter().filter(|pin| pin.diff.is_some());
    if let Some(tool) = tools.iter().find(|tool| !changed().any(|pin| pin.tool == tool.trim())) {
        return Err(Invalid(format!(
            "that server has no changed tool {tool:?}; `mcpward pins` lists them"
        ))
        .into());
    }
    let mut accepted = Vec::new();
    for pin in
        changed().filter(|pin| tools.is_empty() || tools.iter().any(|tool| pin.tool == tool.trim()))
    {
        accepted.extend(
            pins::accept(database, pin)?
                .then(|| Shown { state: "pinned", ..shown(pin, &sightings) }),
        );
    }
    show(json, &accepted, |accepted| {
        format!("Accepted {}.\n{}", count(accepted.len() as i64, "change"), diffs(accepted))
    })
}
