//! The pages on which policy is written.

use std::collections::BTreeSet;

use askama::Template;
use mcpward_engine::fleet::Target;
use serde::Deserialize;

use super::{Content, grouped};
use crate::{
    failure::{Failure, Outcome},
    fleet::Work,
    inventory::{self, InventoryQuery, Server},
    policies::{
        Action, Definitions, Disposition, Shadow, Staged,
        files::{self, Distributed},
        release::{self, Version},
    },
    values::Nothing,
    web::parse_query,
};

/// The editor offers so many of the most used servers, besides those that are chosen.
const OFFERED: i64 = 200;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Flag,
    BlockAll,
    AllowAll,
}

impl Kind {
    fn of(policy: &Shadow) -> Self {
        match (policy.action, policy.disposition) {
            (Action::Block, Disposition::BlockAll) => Self::BlockAll,
            (Action::Block, Disposition::AllowAll) => Self::AllowAll,
            _ => Self::Flag,
        }
    }

    fn word(self) -> &'static str {
        ["flag", "block_all", "allow_all"][self as usize]
    }

    fn phrase(self) -> &'static str {
        ["Flags every server", "Blocks all but the listed", "Allows all but the listed"]
            [self as usize]
    }
}

/// A blocking policy, and whether it admits the server in question.
pub struct Choice {
    pub id: String,
    pub name: String,
    pub audience: String,
    pub blocks_all: bool,
    pub admits: bool,
}

fn audience(policy: &Shadow) -> String {
    if policy.audience.is_empty() { "everyone".into() } else { policy.audience.join(", ") }
}

pub fn choices(definitions: &Definitions, target: Option<&Target>) -> Vec<Choice> {
    let choice = |policy: &Shadow| Choice {
        id: policy.id.into(),
        name: policy.name.clone(),
        audience: audience(policy),
        blocks_all: policy.disposition == Disposition::BlockAll,
        admits: target.is_some_and(|target| policy.admits(target)),
    };
    // A rollout's two versions are one policy, unless one is replacing the other.
    let all = definitions.policies.iter().flat_map(Staged::versions);
    let mut choices: Vec<_> =
        all.filter(|policy| policy.action == Action::Block).map(choice).collect();
    choices.dedup_by(|later, earlier| later.id == earlier.id);
    choices
}

pub fn policies(work: &mut Work, _: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "policies.html")]
    struct Page<'a> {
        definitions: &'a Definitions,
        versions: Vec<Version>,
    }
    let mut versions = release::list(work, Nothing {})?.versions;
    versions.truncate(50);
    Content::of(
        "policies",
        "Policies",
        Page { definitions: &work.release()?.definitions, versions },
    )
}

#[derive(Deserialize)]
struct Wanted {
    id: Option<String>,
    /// With an `id`, that policy is to be replaced.
    kind: Option<Kind>,
    /// Ids from the inventory, to start the list with.
    #[serde(default)]
    server: Vec<String>,
}

struct Entry {
    target: Target,
    server: Option<Server>,
    is_listed: bool,
}

#[derive(Template)]
#[template(path = "policy.html")]
struct Editor<'a> {
    kind: Kind,
    /// The policy that is edited or replaced.
    staged: Option<&'a Staged<Shadow>>,
    replaces: bool,
    entries: Vec<Entry>,
}

impl Editor<'_> {
    fn latest(&self) -> Option<&Shadow> {
        self.staged.map(|staged| &staged.latest)
    }

    fn label(&self) -> Option<String> {
        self.staged?.label()
    }

    fn is_enabled(&self) -> bool {
        self.latest().is_none_or(|policy| policy.enabled)
    }

    fn list(&self) -> &'static str {
        if self.kind == Kind::BlockAll { "allowed" } else { "blocked" }
    }
}

pub fn policy(work: &mut Work, query: &str) -> Outcome<Content> {
    let (wanted, release): (Wanted, _) = (parse_query(query)?, work.release()?);
    let staged = wanted
        .id
        .map(|id| release.definitions.position(&id))
        .transpose()?
        .map(|index| &release.definitions.policies[index]);
    let (kind, replaces) = (
        wanted.kind.or(staged.map(|staged| Kind::of(&staged.latest))).unwrap_or(Kind::Flag),
        wanted.kind.and(staged).is_some(),
    );
    let mut listed: BTreeSet<_> =
        staged.filter(|_| !replaces).map(|staged| staged.latest.list.clone()).unwrap_or_default();
    let target =
        |server: &Server| Target::parse(&server.canonical_server_url).map_err(Failure::invalid);
    for id in wanted.server.iter().take(OFFERED as usize) {
        listed.extend(inventory::find(work, id)?.as_ref().map(target).transpose()?);
    }
    let mut entries = Vec::new();
    for server in
        inventory::list(work, InventoryQuery { limit: Some(OFFERED), ..Default::default() })?
            .servers
    {
        let target = target(&server)?;
        entries.push(Entry { is_listed: listed.remove(&target), target, server: Some(server) });
    }
    entries.extend(listed.into_iter().map(|target| Entry {
        target,
        server: None,
        is_listed: true,
    }));
    entries.sort_by_key(|entry| !entry.is_listed);
    let title = match staged {
        Some(staged) if replaces => format!("Replace {}", staged.latest.name),
        Some(staged) => staged.latest.name.clone(),
        None => "New policy".into(),
    };
    Content::of("policies", &title, Editor { kind, staged, replaces, entries })
}

pub fn file(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Deserialize)]
    struct Wanted {
        name: Option<String>,
    }
    #[derive(Template)]
    #[template(path = "file.html")]
    struct Page {
        file: Option<Distributed>,
    }
    let Wanted { name } = parse_query(query)?;
    let file = files::list(work, Nothing {})?
        .files
        .into_iter()
        .find(|file| Some(&file.name) == name.as_ref());
    if name.is_some() && file.is_none() {
        return Err(Failure::not_found("there is no such file"));
    }
    Content::of("policies", name.as_deref().unwrap_or("New policy file"), Page { file })
}
