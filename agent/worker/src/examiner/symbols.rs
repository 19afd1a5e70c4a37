//! Finds OpenSSL's functions in an ELF file.

use std::fs::File;

use mcpward_common::tap::function::{EXTENDED, FREES, WRITES};
use object::{
    LittleEndian, ReadCache, StringTable,
    elf::{FileHeader64, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, Sym64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};

const FUNCTIONS: [(&[u8], u64); 5] = [
    (b"SSL_write", WRITES),
    (b"SSL_write_ex", WRITES | EXTENDED),
    (b"SSL_read", 0),
    (b"SSL_read_ex", EXTENDED),
    (b"SSL_free", FREES),
];
const MAX_TABLE_BYTES: u64 = 64 << 20;

/// Returns each function's offset in the file, and its cookie.
pub fn functions(file: &File) -> Option<Vec<(u64, u64)>> {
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
