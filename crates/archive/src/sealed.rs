//! The envelope round Millpond's own files: JSON with a version and a checksum.

use std::path::Path;

use crc_fast::{CrcAlgorithm, Digest};
use millpond_model::{Error, Result, bail, error};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::fs::{Fs, FsExt};

pub(crate) const VERSION: u64 = 1;
pub(crate) const FILE_BYTES_MAX: u64 = 1 << 30;

#[derive(Deserialize)]
struct Envelope<'a> {
    version: u64,
    /// Of the version's digits and the body's text, so that a damaged version is not taken for a newer one.
    crc32c: u32,
    #[serde(borrow)]
    body: &'a RawValue,
}

pub(crate) fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

pub(crate) fn crc32c_digest() -> Digest {
    Digest::new(CrcAlgorithm::Crc32Iscsi)
}

fn checksum(version: u64, body: &str) -> u32 {
    let mut digest = crc32c_digest();
    digest.update(version.to_string().as_bytes());
    digest.update(body.as_bytes());
    digest.finalize() as u32
}

pub(crate) fn seal(what: &str, body: &impl Serialize) -> Result<Vec<u8>> {
    let body =
        serde_json::to_string(body).map_err(|cause| error!(Invalid, "cannot store {what}: {cause}"))?;
    let text = format!("{{\"version\":{VERSION},\"crc32c\":{},\"body\":{body}}}\n", checksum(VERSION, &body));
    if text.len() as u64 > FILE_BYTES_MAX {
        bail!(Invalid, "cannot store {what}: it has {} bytes, and the limit is {FILE_BYTES_MAX}", text.len());
    }
    Ok(text.into_bytes())
}

pub(crate) fn unseal<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    if bytes.is_empty() {
        return Err(damaged(
            path,
            format_args!("it is empty, or no file of at most {} GiB", FILE_BYTES_MAX >> 30),
        ));
    }
    let envelope: Envelope =
        serde_json::from_slice(bytes).map_err(|_| damaged(path, "it is cut short or malformed"))?;
    if checksum(envelope.version, envelope.body.get()) != envelope.crc32c {
        return Err(damaged(path, "it does not match its checksum"));
    }
    check_version(path, envelope.version)?;
    serde_json::from_str(envelope.body.get()).map_err(|cause| damaged(path, cause))
}

pub(crate) fn read<T: DeserializeOwned>(fs: &impl Fs, path: &Path) -> Result<Option<T>> {
    fs.read_file(path, FILE_BYTES_MAX)?.map(|bytes| unseal(path, &bytes)).transpose()
}

pub(crate) fn check_version(path: &Path, version: u64) -> Result<()> {
    match version {
        0 => Err(damaged(path, "its format version is 0")),
        VERSION => Ok(()),
        _ => bail!(
            Invalid,
            "{} has format version {version}, which is newer than this Millpond's {VERSION}; upgrade Millpond",
            path.display()
        ),
    }
}

pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(Corrupt, "{} is damaged: {cause}", path.display())
}

pub(crate) fn missing(path: &Path) -> Error {
    error!(Corrupt, "{} is missing", path.display())
}

#[cfg(test)]
mod tests {
    use millpond_model::ErrorKind;

    use super::*;

    #[test]
    fn every_flipped_bit_is_damage() {
        let sealed = seal("a list", &["a", "b"]).unwrap();
        assert_eq!(unseal::<Vec<String>>(Path::new("f"), &sealed).unwrap(), ["a", "b"]);
        for bit in 0..sealed.len() * 8 {
            let mut bytes = sealed.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(unseal::<Vec<String>>(Path::new("f"), &bytes).unwrap_err().kind(), ErrorKind::Corrupt);
        }
    }

    #[test]
    fn a_newer_version_is_not_damage() {
        let text = format!(r#"{{"version":2,"crc32c":{},"body":7}}"#, checksum(2, "7"));
        assert_eq!(unseal::<u8>(Path::new("f"), text.as_bytes()).unwrap_err().kind(), ErrorKind::Invalid);
    }
}
