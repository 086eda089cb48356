//! Both ends of a TCP connection prove that they know the key, which never crosses the wire.
//!
//! ```text
//! dialler  → magic, version, its nonce
//! acceptor → magic, version, its nonce, keyed BLAKE3 of "acceptor" and both nonces
//! dialler  → keyed BLAKE3 of "dialler" and both nonces, and then frames
//! ```

use std::io::{self, ErrorKind};

const MAGIC: &[u8; 8] = b"millpond";
const NONCE_BYTES: usize = 32;
const GREETING_BYTES: usize = MAGIC.len() + 2 + NONCE_BYTES;

/// What two ends must share: a store's secret, and the version of the protocol.
#[derive(Clone)]
pub struct Key {
    key: [u8; 32],
    version: u16,
}

impl Key {
    pub fn new(secret: &[u8], version: u16) -> Self {
        Self { key: blake3::derive_key("Millpond 2026-12 connection key", secret), version }
    }
}

/// From the kernel's generator.
pub fn random_bytes() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    match rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    }) {
        Ok(32) => Ok(bytes),
        _ => io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes).map(|()| bytes),
    }
}

pub(crate) struct Handshake {
    key: Key,
    dialled: bool,
    answered: bool,
    nonce: [u8; NONCE_BYTES],
    theirs: Option<[u8; NONCE_BYTES]>,
    /// Goes out before any frame.
    pub outgoing: Vec<u8>,
    pub done: bool,
}

impl std::fmt::Debug for Handshake {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Handshake")
    }
}

impl Handshake {
    pub fn new(key: &Key, dialled: bool) -> io::Result<Self> {
        let mut own = Self {
            key: key.clone(),
            dialled,
            answered: false,
            nonce: random_bytes()?,
            theirs: None,
            outgoing: Vec::new(),
            done: false,
        };
        if dialled {
            own.greet();
        }
        Ok(own)
    }

    fn greet(&mut self) {
        self.outgoing.extend([&MAGIC[..], &self.key.version.to_le_bytes(), &self.nonce].concat());
    }

    fn proof(&self, of_dialler: bool, theirs: &[u8; NONCE_BYTES]) -> blake3::Hash {
        let (first, second) = if self.dialled { (&self.nonce, theirs) } else { (theirs, &self.nonce) };
        let role: &[u8] = if of_dialler { b"dialler" } else { b"acceptor" };
        blake3::keyed_hash(&self.key.key, &[role, first, second].concat())
    }

    /// Returns how much of `input` it has used.
    pub fn take(&mut self, input: &[u8]) -> io::Result<usize> {
        let mut used = 0;
        if self.theirs.is_none() {
            if !MAGIC.starts_with(&input[..input.len().min(MAGIC.len())]) {
                return Err(io::Error::new(ErrorKind::InvalidData, "the peer is not Millpond"));
            }
            let Some(greeting) = input.first_chunk::<GREETING_BYTES>() else { return Ok(0) };
            // A refused peer is greeted too, so that it can say which version it met.
            if !self.dialled && !std::mem::replace(&mut self.answered, true) {
                self.greet();
            }
            let (version, own) = (u16::from_le_bytes([greeting[8], greeting[9]]), self.key.version);
            if version != own {
                let text = format!(
                    "the peer speaks version {version}, and this Millpond {own}; use one release for both"
                );
                return Err(io::Error::new(ErrorKind::Unsupported, text));
            }
            let theirs = *greeting.last_chunk().expect("it ends with the nonce");
            if !self.dialled {
                self.outgoing.extend(self.proof(false, &theirs).as_bytes());
            }
            (self.theirs, used) = (Some(theirs), GREETING_BYTES);
        }
        let Some((theirs, proof)) = self.theirs.zip(input[used..].first_chunk::<32>()) else {
            return Ok(used);
        };
        // A `Hash` compares in constant time.
        if self.proof(!self.dialled, &theirs) != *proof {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "the peer does not know the store's secret",
            ));
        }
        if self.dialled {
            self.outgoing.extend(self.proof(true, &theirs).as_bytes());
        }
        self.done = true;
        Ok(used + proof.len())
    }
}
