//! Whether only root can have written a file, or chosen where a path leads. The daemon takes its
//! orders from no other, and root writes nowhere else.

use std::{
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, FileType, Mode, OFlags, StatVfsMountFlags};

use crate::policy_files::Invalid;

const MAX_LINKS: usize = 40;
const STICKY: u32 = 0o1000;

/// Checks `path`, all that leads to it, and what is directly in it. What does not exist yet is passed over.
pub fn check(path: &Path) -> Result<(), Invalid> {
    let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    [path.to_owned()].into_iter().chain(inside).try_for_each(|path| {
        let flaw = std::path::absolute(&path).and_then(|whole| flaw(&whole, 0)).map_err(|error| Invalid(format!("{}: {error}", path.display())))?;
        flaw.map_or(Ok(()), |(place, what, cure)| {
            Err(Invalid(format!("a user other than root could have changed {}: {} {what}. Run `{cure}` on that, or use a folder such as /etc/mcpward", path.display(), place.display())))
        })
    })
}

fn flaw(path: &Path, links: usize) -> io::Result<Option<(PathBuf, &'static str, &'static str)>> {
    let mut place = PathBuf::new();
    let mut rest = path.components();
    while let Some(part) = rest.next() {
        place.push(part);
        let status = match fs::symlink_metadata(&place) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            status => status?,
        };
        let is_shared =
            status.mode() & 0o002 != 0 || (status.mode() & 0o020 != 0 && status.gid() != 0);
        // In a folder such as /tmp, others can add files but cannot replace root's.
        let is_guarded =
            status.is_dir() && status.mode() & STICKY != 0 && rest.clone().next().is_some();
        // As Kubernetes mounts a ConfigMap.
        let is_read_only = || {
            rustix::fs::statvfs(&place)
                .is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
        };
        if status.uid() != 0 {
            return Ok(Some((place, "is not root's", "chown root")));
        } else if status.is_symlink() && links == MAX_LINKS {
            return Err(rustix::io::Errno::LOOP.into());
        } else if status.is_symlink() {
            return flaw(
                &place.with_file_name("").join(fs::read_link(&place)?).join(rest.as_path()),
                links + 1,
            );
        } else if is_shared
            && (status.is_file() || status.is_dir())
            && !is_guarded
            && !is_read_only()
        {
            return Ok(Some((place, "is writable by others", "chmod go-w")));
        }
    }
    Ok(None)
}

/// A handle on what `path` leads to. Root follows no link that another user could have put there.
pub fn resolve(from: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let open = |folder: &OwnedFd, name: &Path, more| {
        rustix::fs::openat(folder, name, OFlags::PATH | OFlags::CLOEXEC | more, Mode::empty())
    };
    let start = rustix::fs::openat(from, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    path.iter().map(Path::new).try_fold(start, |folder, name| {
        let next = open(&folder, name, OFlags::NOFOLLOW)?;
        let status = rustix::fs::fstat(&next)?;
        if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
            Ok(next)
        } else if rustix::process::geteuid().is_root()
            && (status.st_uid != 0 || !is_roots(&folder)?)
        {
            Err(io::Error::other(format!(
                "{} is a link that a user other than root could have made; give the real path",
                name.display()
            )))
        } else {
            Ok(open(&folder, name, OFlags::empty())?)
        }
    })
}

/// The same for the folder that `path` is in.
pub fn folder_of(path: &Path) -> io::Result<OwnedFd> {
    resolve(CWD, path.parent().unwrap_or(path))
}

/// Whether only root can replace root's entries in it.
fn is_roots(folder: impl AsFd) -> io::Result<bool> {
    let status = rustix::fs::fstat(folder)?;
    Ok(status.st_uid == 0 && (status.st_mode & 0o002 == 0 || status.st_mode & STICKY != 0))
}
