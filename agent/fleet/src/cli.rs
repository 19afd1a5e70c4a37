//! Starts the server, and turns its outcome into an exit status.

use std::{io::Write, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::{
    access::oidc::Oidc,
    args::{Cli, Command, Serve},
    db::Database,
    fleet::Fleet,
    web::{self, Door},
};

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::INFO)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .init();
    let failed = |error| (1, error);
    let outcome = match command {
        Command::Serve(flags) => {
            prepare(&flags).map_err(|error| (2, error)).and_then(|(door, public_url, oidc)| {
                serve(&flags, door, public_url, oidc).map_err(failed)
            })
        }
        Command::Openapi => writeln!(std::io::stdout(), "{:#}", web::openapi())
            .map_err(|error| failed(error.into())),
        Command::Manuals { folder } => {
            crate::manuals::write(Cli::command(), &folder).map_err(|error| failed(error.into()))
        }
    };
    ExitCode::from(outcome.err().map_or(0, |(status, error)| {
        eprintln!("mcpward-fleet: error: {error:#}");
        status
    }))
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// What fails here is a usage error.
fn prepare(flags: &Serve) -> Result<(Door, Option<String>, Option<Oidc>)> {
    let public_url = flags.public_url.as_deref().map(|text| {
        let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("--public-url takes an http or https URL")?;
        ensure!(url.path() == "/", "--public-url takes no path");
        Ok(url.origin().ascii_serialization())
    });
    let public_url = public_url.transpose()?;
    Ok((Door::new(flags)?, public_url.clone(), Oidc::new(flags, public_url)?))
}

fn serve(flags: &Serve, door: Door, public_url: Option<String>, oidc: Option<Oidc>) -> Result<()> {
    let mut open_files = getrlimit(Resource::Nofile);
    open_files.current = open_files.maximum;
    let _ = setrlimit(Resource::Nofile, open_files);
    // First, so that credentials are not made and printed by a start that then fails.
    let listener = door.listen()?;
    let is_secure =
        flags.tls_cert.is_some() || public_url.as_ref().is_some_and(|url| url.starts_with("https"));
    let fleet = Fleet::open(Database::open(&flags.database)?, public_url, is_secure, oidc)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let served = runtime.block_on(door.serve(listener, Box::leak(Box::new(fleet))));
    runtime.shutdown_background();
    served
}
