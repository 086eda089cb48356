//! Tells statically linked programs, which load no library.

use std::{
    env,
    ffi::OsString,
    fs::File,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

const LITTLE_ENDIAN_ELF_64: &[u8] = b"\x7fELF\x02\x01";
const ENTRY_AT: u64 = 24;
const SEGMENTS_AT: u64 = 32;
const SEGMENT_BYTES_AT: u64 = 54;
const SEGMENT_COUNT_AT: u64 = 56;

/// Any word counts, since the program is often an argument of its launcher.
pub fn static_programs(command: &[OsString]) -> impl Iterator<Item = &Path> {
    let words = command.iter().map(Path::new);
    words.filter(|word| locate(word).and_then(|path| is_static(&path)).unwrap_or(false))
}

/// As mpirun looks for a program: on the `PATH`, and then here.
pub fn locate(word: &Path) -> Option<PathBuf> {
    let is_bare = !word.as_os_str().as_encoded_bytes().contains(&b'/');
    let search = env::var_os("PATH").filter(|_| is_bare).unwrap_or_default();
    let mut paths = env::split_paths(&search).map(|folder| folder.join(word)).chain([word.into()]);
    paths.find(|path| {
        path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    })
}

/// It has an entry point, and names no loader.
fn is_static(path: &Path) -> Option<bool> {
    let file = File::open(path).ok()?;
    let number = |at: u64, len: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..len], at).ok().map(|()| u64::from_le_bytes(bytes))
    };
    if !number(0, 8)?.to_le_bytes().starts_with(LITTLE_ENDIAN_ELF_64) || number(ENTRY_AT, 8)? == 0 {
        return Some(false);
    }
    let (first, stride) = (number(SEGMENTS_AT, 8)?, number(SEGMENT_BYTES_AT, 2)?);
    for index in 0..number(SEGMENT_COUNT_AT, 2)? {
        if number(first.checked_add(index * stride)?, 4)? == u64::from(libc::PT_INTERP) {
            return Some(false);
        }
    }
    Some(true)
}
