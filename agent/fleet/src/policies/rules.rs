//! Changes about one server. They write to the same lists as the policy editor.

use std::collections::BTreeSet;

use mcpward_engine::fleet::Target;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Action, Definitions, Disposition, Shadow, covers, release::Published};
use crate::{
    access::requests::{self, AccessRequest},
    db::params,
    failure::{Failure, Outcome},
    fleet::Work,
    values::Time,
};

/// The inventory's own spelling of a server. One that is `listed` stays so after the inventory has
/// forgotten it.
pub fn observed(work: &mut Work, text: &str, listed: &BTreeSet<Target>) -> Outcome<Target> {
    let target = Target::parse(text).map_err(Failure::invalid)?;
    if let Some(listed) = listed.get(&target) {
        return Ok(listed.clone());
    } else if target.is_wild() {
        return Err(Failure::invalid(format!(
            "{target} cannot be listed, since its `*` or `?` would stand for other servers too"
        )));
    }
    let found =
        work.link.first("SELECT target FROM servers WHERE id = ?1", params![target.id()])?;
    let with_arguments = "SELECT count(*) FROM servers WHERE substr(target, 1, length(?1)) = ?1";
    if found.is_none()
        && target.kind() == "sha256"
        && target.wider().is_none()
        && work.link.number(with_arguments, params![format!("{target} ")])? > 0
    {
        return Ok(target);
    }
    found.ok_or_else(|| {
        Failure::invalid(format!(
            "{target} has not been observed; let a call to it through under a flagging policy first"
        ))
    })
}

impl Definitions {
    /// Changes each of these policies, in any rollout's two versions alike. Returns their names.
    pub fn amend(&mut self, ids: &[String], change: impl Fn(&mut Shadow)) -> Outcome<String> {
        let mut names = Vec::new();
        for id in ids {
            let (index, named) = self.find(id)?;
            let (id, staged) = (named.id, &mut self.policies[index]);
            if staged.versions().all(|policy| policy.id != id || policy.action != Action::Block) {
                return Err(Failure::invalid(format!(
                    "“{}” only flags, so it has no list",
                    staged.latest.name
                )));
            }
            names.push(format!("“{}”", staged.latest.name));
            for policy in staged.versions_mut().filter(|policy| policy.id == id) {
                let before = policy.clone();
                change(policy);
                if *policy != before {
                    (policy.version, policy.updated_at) = (policy.version + 1, Time::now().0);
                }
            }
        }
        (!names.is_empty())
            .then(|| names.join(", "))
            .ok_or_else(|| Failure::invalid("`policy_ids` must name a blocking policy"))
    }

    pub fn access(&self, target: &Target) -> Standing {
        let blocking = || {
            self.policies
                .iter()
                .flat_map(|staged| staged.versions())
                .filter(|policy| policy.posture().is_some())
        };
        let is_granted = |policy: &Shadow| {
            let is_listed = policy.disposition == Disposition::BlockAll
                && policy.admits(target)
                && !policy.audience.is_empty();
            is_listed || policy.personal.values().any(|(granted, _)| granted == target)
        };
        let stops_all = |policy: &Shadow| {
            let is_lifted =
                policy.disposition == Disposition::BlockAll && blocking().any(is_granted);
            policy.posture().is_some()
                && policy.audience.is_empty()
                && !policy.admits(target)
                && !is_lifted
        };
        let is_whole = |staged: &&super::Staged<Shadow>| {
            staged.rollout.as_ref().is_none_or(|rollout| rollout.others.is_some())
        };
        match () {
            () if covers(&self.own, target) => Standing::Allowed,
            () if blocking().next().is_none() => Standing::Unenforced,
            () if blocking().all(|policy| policy.admits(target)) => Standing::Allowed,
            () if self
                .policies
                .iter()
                .filter(is_whole)
                .any(|staged| staged.versions().all(stops_all)) =>
            {
                Standing::Blocked
            }
            () => Standing::Restricted,
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Allowed,
    /// Blocked for some people or hosts.
    Restricted,
    Blocked,
    /// No policy blocks.
    #[default]
    Unenforced,
}

impl Standing {
    pub fn word(self) -> &'static str {
        ["allowed", "restricted", "blocked", "unenforced"][self as usize]
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ruling {
    Allow,
    Deny,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Its URL, `package:NAME`, `sha256:DIGEST` or `command:LINE`.
    server_url: String,
    decision: Ruling,
    /// Without it, the policies that its pending requests are against.
    policy_ids: Option<Vec<String>>,
    #[schemars(skip)]
    #[serde(rename = "project_id")]
    _project: Option<String>,
}

pub fn set(work: &mut Work, input: Rule) -> Outcome<Published> {
    let mut next = work.definitions()?;
    let listed =
        next.policies.iter().flat_map(|staged| staged.latest.list.iter().cloned()).collect();
    let (target, allows) =
        (observed(work, &input.server_url, &listed)?, input.decision == Ruling::Allow);
    let ids = match input.policy_ids {
        Some(ids) => ids,
        None => work.link.all(
            "SELECT DISTINCT policy_id FROM requests WHERE server_id = ?1 AND status = 'pending'",
            params![target.id()],
        )?,
    };
    let names = next.amend(&ids, |policy| policy.set_admitted(&target, allows))?;
    let version = work.publish(
        next,
        format!("{} {target} in {names}", if allows { "Allowed" } else { "Blocked" }),
    )?;
    Ok(Published { version })
}

/// Answers all of a server's requests. A denial changes no list.
pub fn resolve(work: &mut Work, input: Rule) -> Outcome<Published> {
    let target = observed(work, &input.server_url, &BTreeSet::new())?;
    let pending: Vec<String> = work.link.all(
        "SELECT id FROM requests WHERE server_id = ?1 AND status = 'pending'",
        params![target.id()],
    )?;
    let (status, ids, published) = match input.decision {
        Ruling::Allow => ("approved", input.policy_ids.clone(), set(work, input)?),
        Ruling::Deny => {
            work.summary = Some(format!("Denied {} requests for {target}", pending.len()));
            ("denied", None, Published { version: work.release()?.version })
        }
    };
    pending.iter().try_for_each(|id| requests::decide(work, id, status, ids.as_deref()))?;
    Ok(published)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ownership {
    server_url: String,
    own: bool,
}

pub fn set_own(work: &mut Work, input: Ownership) -> Outcome<Published> {
    let mut next = work.definitions()?;
    let target = observed(work, &input.server_url, &next.own)?;
    let summary = format!(
        "{} {target} as the organisation's own",
        if input.own { "Marked" } else { "Unmarked" }
    );
    next.own.remove(&target);
    next.own.extend(input.own.then_some(target));
    Ok(Published { version: work.publish(next, summary)? })
}

/// Brings each request that was not denied in line with what this policy does.
pub fn close_requests(work: &mut Work, next: &Definitions) -> Outcome<()> {
    for request in
        work.link.all::<AccessRequest>("SELECT * FROM requests WHERE status != 'denied'", &[])?
    {
        let target = Target::parse(&request.target).map_err(Failure::invalid)?;
        let policies: Vec<_> = request
            .policies()
            .iter()
            .filter_map(|id| next.find(id).ok())
            .flat_map(|(index, named)| {
                next.policies[index]
                    .versions()
                    .filter(|policy| policy.id == named.id && policy.action == Action::Block)
            })
            .collect();
        let grants = |policy: &&Shadow| {
            covers(&next.own, &target)
                || policy.admits(&target)
                || policy.personal.contains_key(&request.id)
        };
        match (&*request.status, policies.is_empty()) {
            ("pending", true) => requests::decide(work, &request.id, "denied", None)?,
            ("pending", false) if policies.iter().all(grants) => {
                requests::decide(work, &request.id, "approved", None)?
            }
            ("approved", false) if !policies.iter().any(grants) => {
                requests::decide(work, &request.id, "revoked", None)?
            }
            // A rollback has brought its grant back.
            ("revoked", _)
                if policies.iter().any(|policy| policy.personal.contains_key(&request.id)) =>
            {
                requests::decide(work, &request.id, "approved", None)?
            }
            _ => {}
        }
    }
    Ok(())
}
