//! The `mcpward` binary: the command line, and the commands that need no privilege.
//! docs/architecture.md says how the crates fit together.

mod api;
mod cli;
mod gateway;
mod proxy;
mod standalone;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::main()
}
