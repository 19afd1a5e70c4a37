//! What it costs a program to be looked at as it starts.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};

use crate::{
    ROUNDS,
    host::{ask, helper, under_agent},
    median,
    route::Route,
    row,
};

pub fn launch(words: &[&str]) -> Result<()> {
    let status = Command::new(words[0])
        .args(&words[1..])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status()?;
    ensure!(status.success(), "{words:?} failed");
    Ok(())
}

pub fn measure(tools: &Path) -> Result<()> {
    let package = |client: &str, file: &str| {
        tools.join("clients").join(client).join("node_modules").join(file)
    };
    fs::write("plain.py", "")?;
    fs::write("client.py", "if 0:\n    import mcp.client.stdio\n")?;
    fs::copy(package("claude", "@anthropic-ai/claude-code-linux-x64/claude"), "claude")?;
    fs::copy(package("goose", "@aaif/goose-binary-linux-x64/bin/goose"), "goose")?;
    let mut sides = [Route::start(&helper()?)?, under_agent()?];
    for (name, line, file, target) in [
        ("Claude Code", "./claude --version", Some("claude"), "5 ms"),
        ("goose", "./goose --version", Some("goose"), "5 ms"),
        ("a Python client", "/usr/bin/python3 -S client.py", Some("client.py"), "5 ms"),
        ("another Python script", "/usr/bin/python3 -S plain.py", None, "2 ms"),
        ("another executable", "/usr/bin/true", None, "0"),
    ] {
        let job = format!("launch {line}");
        let (plain, added) = compare(&mut sides, &job, 3 * ROUNDS, || Ok(()))?;
        row(&format!("Added to the start of {name}"), &plain, &added, target, "");
        // To the agent, a file whose times have changed is a new one.
        if let Some(file) = file {
            let (plain, added) =
                compare(&mut sides, &job, ROUNDS / 3, || launch(&["touch", file]))?;
            row("The same, the first time", &plain, &added, "300 ms", "");
        }
    }
    sides.into_iter().try_for_each(Route::finish)
}

fn compare(
    sides: &mut [Route; 2],
    job: &str,
    rounds: usize,
    prepare: impl Fn() -> Result<()>,
) -> Result<(String, String)> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        prepare()?;
        for (side, samples) in sides.iter_mut().zip(&mut samples) {
            thread::sleep(Duration::from_millis(20));
            samples.push(ask(side, job)?);
        }
    }
    let [plain, watched] = samples.map(|mut samples| median(&mut samples) / 1000.0);
    Ok((format!("no agent, {plain:.1} ms"), format!("{:.1} ms", watched - plain)))
}
