//! `cargo xtask demo`: one client, one server, and what the agent does to their conversation.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{sdks, system};

pub fn run(shell: &Shell) -> Result<()> {
    system::require(shell, &[system::COMPILER])?;
    let python = sdks::python(shell)?.join("bin/python");
    let built =
        cmd!(shell, "cargo build --locked -p mcpward --message-format json-render-diagnostics")
            .read()?;
    let executable =
        |line| Some(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?.to_owned());
    let agent = built.lines().find_map(executable).context("cargo built no executable")?;

    let scratch = tempfile::tempdir()?;
    let (client, policies) = (
        shell.current_dir().join("tests/fixtures/client.py"),
        shell.current_dir().join("policies"),
    );
    let _scratch = shell.push_dir(scratch.path());
    let (sudo, state) = (system::sudo(), scratch.path());
    let governed = |policy: &str, events: &str| {
        let policy = policies.join(policy);
        println!("{}", cmd!(shell, "{agent} policy validate {policy}").quiet().read()?);
        println!("\nThe client:");
        // A client whose server was refused exits with an error.
        cmd!(shell, "env {sudo...} {agent} exec --state-dir {state} --events {events} --policy {policy} -- {python} {client}").quiet().ignore_status().run()?;
        show_events(shell, Path::new(events))
    };

    println!(
        "\n== 1. Without mcpward, a client of the official SDK deletes a file through its server\n"
    );
    cmd!(shell, "{python} {client}").quiet().run()?;
    println!(
        "\n== 2. The same two programs, under `mcpward exec --policy policies/fileserver.json`\n"
    );
    governed("fileserver.json", "tools.jsonl")?;
    println!(
        "\n== 3. Again, under policies/sanctioned-only.yaml, which does not list this server\n"
    );
    governed("sanctioned-only.yaml", "servers.jsonl")
}

fn show_events(shell: &Shell, file: &Path) -> Result<()> {
    println!("\nThe events:");
    for line in shell.read_file(file).context("the agent did not run")?.lines() {
        let event: Value = serde_json::from_str(line)?;
        let text = |key: &str| event["attributes"][key].as_str().unwrap_or_default();
        let (word, what) = match text("event_name") {
            "mcp_client_connect" => {
                ("found", format!("a stdio server: {}", text("process.command_line")))
            }
            "mcp_request" if text("outcome") == "blocked" => continue,
            "mcp_request" => {
                ("allowed", format!("{} {}", text("mcp.method.name"), text("gen_ai.tool.name")))
            }
            "mcp_policy_violation" if text("type") == "remediation" => {
                ("BLOCKED", format!("{}: {}", text("violation.type"), text("violation.content")))
            }
            _ => ("warning", text("description").to_owned()),
        };
        println!("  {word:<8} {what}");
    }
    Ok(())
}
