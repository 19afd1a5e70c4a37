//! Whom a change would break, by the engine that the hosts run and the servers that they have seen.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mcpward_engine::{
    inventory::{Hit, Profile, Rehearsal},
    policy::Policy,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Definitions;
use crate::{
    db::{Link, params},
    failure::Outcome,
    hosts::Host,
    values::{Stored, Time, tidy},
};

const MAX_SHOWN: usize = 200;

#[derive(Default, Serialize, JsonSchema)]
pub struct Preview {
    hosts: usize,
    users: usize,
    servers: usize,
    /// The 200 with the most calls.
    breaks: Vec<Break>,
}

/// It works today, and would be blocked.
#[derive(Serialize, JsonSchema)]
pub struct Break {
    host: String,
    user: String,
    server: String,
    /// Absent if the whole server would be.
    tool: Option<String>,
    reason: String,
    calls: i64,
    last_seen: Time,
}

#[derive(Deserialize)]
struct Seen {
    server: String,
    person: String,
    calls: i64,
    last_seen: Time,
    tools: Stored<BTreeMap<String, i64>>,
    profile: Stored<Profile>,
}

impl Seen {
    /// Each with its tool and its calls.
    fn breaks(&self, policies: &[Policy; 2], has_files: bool) -> Vec<(Option<String>, i64, Hit)> {
        let blocking = |hits: Vec<Hit>| hits.into_iter().find(|hit| hit.blocks);
        let [before, after] =
            policies.each_ref().map(|policy| Rehearsal::new(policy, &self.profile));
        let by_tool = |(tool, &calls): (&String, &i64)| {
            let hit = blocking(after.call("tools/call", tool))?;
            blocking(before.call("tools/call", tool))
                .is_none()
                .then(|| (Some(tool.clone()), calls, hit))
        };
        match [&before, &after].map(|rehearsal| blocking(rehearsal.connection(self.calls > 0))) {
            [None, Some(hit)] => vec![(None, self.calls, hit)],
            [None, None] if has_files => self.tools.iter().filter_map(by_tool).collect(),
            _ => Vec::new(),
        }
    }
}

pub fn preview(link: &mut Link, before: &Definitions, after: &Definitions) -> Outcome<Preview> {
    let staged = &before.labels() | &after.labels();
    let mut compiled: HashMap<Vec<String>, [Policy; 2]> = HashMap::new();
    let (mut preview, mut users, mut servers) =
        (Preview::default(), BTreeSet::new(), BTreeSet::new());
    for host in link.all::<Host>("SELECT * FROM hosts WHERE revoked_at IS NULL", &[])? {
        let labels: Vec<_> =
            host.all_labels().into_iter().filter(|label| staged.contains(label)).collect();
        if !compiled.contains_key(&labels) {
            compiled.insert(labels.clone(), [before.compile(&labels)?, after.compile(&labels)?]);
        }
        let shown = preview.breaks.len();
        for seen in link.all::<Seen>("SELECT * FROM sightings WHERE host = ?1", params![host.id])? {
            for (tool, calls, hit) in seen.breaks(&compiled[&labels], before.files != after.files) {
                users.insert(seen.person.clone());
                servers.insert(seen.server.clone());
                let server = tidy(&seen.profile.describe().place(), 300);
                preview.breaks.push(Break {
                    host: host.name.clone(),
                    user: seen.person.clone(),
                    server,
                    tool,
                    reason: hit.reason,
                    calls,
                    last_seen: seen.last_seen,
                });
            }
        }
        preview.hosts += usize::from(preview.breaks.len() > shown);
        preview.breaks.sort_by_key(|broken| -broken.calls);
        preview.breaks.truncate(MAX_SHOWN);
    }
    Ok(Preview { users: users.len(), servers: servers.len(), ..preview })
}
