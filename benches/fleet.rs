//! The fleet server with 5,000 simulated hosts on loopback, and 100,000 servers in its inventory.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use mcpward_engine::fleet::{About, CHECK_IN, CheckIn, ENROL, Enrolled, REPORT, Signed, Statement};
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{AGENT, median};

const HOSTS: usize = 5000;
/// Each host has these of its own, and two that all have.
const SERVERS_PER_HOST: usize = 20;
const CHANGES: usize = 10;

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.0),
            rustix::process::Signal::INT,
        )
        .ok();
        let _ = self.0.wait();
    }
}

/// Also returns the line of its stderr that has `word`.
fn start(command: &mut Command, word: &str) -> Result<(Running, String)> {
    let mut running = Running(command.stderr(Stdio::piped()).spawn()?);
    let mut lines =
        BufReader::new(running.0.stderr.take().context("no pipe")?).lines().map_while(Result::ok);
    let line = lines.find(|line| line.contains(word)).context("it did not start")?;
    std::thread::spawn(move || {
        lines.filter(|line| line.contains("ERROR")).for_each(|line| eprintln!("{line}"))
    });
    Ok((running, line))
}

#[derive(Clone)]
struct Caller {
    http: reqwest::Client,
    url: String,
    key: String,
}

impl Caller {
    async fn send(&self, path: &str, body: Option<Value>) -> Result<String> {
        let url = format!("{}{path}", self.url);
        let request = body.map_or_else(
            || self.http.get(&url),
            |body| self.http.post(&url).body(body.to_string()),
        );
        Ok(request.bearer_auth(&self.key).send().await?.error_for_status()?.text().await?)
    }

    async fn enrol(&self, number: usize) -> Result<Enrolled> {
        let enrolled = self
            .send(
                ENROL,
                Some(json!({"token": "token", "about": {"name": format!("host-{number}")}})),
            )
            .await?;
        let sighting = |row: usize| {
            let package = if row < SERVERS_PER_HOST {
                format!("package-{number}-{row}@1.0")
            } else {
                format!("common-{row}@1.0")
            };
            let launch = json!({"command": "/usr/bin/npx", "args": ["-y", package], "user": format!("user-{}", number % 2000)});
            let (calls, state) = ((number * 31 + row * 977) % 5000 + 2, "observed");
            json!({
                "row": row, "revision": 1, "first_seen": i64::MAX, "last_seen": i64::MAX, "calls": calls, "tools": [["read", calls - 1], ["write", 1]],
                "profile": {"id": format!("{row:016x}"), "identity": {"chain": [launch]}},
                "coverage": {"coverage": state, "reason": "", "coverage_if_enforced": state, "reason_if_enforced": ""},
            })
        };
        self.send(
            REPORT,
            Some(json!({"sightings": (0..SERVERS_PER_HOST + 2).map(sighting).collect::<Vec<_>>()})),
        )
        .await?;
        Ok(serde_json::from_str(&enrolled)?)
    }

    /// Says when it has had each version, and checked the signature.
    async fn follow(
        self,
        enrolled: Enrolled,
        arrivals: mpsc::UnboundedSender<Instant>,
    ) -> Result<()> {
        let key = UnparsedPublicKey::new(&ED25519, hex::decode(enrolled.public_key)?);
        let mut check_in =
            CheckIn { about: About::default(), counter: 0, digest: String::new(), waits: true };
        loop {
            if let Some((line, _)) =
                self.send(CHECK_IN, Some(json!(check_in))).await?.split_once('\n')
            {
                let signed: Signed = serde_json::from_str(line)?;
                key.verify(signed.statement.as_bytes(), &hex::decode(signed.signature)?)?;
                Statement {
                    counter: check_in.counter,
                    digest: check_in.digest,
                    version: check_in.about.version,
                    ..
                } = serde_json::from_str(&signed.statement)?;
                arrivals.send(Instant::now())?;
            }
        }
    }
}

/// Returns the 99th percentile of a change's way to the hosts, and the slowest median of the pages.
async fn drive(admin: Caller) -> Result<[f64; 3]> {
    let (mut hosts, (arrivals, mut arrived)) = (JoinSet::new(), mpsc::unbounded_channel());
    for number in 0..HOSTS {
        let host = Caller { key: format!("{number:040}"), ..admin.clone() };
        let enrolled = host.enrol(number).await?;
        hosts.spawn(host.follow(enrolled, arrivals.clone()));
    }
    let mut all_arrivals = async || {
        let mut times = Vec::new();
        while times.len() < HOSTS {
            tokio::time::timeout(Duration::from_secs(60), arrived.recv_many(&mut times, HOSTS))
                .await?;
        }
        anyhow::Ok(times)
    };
    all_arrivals().await?;
    let mut delays = Vec::new();
    for change in 0..CHANGES {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let listed: Vec<_> =
            (0..100).map(|number| format!("package:package-{number}-{change}")).collect();
        let sent = Instant::now();
        admin
            .send(
                "/rpc/risk.createPolicy",
                Some(json!({"action": "block", "shadow_mcp_allowed_stdio": listed})),
            )
            .await?;
        delays.extend(
            all_arrivals().await?.into_iter().map(|time| (time - sent).as_secs_f64() * 1e3),
        );
    }
    delays.sort_unstable_by(f64::total_cmp);

    tokio::time::sleep(Duration::from_secs(2)).await;
    let overview: Value = serde_json::from_str(&admin.send("/rpc/fleet.getOverview", None).await?)?;
    ensure!(
        overview["servers"] == HOSTS * SERVERS_PER_HOST + 2 && overview["current_hosts"] == HOSTS,
        "{overview}"
    );
    let mut slowest = [0.0_f64; 2];
    for (kind, path) in [
        (0, "/inventory"),
        (0, "/inventory?cursor=40.8&limit=200"),
        (0, "/rpc/access.listShadowMCPInventory?limit=200"),
        (0, "/"),
        (1, "/inventory?q=package-4321-"),
        (1, "/inventory?q=a"),
        (1, "/search?q=common-20@1.0"),
    ] {
        let mut times = Vec::new();
        for _ in 0..15 {
            let asked = Instant::now();
            ensure!(admin.send(path, None).await?.contains("-"), "{path} is empty");
            times.push(asked.elapsed().as_secs_f64() * 1e3);
        }
        slowest[kind] = slowest[kind].max(median(&mut times));
    }
    Ok([delays[delays.len() * 99 / 100], slowest[0], slowest[1]])
}

fn measure_on(name: &str, database: &str) -> Result<()> {
    let mut serve = Command::new(Path::new(AGENT).with_file_name("mcpward-fleet"));
    serve
        .args(["serve", "--listen", "127.0.0.1:0", "--database", database])
        .envs([("MCPWARD_ADMIN_KEY", "key"), ("MCPWARD_ENROLL_TOKEN", "token")]);
    let (server, line) = start(&mut serve, "ready")?;
    let admin = Caller {
        http: reqwest::Client::builder().no_proxy().build()?,
        url: line.rsplit(' ').next().unwrap_or_default().into(),
        key: "key".into(),
    };
    let [delay, pages, searches] = tokio::runtime::Runtime::new()?.block_on(drive(admin))?;
    let peak =
        procfs::process::Process::new(server.0.id() as i32)?.status()?.vmhwm.unwrap_or_default()
            / 1024;
    println!("| {name} | {delay:.0} ms | {peak} MiB | {pages:.0} ms | {searches:.0} ms |");
    Ok(())
}

pub fn measure(tools: &Path) -> Result<()> {
    println!(
        "\n| Fleet | A change reaches 99% | Server's peak memory | Slowest page | Slowest search |\n|---|---|---|---|---|"
    );
    measure_on("SQLite", "fleet.db")?;
    // It refuses to run as root.
    let postgres = |program: &str| {
        let mut command = Command::new("unshare");
        command
            .args(["--map-user=1000", "--map-group=1000"])
            .arg(tools.join("services/bin").join(program));
        command
    };
    ensure!(
        postgres("initdb")
            .args(["-U", "fleet", "-A", "trust", "-E", "UTF8", "data"])
            .output()?
            .status
            .success(),
        "initdb failed"
    );
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let _running = start(
        postgres("postgres").args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &port]),
        "ready to accept",
    )?;
    measure_on("PostgreSQL", &format!("postgres://fleet@127.0.0.1:{port}/postgres"))
}
