//! The files behind a launch: their fingerprint and digests.
//!
//! The paths come from a user. They are opened with that user's rights, inside that process's
//! root, regular files only, and within a size and a time limit.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use mcpward_types::{Launch, launchers};
use nix::unistd::{self, Gid, Uid};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use sha2::{Digest, Sha256};

use super::{Process, descriptors::reopen};
use crate::lock;

const MAX_FILE_BYTES: u64 = 512 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Threads that may be stuck on one user's dead mount before that user's files are not tried.
const MAX_READERS_PER_USER: usize = 256;
const MAX_CACHED_DIGESTS: usize = 4096;

/// Changes whenever a file's content can have.
pub type Version = (u64, u64, u64, i64, i64);

static DIGESTS: Mutex<BTreeMap<Version, String>> = Mutex::new(BTreeMap::new());
static READERS: Mutex<BTreeMap<u32, Arc<()>>> = Mutex::new(BTreeMap::new());

/// Fills in `launch.fingerprint`, and `launch.digests` if asked. What cannot be read stays empty,
/// and then matches no entry. `is_running` says that the process has not run another `execve` since.
pub fn examine(process: &Process, launch: &mut Launch, is_running: bool, digests: bool) {
    let ticket = {
        let mut readers = lock(&READERS);
        readers.retain(|_, tickets| Arc::strong_count(tickets) > 1);
        readers.entry(launch.uid).or_default().clone()
    };
    let Some(view) = View::of(process, is_running)
        .ok()
        .filter(|_| Arc::strong_count(&ticket) <= MAX_READERS_PER_USER)
    else {
        return;
    };
    let (sender, receiver) = mpsc::channel();
    let mut examined = launch.clone();
    let reader = thread::Builder::new().name("files".into()).spawn(move || {
        let _ticket = ticket;
        if view.become_owner().is_ok() {
            view.examine(&mut examined, digests);
            let _ = sender.send(examined);
        }
    });
    if let (Ok(_), Ok(examined)) = (reader, receiver.recv_timeout(TIME_LIMIT)) {
        *launch = examined;
    }
}

/// The file system as one process sees it.
struct View {
    root: OwnedFd,
    folder: PathBuf,
    executable: Option<OwnedFd>,
    mounts: u64,
    status: procfs::process::Status,
}

impl View {
    fn of(process: &Process, is_running: bool) -> io::Result<Self> {
        let handle = |entry| {
            rustix::fs::open(process.path(entry), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        };
        let (root, folder) =
            (fs::read_link(process.path("root"))?, fs::read_link(process.path("cwd"))?);
        Ok(Self {
            root: handle("root")?,
            folder: Path::new("/").join(folder.strip_prefix(root).unwrap_or(&folder)),
            executable: handle("exe").ok().filter(|_| is_running),
            mounts: fs::metadata(process.path("ns/mnt"))?.ino(),
            status: process.status()?,
        })
    }

    /// Changes only this thread, and only for files: the user gains no right to signal it.
    fn become_owner(&self) -> io::Result<()> {
        if rustix::process::geteuid().is_root() {
            let groups: Vec<_> =
                self.status.groups.iter().map(|&gid| rustix::thread::Gid::from_raw(gid)).collect();
            rustix::thread::set_thread_groups(&groups)?;
            unistd::setfsgid(Gid::from_raw(self.status.fgid));
            let owner = Uid::from_raw(self.status.fuid);
            unistd::setfsuid(owner);
            // The call reports no error, but a second one returns what the first left.
            if unistd::setfsuid(owner) != owner {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        }
        Ok(())
    }

    fn find(&self, path: &str) -> Option<OwnedFd> {
        let (flags, resolve) =
            (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
        rustix::fs::openat2(&self.root, self.folder.join(path), flags, Mode::empty(), resolve).ok()
    }

    fn examine(mut self, launch: &mut Launch, digests: bool) {
        let executable = self.executable.take().or_else(|| self.find(&launch.command));
        let named = launchers::script(launch);
        let file = self.folder.join(named.as_ref().map_or(&*launch.command, |script| script.path));
        let file = file.components().collect::<PathBuf>().to_string_lossy().into_owned();
        let is_doubtful = named.as_ref().is_some_and(|script| !script.runs_alone);
        // Node adds the extension itself.
        let script = named.and_then(|script| {
            self.find(script.path).or_else(|| self.find(&format!("{}.js", script.path)))
        });
        let doubtful = script
            .as_ref()
            .filter(|_| is_doubtful)
            .and_then(|script| version(&script.try_clone().ok()?.into()));
        let files: Vec<_> = [executable, script]
            .into_iter()
            .flatten()
            .map(File::from)
            .filter_map(|file| Some((version(&file)?, file)))
            .collect();
        let versions: Vec<_> = files.iter().map(|(version, _)| version).collect();
        let facts = serde_json::json!([
            launch.uid,
            self.mounts,
            self.folder.to_string_lossy(),
            launch.command,
            launch.args,
            versions
        ]);
        launch.file = Some(file);
        launch.fingerprint = (!launch.cut).then(|| hex::encode(Sha256::digest(facts.to_string())));
        if digests {
            launch.digests.clear();
            for (version, file) in &files {
                match digest(*version, file).ok() {
                    digest if Some(*version) == doubtful => launch.doubtful_digest = digest,
                    digest => launch.digests.extend(digest),
                }
            }
        }
    }
}

pub fn version(file: &File) -> Option<Version> {
    let status =
        file.metadata().ok().filter(|status| status.is_file() && status.len() <= MAX_FILE_BYTES)?;
    Some((status.dev(), status.ino(), status.len(), status.ctime(), status.ctime_nsec()))
}

fn digest(version: Version, handle: &File) -> io::Result<String> {
    // Opened even if the digest is cached, since that is the test of the user's right to read it.
    let file = File::from(reopen(handle, OFlags::RDONLY | OFlags::NONBLOCK)?);
    if let Some(digest) = lock(&DIGESTS).get(&version) {
        return Ok(digest.clone());
    }
    let mut hasher = Sha256::new();
    io::copy(&mut file.take(version.2), &mut hasher)?;
    let digest = hex::encode(hasher.finalize());
    let mut cache = lock(&DIGESTS);
    if cache.len() == MAX_CACHED_DIGESTS {
        cache.clear();
    }
    cache.insert(version, digest.clone());
    Ok(digest)
}
