//! A round trip over stdio: direct, through socat, through the agent, under its taps, and through
//! mcpdome.

use std::{fs, thread, time::Duration};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    POLICY, ROUNDS, call, echo, median,
    route::{Line, Route},
    row,
};

/// What an agent still has to write down must not slow the next route.
const SETTLE: Duration = Duration::from_millis(40);

pub fn measure() -> Result<()> {
    fs::write("scanning.yaml", format!("{POLICY}scan: {{action: block}}"))?;
    for (name, server) in [("Python", Line::python()), ("compiled", Line::native()?)] {
        let agent = |state: &str, flags: &[&str]| {
            server.under_agent(&[&["--state-dir", &format!("{name}-{state}")], flags].concat())
        };
        let lines = [
            server.clone(),
            server.behind_socat(),
            agent("observed", &["--policy", "policy.yaml", "--observe"]),
            agent("enforced", &["--policy", "policy.yaml"]),
            agent("scanned", &["--policy", "scanning.yaml"]),
            server.behind_dome(&[])?,
            server.behind_dome(&["--enable-ward"])?,
        ];
        let mut routes = lines.iter().map(Route::open).collect::<Result<Vec<_>>>()?;
        for route in &mut routes[3..] {
            for denied in
                [call(9).replace("echo", "remove_file"), call(9).replace("quick", "chmod")]
            {
                ensure!(route.ask(&denied)?.contains(r#""error""#), "a route does not enforce");
            }
        }
        let compare = |measure: &str, socat: f64, ours: f64, dome: f64, target: &str| {
            let target = if name == "Python" { target } else { "" };
            row(
                &format!("{measure}, {name} server"),
                &format!("socat, {socat:.0} µs"),
                &format!("{:.2}x", ours / socat),
                target,
                &format!("{:.2}x", dome / socat),
            );
        };
        let [direct, socat, observed, enforced, _, dome, _] = time(&mut routes, 64, 500)?[..]
        else {
            continue;
        };
        compare("64 B round trip", socat, enforced, dome, "1.5x");
        row(
            "The same, observing",
            &format!("direct, {direct:.0} µs"),
            &format!("{:.2}x", observed / direct),
            "",
            "",
        );
        let [_, socat, _, enforced, scanned, dome, ward] = time(&mut routes, 1 << 20, 4)?[..]
        else {
            continue;
        };
        compare("1 MiB round trip", socat, enforced, dome, "2x");
        compare("1 MiB round trip with scanning", socat, scanned, ward, "3x");
        if name == "Python" {
            let scanning = &mut routes[4..5];
            let (small, large) = (time(scanning, 1 << 20, 1)?[0], time(scanning, 10 << 20, 1)?[0]);
            row(
                "Time per byte at 10 MiB, with scanning",
                "1 MiB",
                &format!("{:.2}x", large / small / 10.0),
                "flat",
                "",
            );
        }
        routes.into_iter().try_for_each(Route::finish)?;
        let events = fs::read_to_string(format!("{name}-observed/events.jsonl"))?;
        let seen = events.matches(r#""event_name":"mcp_request""#).count();
        ensure!(
            seen == ROUNDS * 504 && !events.contains("mcp_audit_gap"),
            "the taps saw {seen} calls"
        );
    }
    Ok(())
}

/// Each route's median, in microseconds.
fn time(routes: &mut [Route], size: usize, repeats: usize) -> Result<Vec<f64>> {
    let (request, mut reply) = ((call(size) + "\n").into_bytes(), Vec::new());
    let expected: Value = serde_json::from_slice(&echo(&request))?;
    let mut samples = vec![Vec::new(); routes.len()];
    for _ in 0..ROUNDS {
        for (route, samples) in routes.iter_mut().zip(&mut samples) {
            for _ in 0..repeats {
                samples.push(route.round_trip(&request, &mut reply)?);
            }
            ensure!(serde_json::from_slice::<Value>(&reply)? == expected, "a reply was altered");
            thread::sleep(SETTLE);
        }
    }
    Ok(samples.iter_mut().map(|samples| median(samples)).collect())
}
