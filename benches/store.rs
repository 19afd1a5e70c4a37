//! The reporting commands, on a million events that the agent has stored.

use std::{process::Command, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    AGENT, call, median,
    route::{Line, Route},
};

const EVENTS: usize = 1_000_000;
const TOOLS: usize = 50;

pub fn measure() -> Result<()> {
    let mut route = Route::open(&Line::native()?.under_agent(&[
        "--policy",
        "policy.yaml",
        "--state-dir",
        "million",
        "--events",
        "/dev/null",
    ]))?;
    let mut reply = Vec::new();
    for index in 0..EVENTS {
        let tool =
            if index % 1000 == 0 { "remove_file".into() } else { format!("t{:03}", index % TOOLS) };
        route.round_trip((call(8).replace("echo", &tool) + "\n").as_bytes(), &mut reply)?;
    }
    route.finish()?;
    let stored: i64 = rusqlite::Connection::open("million/state.db")?.query_one(
        "SELECT count(*) FROM events",
        [],
        |row| row.get(0),
    )?;
    ensure!(stored as usize >= EVENTS, "only {stored} events were stored");
    let size = std::fs::metadata("million/state.db")?.len() >> 20;

    println!("\n| Command, on {stored} events ({size} MiB) | Median of 5 |\n|---|---|");
    for line in [
        "events",
        "events --tool never_called",
        "events --user nobody --since 1d",
        "events --package never-run",
        "events --until 1d",
        "events --severity error",
        "servers",
        "status",
        "why",
        "policy suggest",
        "policy replay policy.yaml",
    ] {
        let run = |_| {
            let start = Instant::now();
            let output = Command::new(AGENT)
                .args(line.split(' '))
                .args(["--state-dir", "million"])
                .output()?;
            ensure!(!output.stdout.is_empty(), "{line} printed nothing");
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        println!(
            "| `{line}` | {:.0} ms |",
            median(&mut (0..5).map(run).collect::<Result<Vec<_>>>()?)
        );
    }
    Ok(())
}
