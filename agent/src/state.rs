//! The state folder, and the files that the agent appends to.

use std::{
    env,
    fs::{DirBuilder, File, OpenOptions},
    io,
    os::{
        fd::AsFd,
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use mcpward_engine::policy::{Options, Policy, Source};

use crate::{
    ca::AuthorityFile,
    events::{Keeping, Trail},
    fleet, policy_files,
    resolvers::Resolver,
    store,
    worker::{approvals::Desk, hub::Hub},
};

pub const SYSTEM_FOLDER: &str = "/var/lib/mcpward";

/// Dropping it flushes the events, and then tells the fleet of them.
pub type Recording = (Trail, Option<fleet::Following>);

#[derive(Clone)]
pub struct State {
    folder: Option<PathBuf>,
    events: Option<PathBuf>,
    /// Calls' content is kept for `policy replay`.
    pub records_content: bool,
    pub fleet: Option<fleet::Settings>,
}

impl State {
    pub fn new(folder: Option<PathBuf>, events: Option<PathBuf>) -> Self {
        Self { folder: folder.or_else(default_folder), events, records_content: false, fleet: None }
    }

    /// Where events go, for people to read.
    pub fn events_place(&self) -> String {
        match self.events.clone().or_else(|| Some(self.place().ok()?.join("events.jsonl"))) {
            Some(path) if path != Path::new("-") => path.display().to_string(),
            _ => "stdout".into(),
        }
    }

    /// Opens the event file. One that `--events` names and that is new is given to `owner`, so that
    /// whoever ran `sudo` can read it.
    pub fn open_events(&self, owner: Option<(u32, u32)>) -> Result<File> {
        let Some(path) = &self.events else {
            return self.open("events.jsonl");
        };
        if path == Path::new("-") {
            return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
        }
        let opened = match appending().create_new(true).open(path) {
            Ok(file) => {
                std::os::unix::fs::fchown(&file, owner.map(|ids| ids.0), owner.map(|ids| ids.1))
                    .map(|()| file)
            }
            Err(_) => appending().create(true).open(path),
        };
        opened.with_context(|| format!("cannot open the event file {}", path.display()))
    }

    pub fn open_known_servers(&self) -> Result<File> {
        self.open("known-servers.jsonl")
    }

    pub fn authority(&self) -> Result<AuthorityFile> {
        Ok(AuthorityFile(self.folder()?.join("ca-key.pem")))
    }

    /// Where the folder is, whether or not it exists.
    pub fn place(&self) -> Result<PathBuf> {
        self.folder.clone().context("there is no home folder to keep state in; give --state-dir")
    }

    /// Makes the folder if it is missing. Others may pass through root's, to reach the control
    /// socket. Each file in it is private.
    pub fn folder(&self) -> Result<PathBuf> {
        let folder = self.place()?;
        let mode = if rustix::process::geteuid().is_root() { 0o711 } else { 0o700 };
        let made = DirBuilder::new().recursive(true).mode(mode).create(&folder);
        made.with_context(|| {
            format!("cannot make {}; choose another folder with --state-dir", folder.display())
        })?;
        Ok(folder)
    }

    fn open(&self, name: &str) -> Result<File> {
        let path = self.folder()?.join(name);
        let opened = appending().read(true).create(true).custom_flags(libc::O_NOFOLLOW).open(&path);
        opened.with_context(|| {
            format!("cannot open {}; choose another folder with --state-dir", path.display())
        })
    }

    /// What `proxy` and `gateway` run on. They can do without a state folder.
    pub fn start_hub(&self, sources: &[Source], options: Options) -> Result<(Arc<Hub>, Recording)> {
        let policy = Arc::new(policy_files::compile(sources, &options)?);
        let resolver = Resolver::from_environment()?.map(Resolver::start).transpose()?;
        let trail = self.start_trail(policy.clone())?;
        let hub = Hub::new(
            policy,
            sources.to_vec(),
            options,
            trail.events.clone(),
            self.desk(),
            resolver,
        );
        let join = |settings| {
            fleet::Member::open(settings, &self.folder()?)?.join(&hub, false)?.follow(|| ())
        };
        let fleet = self.fleet.clone().map(join).transpose()?;
        Ok((hub, (trail, fleet)))
    }

    pub fn desk(&self) -> Desk {
        let state = self.clone();
        Desk::on_demand(move || store::open(&state.folder()?))
    }

    fn start_trail(&self, policy: Arc<Policy>) -> Result<Trail> {
        let file = self.open_events(None)?;
        let database = self.folder().and_then(|folder| store::open(&folder));
        let database = database.inspect_err(|error| {
            tracing::warn!("{error:#}; the inventory and the pins will not be kept")
        });
        Trail::start(
            file,
            database.ok(),
            Keeping { policy, records_content: self.records_content, is_daemon: false },
        )
    }
}

fn appending() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.append(true).mode(0o600);
    options
}

fn default_folder() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some(SYSTEM_FOLDER.into());
    }
    let configured =
        env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(configured.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("mcpward"))
}
