//! The policies and commands that the manual shows.

use std::fs;

use crate::support::*;

/// Each fenced block of this language, in the README and under docs/.
fn blocks(language: &str) -> Vec<String> {
    let pages = fs::read_dir(root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([root().join("README.md")]);
    let text: String = pages.map(|page| fs::read_to_string(page).unwrap()).collect();
    let blocks: Vec<_> = text
        .split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect();
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn every_policy_is_valid() {
    for policy in blocks("yaml") {
        assert_eq!(
            Scene::new(&policy).run("mcpward policy validate policy").stderr,
            "",
            "{policy}"
        );
    }
}

/// A `console` block is commands, each followed by the start of some of the lines that it prints.
#[test]
#[ignore = "needs root"]
fn every_command_prints_what_is_shown() {
    for block in blocks("console") {
        let scene = Scene::new("");
        std::os::unix::fs::symlink(root().join("policies"), scene.path("policies")).unwrap();
        for step in format!("\n{block}").split("\n$ ").skip(1) {
            let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
            assert!(!line.contains("mcpward run"), "a host-wide agent runs only in a guest");
            let line = line.replace("sudo ", "");
            let stateful = [
                "exec",
                "proxy",
                "gateway",
                "approvals",
                "approve",
                "servers",
                "events",
                "why",
                "pins",
                "policy suggest",
                "policy replay",
            ];
            let line = stateful.iter().fold(line, |line, command| {
                line.replace(
                    &format!("mcpward {command}"),
                    &format!("mcpward {command} --state-dir state"),
                )
            });
            let finished = scene.run(&format!("sh -c {}", quote(&format!("exec 2>&1; {line}"))));
            for expected in shown.lines().map(|line| line.split('…').next().unwrap()) {
                assert!(
                    finished.stdout.lines().any(|line| line.starts_with(expected)),
                    "{line} did not print {expected:?}: {finished:?}"
                );
            }
            assert!(finished.status == 0 || !shown.trim().is_empty(), "{line}: {finished:?}");
        }
    }
}
