//! `mcpward policy suggest`.

use anyhow::Result;
use mcpward_engine::inventory::{self, Seen, State};
use mcpward_worker::store::query::{Query, Sighting};

use super::{Source, show};
use crate::cli::table::{count, timestamp};

pub fn suggest(source: &Source, since: i64, json: bool) -> Result<()> {
    let seen = |sighting: Sighting| {
        let (profile, server) = (&sighting.profile, sighting.profile.describe());
        let name = server.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        let user = profile.user().map(|user| format!(", as {user}")).unwrap_or_default();
        let client = profile
            .identity
            .client
            .as_ref()
            .map(|client| format!(", from {client}"))
            .unwrap_or_default();
        let note = format!(
            "{name}{}{user}{client}; {}, last seen {}",
            server.place(),
            if sighting.connections > sighting.calls {
                count(sighting.connections, "connection")
            } else {
                count(sighting.calls, "call")
            },
            timestamp(sighting.last_seen)
        );
        Seen {
            is_blocked: sighting.coverage.coverage == State::Blocked,
            profile: sighting.profile,
            note,
        }
    };
    let sightings = source.ask::<Vec<Sighting>>(Query::Sightings)?.into_iter();
    let (yaml, policy) = inventory::suggest(
        &sightings.filter(|sighting| sighting.last_seen >= since).map(seen).collect::<Vec<_>>(),
    );
    show(json, &policy, |_| yaml)
}
