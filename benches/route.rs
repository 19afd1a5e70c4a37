//! The ways from a client to a stdio server.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

use crate::{AGENT, echo, tools};

const BUFFER: usize = 256 * 1024;

const INITIALIZE: &str = r#"{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"bench","version":"1"}}}"#;
const INITIALIZED: &str = r#"{"jsonrpc":"2.0","id":0,"result":{"protocolVersion":"2025-11-25","capabilities":{},"serverInfo":{"name":"echo","version":"1"}}}"#;

/// As much of [`crate::POLICY`] as mcpdome can do. It has no rules on results, and no redaction.
const DOME_RULES: &str = r#"
[mcpdome]
version = "1"
default_effect = "deny"
[[rules]]
id = "tools"
priority = 1
effect = "deny"
identities = "*"
tools = ["remove_file", "drop_*"]
[[rules]]
id = "patterns"
priority = 2
effect = "deny"
identities = "*"
tools = "*"
arguments = [{param = "*", deny_regex = ['\b(?:chmod|chown|mkfs)\b', 'DROP\s+TABLE']}]
[[rules]]
id = "rest"
priority = 3
effect = "allow"
identities = "*"
tools = "*"
"#;

pub fn serve() -> Result<()> {
    let (mut input, mut line) = (BufReader::with_capacity(BUFFER, io::stdin().lock()), Vec::new());
    input.read_until(b'\n', &mut line)?;
    println!("{INITIALIZED}");
    line.clear();
    while input.read_until(b'\n', &mut line)? > 0 {
        io::stdout().write_all(&echo(&line))?;
        line.clear();
    }
    Ok(())
}

/// A command line, as words.
#[derive(Clone)]
pub struct Line(pub Vec<String>);

impl Line {
    pub fn after(words: &[&str], rest: &[String]) -> Self {
        Self(words.iter().map(|word| word.to_string()).chain(rest.iter().cloned()).collect())
    }

    /// This very program.
    pub fn own(arguments: &[&str]) -> Result<Self> {
        Ok(Self::after(&[&[&*env::current_exe()?.to_string_lossy()], arguments].concat(), &[]))
    }

    pub fn native() -> Result<Self> {
        Self::own(&["stdio-server"])
    }

    pub fn python() -> Self {
        Self::after(
            &[
                "/usr/bin/python3",
                concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/echo_server.py"),
            ],
            &[],
        )
    }

    pub fn under_agent(&self, flags: &[&str]) -> Self {
        Self::after(&[&[AGENT, "exec"], flags, &["--"]].concat(), &self.0)
    }

    pub fn behind_socat(&self) -> Self {
        Self::after(
            &["socat", "-b", &BUFFER.to_string(), "-", &format!("EXEC:{},pipes", self.0.join(" "))],
            &[],
        )
    }

    pub fn behind_dome(&self, flags: &[&str]) -> Result<Self> {
        fs::write("dome.toml", DOME_RULES)?;
        let program = tools().join("mcpdome/bin/thunder-dome");
        let start = [
            &*program.to_string_lossy(),
            "proxy",
            "--config",
            "dome.toml",
            "--log-level",
            "off",
            "--enforce-policy",
            "--upstream",
        ];
        Ok(Self::after(&[&start[..], &[&self.0.join(" ")], flags].concat(), &[]))
    }
}

pub struct Route {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Route {
    pub fn start(line: &Line) -> Result<Self> {
        // mcpdome writes its audit trail there.
        let stderr = fs::File::options().create(true).append(true).open("stderr.log")?;
        let mut child = Command::new(&line.0[0])
            .args(&line.0[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr)
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        Ok(Self { child, input, output: BufReader::with_capacity(BUFFER, output) })
    }

    /// Returns once the server has answered `initialize`.
    pub fn open(line: &Line) -> Result<Self> {
        let mut route = Self::start(line)?;
        let reply = route.ask(INITIALIZE)?;
        ensure!(
            reply.contains("serverInfo"),
            "{:?} answered {reply:?}: {}",
            line.0,
            fs::read_to_string("stderr.log")?
        );
        Ok(route)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn finish(self) -> Result<()> {
        let Self { mut child, input, .. } = self;
        drop(input);
        Ok(child.wait().map(drop)?)
    }

    pub fn ask(&mut self, line: &str) -> Result<String> {
        let mut reply = Vec::new();
        self.round_trip(format!("{line}\n").as_bytes(), &mut reply)?;
        Ok(String::from_utf8(reply)?)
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
