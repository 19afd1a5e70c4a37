//! Finds OpenSSL's functions in the files that a process runs.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    sync::Mutex,
};

use mcpward_common::tap::function::{EXTENDED, FREES, WRITES};
use mcpward_os::{
    lock,
    process::{
        Process,
        files::{Version, version},
    },
};
use object::{
    LittleEndian, ReadCache, StringTable,
    elf::{FileHeader64, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, Sym64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};
use procfs::process::{MMPermissions, MMapPath};

const FUNCTIONS: [(&[u8], u64); 5] = [
    (b"SSL_write", WRITES),
    (b"SSL_write_ex", WRITES | EXTENDED),
    (b"SSL_read", 0),
    (b"SSL_read_ex", EXTENDED),
    (b"SSL_free", FREES),
];
/// Besides the executable, the files that are OpenSSL or may have it built in.
const LIBRARIES: [&str; 4] = ["libssl", "libnode", "libpython", "_ssl."];
const MAX_LIBRARIES: usize = 8;
const MAX_TABLE_BYTES: u64 = 64 << 20;
const MAX_CACHED: usize = 4096;

/// Each function's offset in the file, and its cookie.
type Functions = Vec<(u64, u64)>;

static CACHE: Mutex<BTreeMap<Version, Functions>> = Mutex::new(BTreeMap::new());

pub struct Library {
    pub file: File,
    pub version: Version,
    pub functions: Functions,
}

pub fn find(process: &Process) -> Vec<Library> {
    let executable = fs::read_link(process.path("exe")).unwrap_or_default();
    let maps = process.procfs().ok().and_then(|own| own.maps().ok());
    let wanted = maps.iter().flatten().filter(|map| {
        let MMapPath::Path(path) = &map.pathname else { return false };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        map.perms.contains(MMPermissions::EXECUTE)
            && (*path == executable || LIBRARIES.iter().any(|start| name.starts_with(start)))
    });
    let open = |(start, end): (u64, u64)| {
        // This names the very file that is mapped, in whatever namespace, even if it was replaced.
        let path = process.path(&format!("map_files/{start:x}-{end:x}"));
        let file = fs::metadata(&path)
            .ok()
            .filter(fs::Metadata::is_file)
            .and_then(|_| File::open(path).ok())?;
        let version = version(&file)?;
        let cached = lock(&CACHE).get(&version).cloned();
        let functions = cached.unwrap_or_else(|| functions(&file).unwrap_or_default());
        let mut cache = lock(&CACHE);
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(version, functions.clone());
        (!functions.is_empty()).then_some(Library { file, version, functions })
    };
    wanted.take(MAX_LIBRARIES).filter_map(|map| open(map.address)).collect()
}

fn functions(file: &File) -> Option<Functions> {
    let (data, endian) = (&ReadCache::new(file), LittleEndian);
    let header = FileHeader64::<LittleEndian>::parse(data).ok()?;
    let (sections, segments) =
        (header.section_headers(endian, data).ok()?, header.program_headers(endian, data).ok()?);
    let offset = |address: u64| {
        segments.iter().filter(|segment| segment.p_type(endian) == PT_LOAD).find_map(|segment| {
            let within = address
                .checked_sub(segment.p_vaddr(endian))
                .filter(|&within| within < segment.p_filesz(endian))?;
            within.checked_add(segment.p_offset(endian))
        })
    };
    let in_table = |kind| {
        let table = sections.iter().find(|section| section.sh_type(endian) == kind)?;
        let names = sections.get(table.sh_link(endian) as usize)?;
        let names = (table.sh_size(endian).max(names.sh_size(endian)) <= MAX_TABLE_BYTES)
            .then(|| names.data(endian, data).ok())??;
        memchr::memmem::find(names, b"SSL_write")?;
        let (names, symbols) = (
            StringTable::new(names, 0, names.len() as u64),
            table.data_as_array::<Sym64<_>, _>(endian, data).ok()?,
        );
        let found = FUNCTIONS.iter().filter_map(|(name, cookie)| {
            let is_it = |symbol: &&Sym64<_>| {
                !symbol.is_undefined(endian) && symbol.name(endian, names) == Ok(name)
            };
            Some((offset(symbols.iter().find(is_it)?.st_value(endian))?, *cookie))
        });
        Some(found.collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    in_table(SHT_DYNSYM).or_else(|| in_table(SHT_SYMTAB))
}
