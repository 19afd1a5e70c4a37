//! What a decision costs the engine under few rules and under many.

use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use mcpward_engine::{
    identity::{Claims, Identity, Server},
    mcp::{Forward, Frame, Peer, Session},
    policy::{Policy, Source},
};
use serde_json::{Value, json};

use crate::{ROUNDS, call, echo, median};

const CALLS: usize = 2000;

/// So many actions, roles, allowed tools and bindings. The call comes under the last of each.
fn policy(rules: usize) -> Result<Policy> {
    let names: Vec<_> =
        (1..rules).map(|index| format!("tool_{index}")).chain(["echo".into()]).collect();
    let rule = json!({"effect": "allow", "when": {"user.role_in": ["echo"], "arguments.text_matches": "^The"}});
    let role = |name: &String| json!({"allowed_tools": if name == "echo" { &names[..] } else { &names[..1] }});
    let policy = json!({
        "connectors": [{"id": "mcp", "actions": Value::from_iter(names.iter().map(|name| (name, rule.clone())))}],
        "roles": Value::from_iter(names.iter().map(|name| (name, role(name)))),
        "bindings": Value::from_iter(names.iter().map(|name| json!({"user": name, "tenant": name}))),
    });
    Ok(Policy::compile(&[Source { path: "rules.json".into(), text: policy.to_string() }], false)?)
}

pub fn measure() -> Result<()> {
    let policies = [policy(10)?, policy(1000)?];
    let frames = [(Peer::Client, call(64).into_bytes()), (Peer::Server, echo(call(64).as_bytes()))]
        .map(|(from, line)| (from, Frame::Line(line.into())));
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (policy, samples) in policies.iter().zip(&mut samples) {
            let claims = Claims { role: Some("echo".into()), ..Claims::default() };
            let mut session = Session::new(
                Server::new(String::new(), Identity::default()).called_by(claims, None),
                Default::default(),
            );
            session.assume_admitted();
            let start = Instant::now();
            for (from, frame) in frames.iter().cycle().take(2 * CALLS) {
                ensure!(
                    session.judge(policy, *from, frame, SystemTime::now()).forward
                        == Forward::Original,
                    "the call was refused"
                );
                session.take_events().for_each(drop);
            }
            samples.push(start.elapsed().as_secs_f64() * 1e6 / CALLS as f64);
        }
    }
    let [few, many] = samples.map(|mut samples| median(&mut samples));
    println!(
        "\n| A call and its answer in the engine, median | 10 rules | 1,000 rules | Ratio |\n|---|---|---|---|"
    );
    println!("| 64 B | {few:.2} µs | {many:.2} µs | {:.2} |", many / few);
    Ok(())
}
