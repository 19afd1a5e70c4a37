//! The event file: appending to it, and turning it over.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};

use super::outlet::{Sink, Undelivered};
use crate::lock;

/// Older files are `NAME.1` to `NAME.5`.
pub const KEPT_FILES: u32 = 5;
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Where events are appended.
#[derive(Clone)]
pub struct EventFile {
    /// Absent for stdout.
    pub path: Option<PathBuf>,
    /// Of a new file, so that whoever ran `sudo` can read it.
    pub owner: Option<(u32, u32)>,
    /// 0 for no limit.
    pub max_bytes: u64,
}

pub fn numbered(path: &Path, number: u32) -> PathBuf {
    path.with_added_extension(number.to_string())
}

impl EventFile {
    pub fn open(&self) -> Result<File> {
        let Some(path) = &self.path else {
            return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
        };
        let open = |is_new| {
            File::options().append(true).mode(0o600).create(true).create_new(is_new).open(path)
        };
        let opened = match open(true) {
            Ok(file) => std::os::unix::fs::fchown(
                &file,
                self.owner.map(|ids| ids.0),
                self.owner.map(|ids| ids.1),
            )
            .map(|()| file),
            Err(_) => open(false),
        };
        opened.with_context(|| format!("cannot open the event file {}", path.display()))
    }

    /// What its events wait under in the spool. A pipe or a terminal is another one next time.
    pub fn spool_key(&self, file: &File) -> Option<String> {
        let path = self.path.as_ref().filter(|path| {
            !path.starts_with("/dev") && file.metadata().is_ok_and(|status| status.is_file())
        })?;
        Some(format!("file {}", std::path::absolute(path).ok()?.display()))
    }

    /// Calls `turned` from a thread of its own with each new file: when the last is full, or when
    /// another agent or logrotate has moved it.
    pub fn watch(self, file: &File, turned: impl Fn(&File) + Send + 'static) -> Result<()> {
        let is_plain =
            |path: &PathBuf| fs::symlink_metadata(path).is_ok_and(|status| status.is_file());
        let Some(path) = self.path.clone().filter(is_plain) else { return Ok(()) };
        let mut file = file.try_clone()?;
        let watch = move || loop {
            thread::sleep(LOOK_EVERY);
            if let Ok(Some(next)) = self.turn(&path, &file) {
                turned(&next);
                file = next;
            }
        };
        Ok(thread::Builder::new().name("event file".into()).spawn(watch).map(drop)?)
    }

    fn turn(&self, path: &Path, file: &File) -> Result<Option<File>> {
        let own = file.metadata()?;
        let is_current = || {
            fs::symlink_metadata(path)
                .is_ok_and(|named| (named.dev(), named.ino()) == (own.dev(), own.ino()))
        };
        // Agents that share the file take turns.
        if self.max_bytes > 0 && own.len() >= self.max_bytes && file.try_lock().is_ok() {
            if is_current() {
                (1..KEPT_FILES).rev().for_each(|number| {
                    drop(fs::rename(numbered(path, number), numbered(path, number + 1)))
                });
                let _ = fs::rename(path, numbered(path, 1));
            }
            file.unlock()?;
        }
        if is_current() {
            return Ok(None);
        }
        // Whoever can write the folder must not choose what root appends to.
        let found = File::options()
            .append(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path);
        match found {
            Ok(next) => Ok(next
                .metadata()
                .map(|status| status.is_file() && status.nlink() == 1)?
                .then_some(next)),
            Err(_) => {
                let next = File::options().append(true).mode(0o600).create_new(true).open(path)?;
                std::os::unix::fs::fchown(&next, Some(own.uid()), Some(own.gid()))
                    .map(|()| Some(next))
                    .map_err(Into::into)
            }
        }
    }
}

pub struct Appender {
    pub file: File,
    /// What it is to go on with.
    pub next: Arc<Mutex<Option<File>>>,
    /// A failed write left half a line.
    pub is_torn: bool,
}

impl Sink for Appender {
    /// One `write` for whole lines, so that agents can share a file.
    fn deliver(&mut self, lines: &str) -> Result<(), Undelivered> {
        if let Some(next) = lock(&self.next).take() {
            (self.file, self.is_torn) = (next, false);
        }
        let mut done = 0;
        while done < lines.len() {
            let rest = if done == 0 && self.is_torn { b"\n" } else { &lines.as_bytes()[done..] };
            match self.file.write(rest) {
                Ok(count) if done == 0 && self.is_torn => self.is_torn = count == 0,
                Ok(count) => done += count,
                // Whoever shares our stdout may have made it non-blocking.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    let _ =
                        rustix::event::poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None);
                }
                Err(error) => {
                    let whole =
                        memchr::memrchr(b'\n', &lines.as_bytes()[..done]).map_or(0, |end| end + 1);
                    self.is_torn |= whole < done;
                    return Err(Undelivered {
                        from: whole,
                        why: format!("cannot write events: {error}"),
                    });
                }
            }
        }
        Ok(())
    }
}
