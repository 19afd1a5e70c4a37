//! Whether only root can have written a file. The daemon takes its orders from no other.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::fs::StatVfsMountFlags;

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
