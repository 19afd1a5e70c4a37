//! A wrapper such as `socat` or `docker run -i` passes its first line on to the real server, which
//! is met in turn. That line is how the two sessions are known for one conversation.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use mcpward_engine::identity::{Ecosystem, Identity, launchers};

use crate::protocol::{Kin, SessionId};

/// The sessions whose reader has its first line and has not answered yet.
#[derive(Default)]
pub struct Openings {
    by_session: HashMap<SessionId, Opening>,
    hasher: RandomState,
}

struct Opening {
    line: u64,
    head: u32,
    runs_a_container: bool,
    identity: Identity,
}

impl Openings {
    pub fn insert(&mut self, id: SessionId, line: &[u8], kin: &Kin, identity: &Identity) {
        let last = identity.chain.iter().filter_map(launchers::package).next_back();
        let opening = Opening {
            line: self.hasher.hash_one(line.trim_ascii()),
            head: kin.head,
            runs_a_container: last.is_some_and(|package| package.ecosystem == Ecosystem::Oci),
            identity: identity.clone(),
        };
        self.by_session.insert(id, opening);
    }

    /// The session that passed this same line on to here.
    pub fn find_outer(
        &mut self,
        line: &[u8],
        kin: &Kin,
        inner: &Identity,
    ) -> Option<(SessionId, Identity)> {
        let line = self.hasher.hash_one(line.trim_ascii());
        let wraps = |outer: &Opening| {
            kin.ancestors.contains(&outer.head)
                || (outer.runs_a_container && inner.container.is_some())
        };
        let found = self.by_session.iter().filter(|(_, outer)| outer.line == line && wraps(outer));
        let id = found.map(|(&id, _)| id).min()?;
        self.by_session.remove(&id).map(|outer| (id, outer.identity))
    }

    pub fn remove(&mut self, id: SessionId) {
        self.by_session.remove(&id);
    }
}
