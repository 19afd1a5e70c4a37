//! A stdio session that outlives the process that judged it.

use serde::{Deserialize, Serialize};

use super::{Session, Standing, Verdict};
use crate::{
    json::{Document, Skimmer},
    mcp::{Peer, pending::Id, refusal::failure},
};

const LOST: &str = "mcpward was restarted while it had this request, which may or may not have run";
const NEVER_SENT: &str =
    "mcpward was restarted while this call waited for approval; it did not run";

/// What a session must not forget. The next release reads it during an upgrade.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    entity: String,
    connect_event: Option<u64>,
    /// Absent until the reader has answered.
    reported: Option<Vec<String>>,
    names: Vec<String>,
    /// The ids of the calls that wait for a person.
    held: Vec<String>,
    /// Those that a person has answered, and that may be on their way to the server.
    pub released: Vec<String>,
}

impl Session {
    pub fn memory(&self) -> Memory {
        Memory {
            entity: self.server.entity.clone(),
            connect_event: self.connect_event,
            reported: match &self.standing {
                Standing::Unproven { .. } => None,
                Standing::Proven { reported } => Some(reported.clone()),
                Standing::Ended(_) => Some(Vec::new()),
            },
            names: self.server.names().into(),
            held: self.client_requests.held_ids().map(Id::to_json).collect(),
            released: Vec::new(),
        }
    }

    /// Changes when the reader first answers, and when it gives a new name.
    pub fn acquaintance(&self) -> usize {
        usize::from(self.is_proven()) + self.server.names().len()
    }

    /// An answer to a request from before gets every result rule.
    pub fn resume(&mut self, memory: Memory) -> Verdict {
        let server = self.server_mut();
        if !memory.entity.is_empty() {
            server.entity = memory.entity;
        }
        memory.names.iter().for_each(|name| server.declare(name));
        if let Some(reported) = memory.reported {
            (self.standing, self.is_in_inventory) = (Standing::Proven { reported }, true);
        }
        (self.connect_event, self.client_requests.has_unknown) = (memory.connect_event, true);
        memory.released.iter().for_each(|id| self.give_up_on(id));
        let unsent = memory
            .held
            .iter()
            .filter(|id| !memory.released.contains(id))
            .map(|id| failure(id, NEVER_SENT));
        let errors = unsent
            .chain(memory.released.iter().map(|id| failure(id, LOST)))
            .map(|line| line + "\n");
        Verdict { to_client: errors.collect::<String>().into(), ..Verdict::default() }
    }

    /// Its client has had an error, so an answer that comes after all is dropped.
    fn give_up_on(&mut self, id: &str) {
        self.lost.extend(Document::parse(id.as_bytes()).ok().map(|id| Id::of(id.root())));
    }

    /// For a line that may or may not have been delivered. Whoever waits on it gets an error. `None`
    /// if it is a notification that can do no harm twice, and so is to be judged again.
    pub fn lose(&mut self, from: Peer, line: &[u8]) -> Option<Verdict> {
        let (glimpses, mut verdict) = (Skimmer::over(line).glimpses, Verdict::default());
        if matches!(&glimpses[..], [only] if only.id.is_none() && only.methods == ["notifications/initialized"])
        {
            return None;
        }
        for glimpse in glimpses {
            let Some(id) = glimpse.id else { continue };
            let is_request = !glimpse.methods.is_empty();
            if is_request && from == Peer::Client {
                self.give_up_on(&id);
            }
            let asker = if is_request == (from == Peer::Client) {
                &mut verdict.to_client
            } else {
                &mut verdict.to_server
            };
            asker.extend((failure(&id, LOST) + "\n").bytes());
        }
        Some(verdict)
    }
}
