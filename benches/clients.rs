//! What it costs a program to be looked at as it starts, and to have its HTTPS read.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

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
        let (plain, added) = compare(&mut sides, &job, 3 * ROUNDS, 1, || Ok(()))?;
        row(&format!("Added to the start of {name}"), &plain, &added, target, "");
        // To the agent, a file whose times have changed is a new one.
        if let Some(file) = file {
            let (plain, added) =
                compare(&mut sides, &job, ROUNDS / 3, 1, || launch(&["touch", file]))?;
            row("The same, the first time", &plain, &added, "300 ms", "");
        }
    }
    https(tools, &mut sides)?;
    sides.into_iter().try_for_each(Route::finish)
}

/// curl is gated, and a copy of it that has MCP's method names is a client.
fn https(tools: &Path, sides: &mut [Route; 2]) -> Result<()> {
    const REQUESTS: u32 = 200;
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    fs::write("server.pem", made.cert.pem() + &made.signing_key.serialize_pem())?;
    fs::write("root.pem", made.cert.pem())?;
    fs::write("call.json", crate::call(64))?;
    fs::write("bulk", vec![b'x'; 32 << 20])?;
    fs::copy("/usr/bin/curl", "client")?;
    fs::File::options()
        .append(true)
        .open("client")?
        .write_all(b"tools/call notifications/initialized")?;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/odd_server.js");
    let mut server = Command::new(tools.join("node/bin/node"))
        .args([script, "tls"])
        .stdout(Stdio::piped())
        .spawn()?;
    let mut measure = || {
        let mut port = String::new();
        BufReader::new(server.stdout.take().context("no pipe")?).read_line(&mut port)?;
        let url = format!("https://localhost:{}/mcp", port.trim());
        let calls = format!("--json @call.json {url}?[1-{REQUESTS}]");
        for (name, program, arguments, count) in [
            ("a client's HTTPS call", "./client", calls.clone(), REQUESTS),
            (
                "the same, on a new connection",
                "./client",
                format!("--http1.1 -H connection:close {calls}"),
                REQUESTS,
            ),
            (
                "32 MiB each way that is not MCP",
                "./client",
                format!("--data-binary @bulk {url}/other?echo"),
                1,
            ),
            ("a gated call", "curl", calls.clone(), REQUESTS),
        ] {
            let job = format!("launch env -i SSL_CERT_FILE=root.pem {program} -sSf {arguments}");
            let (plain, added) = compare(sides, &job, ROUNDS / 3, count, || Ok(()))?;
            row(&format!("Added to {name}"), &plain, &added, "", "");
        }
        Ok(())
    };
    let measured = measure();
    server.kill()?;
    server.wait()?;
    measured
}

/// The job does what is measured `count` times.
fn compare(
    sides: &mut [Route; 2],
    job: &str,
    rounds: usize,
    count: u32,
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
    let [plain, watched] =
        samples.map(|mut samples| median(&mut samples) / 1000.0 / f64::from(count));
    Ok((format!("no agent, {plain:.2} ms"), format!("{:.2} ms", watched - plain)))
}
