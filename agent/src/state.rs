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
};

use anyhow::{Context, Result};

use crate::ca::AuthorityFile;

pub struct State {
    folder: Option<PathBuf>,
    events: Option<PathBuf>,
}

impl State {
    pub fn new(folder: Option<PathBuf>, events: Option<PathBuf>) -> Self {
        Self { folder: folder.or_else(default_folder), events }
    }

    /// Where events go, for people to read.
    pub fn events_place(&self) -> String {
        match self.events.clone().or_else(|| self.path("events.jsonl").ok()) {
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
        let path = self.path("ca-key.pem")?;
        make_folder(&path)
            .with_context(|| format!("cannot make the folder of {}", path.display()))?;
        Ok(AuthorityFile(path))
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        Ok(self
            .folder
            .as_ref()
            .context("there is no home folder to keep state in; give --state-dir")?
            .join(name))
    }

    fn open(&self, name: &str) -> Result<File> {
        let path = self.path(name)?;
        let opened = make_folder(&path).and_then(|()| {
            appending().read(true).create(true).custom_flags(libc::O_NOFOLLOW).open(&path)
        });
        opened.with_context(|| {
            format!("cannot open {}; choose another folder with --state-dir", path.display())
        })
    }
}

fn make_folder(file: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file))
}

fn appending() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.append(true).mode(0o600);
    options
}

fn default_folder() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some("/var/lib/mcpward".into());
    }
    let configured =
        env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(configured.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("mcpward"))
}
