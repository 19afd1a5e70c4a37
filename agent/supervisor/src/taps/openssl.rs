//! Finds OpenSSL's functions in the files that a process runs.

use std::{
    fs::{self, File},
    num::NonZeroUsize,
    os::fd::AsFd,
    sync::{LazyLock, Mutex},
};

use lru::LruCache;
use mcpward_os::{
    examination::{Job, Subject},
    lock,
    process::{
        Process,
        files::{Rights, Version, version},
    },
};
use procfs::process::{MMPermissions, MMapPath};

use crate::{clients::snapshot::open_mapped, examiner::Examiner};

/// Besides the executable, the files that are OpenSSL or may have it built in.
const LIBRARIES: [&str; 4] = ["libssl", "libnode", "libpython", "_ssl."];
const MAX_LIBRARIES: usize = 8;

const MAX_CACHED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Each function's offset in the file, and its cookie.
type Functions = Vec<(u64, u64)>;

static CACHE: LazyLock<Mutex<LruCache<Version, Functions>>> =
    LazyLock::new(|| LruCache::sparse(MAX_CACHED).into());

pub struct Library {
    pub file: File,
    pub version: Version,
    pub functions: Functions,
}

pub fn find(examiner: &Examiner, process: &Process) -> Vec<Library> {
    let executable = fs::read_link(process.path("exe")).unwrap_or_default();
    let maps = process.procfs().ok().and_then(|own| own.maps().ok());
    let wanted = maps.iter().flatten().filter(|map| {
        let MMapPath::Path(path) = &map.pathname else { return false };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        map.perms.contains(MMPermissions::EXECUTE)
            && (*path == executable || LIBRARIES.iter().any(|start| name.starts_with(start)))
    });
    let open = |address| {
        let file = open_mapped(process, address)?;
        let version = version(&file)?;
        let cached = lock(&CACHE).get(&version).cloned();
        let functions = cached.or_else(|| symbols(examiner, &file))?;
        lock(&CACHE).put(version, functions.clone());
        (!functions.is_empty()).then_some(Library { file, version, functions })
    };
    wanted.take(MAX_LIBRARIES).filter_map(|map| open(map.address)).collect()
}

/// The result serves every user, so no user's process makes it.
fn symbols(examiner: &Examiner, file: &File) -> Option<Functions> {
    const NOBODY: u32 = 65534;
    let subject = Subject {
        rights: Rights { uid: NOBODY, gid: NOBODY, groups: Vec::new() },
        ..Subject::default()
    };
    examiner.run(&subject, Job::Symbols, &[], &[File::open("/").ok()?.as_fd(), file.as_fd()]).ok()
}
