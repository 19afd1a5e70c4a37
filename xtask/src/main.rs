//! Development tasks. Each one installs what it needs, into `target/tools`.

mod checks;
mod demo;
mod ebpf;
mod fuzz;
mod sdks;
mod system;

use std::path::Path;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a real SDK client and server under the agent, and show what happened
    Demo,
    /// Run every check: formatters, linters and tests
    Test {
        /// Run only the tests, and give them these arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filter: Vec<String>,
    },
    /// Fuzz the parsers
    Fuzz {
        /// How long each target runs
        #[arg(long, default_value_t = 600)]
        seconds: u32,
        /// All, if absent
        targets: Vec<String>,
    },
    /// Rebuild agent/probes.o from agent-ebpf
    Ebpf,
    /// Measure the agent and the fleet server
    Bench {
        /// Only these parts
        #[arg(value_parser = ["stdio", "http", "rules", "guard", "store", "fleet"])]
        parts: Vec<String>,
    },
}

fn main() -> Result<()> {
    let task = Task::parse();
    let shell = Shell::new()?;
    shell.change_dir(
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask is not in a workspace")?,
    );
    match task {
        Task::Demo => demo::run(&shell),
        Task::Test { filter } => checks::run(&shell, &filter),
        Task::Fuzz { seconds, targets } => fuzz::run(&shell, seconds, targets),
        Task::Ebpf => ebpf::update(&shell),
        Task::Bench { parts } => {
            system::require(&shell, &[system::COMPILER, ("socat", "socat")])?;
            system::unpack(&shell, "nginx")?;
            sdks::services(&shell)?;
            cmd!(shell, "cargo build --locked --release -p mcpward-fleet").run()?;
            let bench = cmd!(shell, "cargo bench --locked -p mcpward --bench relay -- {parts...}");
            Ok(system::with_root_runner(bench).run()?)
        }
    }
}
