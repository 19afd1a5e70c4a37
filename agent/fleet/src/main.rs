//! The `mcpward-fleet` binary. docs/fleet.md says what it does.

mod access;
mod args;
mod audit;
mod cli;
mod db;
mod failure;
mod fleet;
mod hosts;
mod inventory;
#[path = "../../src/cli/manuals.rs"]
mod manuals;
mod policies;
mod values;
mod web;

use std::{
    process::ExitCode,
    sync::{Mutex, MutexGuard, PoisonError},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::main()
}

/// Nothing here panics while it holds a lock, so a poisoned one still guards sound data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
