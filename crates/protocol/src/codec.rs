//! Messages and log entries are MessagePack, after a two-byte version.
//!
//! Enum variants go by name and fields by position, so adding a variant, or a last field with a default,
//! leaves earlier bytes readable.

use millpond_model::{Result, bail, error};
use serde::{Serialize, de::DeserializeOwned};

/// Of the wire protocol, and of the values in the node-local log.
pub const VERSION: u16 = 1;

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.extend(VERSION.to_le_bytes());
    rmp_serde::encode::write(&mut bytes, value).expect("our own types encode into memory");
    bytes
}

/// Of what [`encode`] would give, without the version.
pub(crate) fn len<T: Serialize>(value: &T) -> u64 {
    struct Counter(u64);
    impl std::io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    rmp_serde::encode::write(&mut counter, value).expect("our own types encode");
    counter.0
}

/// `what` names the source, such as `the server's message`.
pub fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    let Some((version, value)) = bytes.split_first_chunk() else {
        bail!(Corrupt, "{what} is cut short");
    };
    let version = u16::from_le_bytes(*version);
    if version != VERSION {
        bail!(
            Invalid,
            "{what} has version {version}, and this Millpond speaks {VERSION}; use one release for both"
        );
    }
    rmp_serde::from_slice(value).map_err(|cause| error!(Corrupt, "{what} cannot be read: {cause}"))
}
