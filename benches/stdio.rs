//! A round trip over stdio: direct, through socat, through the agent, and under its taps.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{AGENT, ROUNDS, call, echo, median};

const SETTLE: Duration = Duration::from_millis(80);
const BUFFER: usize = 256 * 1024;

pub fn serve() -> Result<()> {
    let (mut input, mut line) = (BufReader::with_capacity(BUFFER, io::stdin().lock()), Vec::new());
    while input.read_until(b'\n', &mut line)? > 0 {
        io::stdout().write_all(&echo(&line))?;
        line.clear();
    }
    Ok(())
}

pub struct Route {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Route {
    fn start(words: &[&str]) -> Result<Self> {
        let mut child = Command::new(words[0])
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        Ok(Self { child, input, output: BufReader::with_capacity(BUFFER, output) })
    }

    pub fn under_agent(flags: &[&str]) -> Result<Self> {
        let me = env::current_exe()?.display().to_string();
        Self::start(
            &[&[AGENT, "exec", "--policy", "policy.yaml"], flags, &["--", &me, "stdio-server"]]
                .concat(),
        )
    }

    pub fn finish(self) -> Result<()> {
        let Self { mut child, input, .. } = self;
        drop(input);
        Ok(child.wait().map(drop)?)
    }

    /// In microseconds.
    pub fn round_trip(&mut self, request: &[u8], reply: &mut Vec<u8>) -> Result<f64> {
        reply.clear();
        let start = Instant::now();
        self.input.write_all(request)?;
        self.output.read_until(b'\n', reply)?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    }
}

pub fn measure() -> Result<()> {
    let me = env::current_exe()?.display().to_string();
    let mut routes = [
        Route::start(&[&me, "stdio-server"])?,
        Route::start(&[
            "socat",
            "-b",
            &BUFFER.to_string(),
            "-",
            &format!("EXEC:{me} stdio-server,pipes"),
        ])?,
        Route::under_agent(&["--state-dir", "state"])?,
        Route::under_agent(&["--state-dir", "observed", "--observe"])?,
    ];
    let mut reply = Vec::new();
    routes[2].round_trip((call(1).replace("echo", "remove_file") + "\n").as_bytes(), &mut reply)?;
    ensure!(String::from_utf8_lossy(&reply).contains("blocked"), "the agent is not enforcing");

    println!(
        "\n| Stdio round trip, median | Direct | socat | mcpward | mcpward / socat | Tapped | Tapped / direct |\n|---|---|---|---|---|---|---|"
    );
    for (name, size, repeats) in [("64 B", 64, 1000), ("1 MiB", 1 << 20, 10)] {
        let request = (call(size) + "\n").into_bytes();
        let expected = echo(&request);
        let mut samples = [const { Vec::new() }; 4];
        for _ in 0..ROUNDS {
            for (route, samples) in routes.iter_mut().zip(&mut samples) {
                for _ in 0..repeats {
                    samples.push(route.round_trip(&request, &mut reply)?);
                    ensure!(reply == expected, "a reply was altered");
                }
                // What an agent still has to write down must not slow the next route.
                thread::sleep(SETTLE);
            }
        }
        let [direct, socat, agent, tapped] = samples.map(|mut samples| median(&mut samples));
        println!(
            "| {name} | {direct:.1} µs | {socat:.1} µs | {agent:.1} µs | {:.2} | {tapped:.1} µs | {:.2} |",
            agent / socat,
            tapped / direct
        );
    }
    routes.into_iter().try_for_each(Route::finish)?;
    let events = std::fs::read_to_string("observed/events.jsonl")?;
    let seen = events.matches(r#""event_name":"mcp_request""#).count();
    ensure!(
        seen == ROUNDS * 1010 && !events.contains("mcp_audit_gap"),
        "the taps saw {seen} calls"
    );
    Ok(())
}
