//! `mcpward ca`.

mod install;

use std::path::PathBuf;

use anyhow::Result;
use mcpward_os::state::State;
use mcpward_supervisor::ca::{AuthorityFile, to_pem};

use self::install::System;
use super::{args::CaCommand, print, say};

pub fn run(command: CaCommand, state: &State, root: &std::path::Path) -> Result<()> {
    let list = |verb: &str, files: Vec<PathBuf>| {
        files.iter().for_each(|file| say(format_args!("{verb} {}", file.display())))
    };
    match command {
        CaCommand::Show { json } => {
            let authority = AuthorityFile(state.authority_file()?).load()?;
            let (sha256, pem) = (authority.fingerprint(), to_pem(&authority.certificate));
            let installed = System::open(root).is_ok_and(|system| system.has(&authority));
            if json {
                return Ok(print(format!("{:#}\n", serde_json::json!({"sha256": sha256, "installed": installed, "certificate": pem})).as_bytes())?);
            }
            say(format_args!(
                "SHA-256 {sha256}, {} the system's trust store",
                if installed { "in" } else { "not in" }
            ));
            print(pem.as_bytes())?;
        }
        CaCommand::Install => {
            list(
                "wrote",
                System::open(root)?.install(&AuthorityFile(state.authority_file()?).load()?)?,
            );
            say(format_args!(
                "clients trust it once they restart: log in again, and for services first run `systemctl daemon-reexec`"
            ));
        }
        CaCommand::Uninstall => list("removed", System::open(root)?.uninstall()?),
        CaCommand::Rotate => {
            let file = AuthorityFile(state.authority_file()?);
            let trusting = System::open(root)
                .ok()
                .filter(|system| file.0.exists() && file.load().is_ok_and(|old| system.has(&old)));
            let authority = file.rotate()?;
            if let Some(system) = trusting {
                list("wrote", system.install(&authority)?);
            }
            say(format_args!(
                "the new CA has SHA-256 {}; running clients need a restart",
                authority.fingerprint()
            ));
        }
    }
    Ok(())
}
