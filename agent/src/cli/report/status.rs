//! `mcpward status`.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use mcpward_engine::event::Severity;
use mcpward_worker::{
    control,
    control::{Request, Status},
    store,
    store::{
        pins::Stored,
        query::{
            Query,
            events::{Filter, Page},
        },
    },
};
use serde::Serialize;

use super::{Source, events::text, folder, servers::inventory, show};
use crate::cli::table::facts;

const RECENT: Duration = Duration::from_secs(24 * 3600);
/// More than this many are not counted.
const MAX_COUNTED: u32 = 2000;

#[derive(Serialize)]
struct Report {
    running: bool,
    state_dir: PathBuf,
    #[serde(flatten)]
    agent: Option<Status>,
    /// `closed` or `open`, while a dead agent's probes stand in for it.
    failing: Option<&'static str>,
    /// How many have each coverage.
    servers: BTreeMap<&'static str, usize>,
    servers_if_enforced: BTreeMap<&'static str, usize>,
    changed_tools: usize,
    /// Among the newest warnings and errors of the last 24 hours.
    blocked: usize,
    reported: usize,
    gaps: usize,
    #[serde(skip)]
    is_cut: bool,
}

/// Returns whether an agent runs.
pub fn status(given: Option<PathBuf>, json: bool) -> Result<bool> {
    let state_dir = folder(given)?;
    let agent = mcpward_os::control_socket::connect(&state_dir)
        .is_ok()
        .then(|| control::ask::<Status>(&state_dir, &Request::Status))
        .transpose()?;
    let source = Source::open(Some(state_dir.clone()))?;
    let mut counts = [BTreeMap::new(), BTreeMap::new()];
    for entry in inventory(&source)? {
        counts
            .iter_mut()
            .zip(entry.states())
            .for_each(|(counts, state)| *counts.entry(state).or_default() += 1);
    }
    let since = Some(store::micros(SystemTime::now() - RECENT));
    let filter = Filter {
        since,
        severity: Some(Severity::Warn as u8),
        last: Some(MAX_COUNTED),
        ..Filter::default()
    };
    let page: Page = source.ask(Query::Events(filter.into()))?;
    let count = |kind| page.events.iter().filter(|event| text(event, "type") == Some(kind)).count();
    let [servers, servers_if_enforced] = counts;
    let report = Report {
        running: agent.is_some(),
        failing: mcpward_supervisor::lift::leftover(&state_dir),
        state_dir,
        agent,
        servers,
        servers_if_enforced,
        changed_tools: source
            .ask::<Vec<Stored>>(Query::Pins)?
            .iter()
            .filter(|pin| pin.diff.is_some())
            .count(),
        blocked: count("remediation"),
        reported: count("log"),
        gaps: count("event"),
        is_cut: page.is_cut,
    };
    show(json, &report, words).map(|()| report.running)
}

fn words(report: &Report) -> String {
    let tally = |counts: &BTreeMap<_, usize>| {
        let parts: Vec<_> =
            counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
        if parts.is_empty() { "none seen".into() } else { parts.join(", ") }
    };
    let absent = report.failing.map_or("not running".into(), |failing| {
        let refused =
            if failing == "closed" { "all new MCP" } else { "what is known to be denied" };
        format!("not running. Its probes refuse {refused} until it starts, or `mcpward lift`")
    });
    let agent = report.agent.as_ref().map_or(vec![("Agent", absent)], |agent| {
        vec![
            ("Agent", format!("{} on {} since {}", agent.mode, agent.scope, agent.started)),
            (
                "Processes",
                format!(
                    "supervisor {}, worker {}, version {}",
                    agent.pid, agent.worker_pid, agent.version
                ),
            ),
            (
                "Policy",
                if agent.policy_files.is_empty() {
                    "none".into()
                } else {
                    agent.policy_files.join(", ")
                },
            ),
            (
                "Lifted",
                if agent.is_lifted {
                    "nothing is enforced until `mcpward lift --undo`".into()
                } else {
                    String::new()
                },
            ),
            (
                "Worker",
                format!(
                    "under {}; restarts: {}",
                    if agent.confinement.is_empty() {
                        "no sandbox".into()
                    } else {
                        agent.confinement.join(" and ")
                    },
                    agent.worker_restarts
                ),
            ),
            ("Fleet", agent.fleet.as_ref().map(ToString::to_string).unwrap_or_default()),
            (
                "Spool",
                Some(agent.spooled_events)
                    .filter(|&count| count > 0)
                    .map(|count| format!("{count} events wait for the collector or the file"))
                    .unwrap_or_default(),
            ),
            ("Policy error", agent.policy_error.clone().unwrap_or_default()),
            (
                "Content",
                if agent.records_content { "recorded for replay".into() } else { String::new() },
            ),
        ]
    });
    let Report { blocked, reported, gaps, changed_tools, .. } = report;
    facts(agent.into_iter().chain([
        ("State", report.state_dir.display().to_string()),
        ("Servers", tally(&report.servers)),
        (
            "If enforced",
            if report.servers == report.servers_if_enforced {
                String::new()
            } else {
                tally(&report.servers_if_enforced)
            },
        ),
        (
            "Changed tools",
            if *changed_tools > 0 {
                format!("{changed_tools}; see `mcpward pins`")
            } else {
                String::new()
            },
        ),
        (
            "Last 24 hours",
            format!(
                "{}{blocked} blocked, {reported} reported, {gaps} gaps",
                if report.is_cut { "at least " } else { "" }
            ),
        ),
    ]))
}
