//! Development tasks. Each one installs what it needs, into `target/tools`.

mod checks;
mod demo;
mod ebpf;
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
    /// Rebuild agent/probes.o from agent-ebpf
    Ebpf,
    /// Measure what the agent adds to a round trip
    Bench,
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
        Task::Ebpf => ebpf::update(&shell),
        Task::Bench => {
            system::require(&shell, &[system::COMPILER, ("socat", "socat")])?;
            let nginx = system::unpack(&shell, "nginx")?.join("usr/sbin/nginx");
            // sudo may reset `PATH`, so nginx is named in full.
            let bench = cmd!(shell, "cargo bench --locked -p mcpward --bench relay -- {nginx}");
            Ok(system::with_root_runner(bench).run()?)
        }
    }
}
