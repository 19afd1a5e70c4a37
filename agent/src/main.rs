//! The `mcpward` binary. docs/architecture.md says how its parts fit together.

mod api;
mod ca;
mod cli;
mod control;
mod events;
mod fleet;
mod gateway;
mod journal;
mod listener;
mod metrics;
mod ownership;
mod policy_files;
mod process;
mod protocol;
mod proxy;
mod resolvers;
mod settings;
mod state;
mod store;
mod supervisor;
mod sys;
mod worker;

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
