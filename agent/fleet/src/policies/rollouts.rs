//! The end of a rollout, for policies and files alike.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Staged, release::Published};
use crate::{
    failure::{Failure, Outcome},
    fleet::Work,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EndRollout {
    label: String,
}

pub fn promote(work: &mut Work, input: EndRollout) -> Outcome<Published> {
    end_rollout(work, &input.label, true)
}

pub fn abandon(work: &mut Work, input: EndRollout) -> Outcome<Published> {
    end_rollout(work, &input.label, false)
}

fn end_rollout(work: &mut Work, label: &str, promotes: bool) -> Outcome<Published> {
    fn end<T>(items: Vec<Staged<T>>, label: &str, promotes: bool) -> Vec<Staged<T>> {
        let ended = |mut staged: Staged<T>| match staged
            .rollout
            .take_if(|rollout| rollout.label == label)
        {
            Some(rollout) if !promotes => {
                rollout.others.map(|latest| Staged { latest, rollout: None })
            }
            _ => Some(staged),
        };
        items.into_iter().filter_map(ended).collect()
    }
    let (label, mut next) = (label.trim().to_ascii_lowercase(), work.definitions()?);
    if !next.labels().contains(&label) {
        return Err(Failure::not_found("no rollout is under way to that label"));
    }
    (next.policies, next.files) =
        (end(next.policies, &label, promotes), end(next.files, &label, promotes));
    let summary = if promotes {
        format!("Gave all hosts what {label} had")
    } else {
        format!("Took back the rollout to {label}")
    };
    Ok(Published { version: work.publish(next, summary)? })
}
