//! Which crate may use which. The supervisor runs as root, so it may call as little as possible.

use std::{
    collections::{BTreeSet, HashMap},
    process::Command,
};

use serde_json::Value;

use crate::support::*;

/// Every package that each workspace member links, by name.
fn linked() -> HashMap<String, BTreeSet<String>> {
    let platform = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version", "1", "--locked", "--filter-platform", &platform])
        .current_dir(root())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let by_id = |list: &Value| -> HashMap<String, Value> {
        list.as_array().unwrap().iter().map(|one| (text(&one["id"]).into(), one.clone())).collect()
    };
    let (packages, nodes) = (by_id(&metadata["packages"]), by_id(&metadata["resolve"]["nodes"]));
    let name = |id: &str| text(&packages[id]["name"]).to_owned();
    let below = |member: &Value| {
        let (mut unread, mut seen) = (vec![text(member)], BTreeSet::new());
        while let Some(id) = unread.pop() {
            for edge in nodes[id]["deps"].as_array().unwrap() {
                let kinds = edge["dep_kinds"].as_array().unwrap();
                if kinds.iter().any(|kind| kind["kind"].is_null())
                    && seen.insert(text(&edge["pkg"]))
                {
                    unread.push(text(&edge["pkg"]));
                }
            }
        }
        (name(text(member)), seen.into_iter().map(name).collect())
    };
    metadata["workspace_members"].as_array().unwrap().iter().map(below).collect()
}

#[test]
fn imports_point_one_way_and_root_links_little() {
    let linked = linked();
    for (member, allowed) in [
        ("types", ""),
        ("os", "common types"),
        ("engine", "types"),
        ("supervisor", "common os types"),
        ("worker", "common engine os types"),
        ("fleet", "engine types"),
    ] {
        let all = &linked[&format!("mcpward-{member}")];
        let ours: Vec<_> = all.iter().filter_map(|name| name.strip_prefix("mcpward-")).collect();
        assert_eq!(ours.join(" "), allowed, "{member}");
    }
    for member in ["mcpward-supervisor", "mcpward-engine"] {
        for banned in ["tokio", "hyper", "reqwest", "rusqlite"] {
            assert!(!linked[member].contains(banned), "{member} links {banned}");
        }
    }
}
