//! Messages and log entries are in postcard's encoding, after a two-byte version.
//!
//! Variants and fields go by position, so only a new last variant leaves earlier bytes readable.

use millpond_model::{Result, bail, error};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    message::{ToClient, ToServer},
    peer::PeerMessage,
};

/// Of the wire protocol, and of the values in the node-local log.
pub const VERSION: u16 = 1;

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    bytes.extend(VERSION.to_le_bytes());
    postcard::to_extend(value, bytes).expect("our own types encode into memory")
}

/// The same for a value that is mostly bytes, which are then copied once. It leaves room for `spare` more.
pub fn encode_roomy<T: Serialize>(value: &T, spare: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(&VERSION) + len(value) as usize + spare);
    bytes.extend(VERSION.to_le_bytes());
    postcard::to_extend(value, bytes).expect("our own types encode into memory")
}

/// The same in place. Returns the length, or `None` if it does not fit.
pub fn encode_into<T: Serialize>(value: &T, out: &mut [u8]) -> Option<usize> {
    let (version, rest) = out.split_first_chunk_mut()?;
    *version = VERSION.to_le_bytes();
    Some(version.len() + postcard::to_slice(value, rest).ok()?.len())
}

/// Of what [`encode`] would give, without the version.
pub(crate) fn len<T: Serialize>(value: &T) -> u64 {
    postcard::experimental::serialized_size(value).expect("our own types encode") as u64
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
    postcard::from_bytes(value).map_err(|cause| error!(Corrupt, "{what} cannot be read: {cause}"))
}

/// These are compiled once here, and not in each crate that calls them. That saves minutes.
macro_rules! messages {
    ($($message:ty: $what:literal),*) => {$(
        impl $message {
            #[inline(never)]
            pub fn encode(&self) -> Vec<u8> {
                encode(self)
            }

            #[inline(never)]
            pub fn decode(bytes: &[u8]) -> Result<Self> {
                decode($what, bytes)
            }
        }
    )*};
}

messages!(ToServer: "a client's message", ToClient: "the server's message", PeerMessage: "a server's message");
