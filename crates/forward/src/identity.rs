//! A site's Ed25519 key pair. The other site pins the public half.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use millpond_model::{Error, Result, bail, error, names};
use ring::signature::{Ed25519KeyPair, KeyPair};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicKey(pub(crate) [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        hex::FromHex::from_hex(text.trim()).map(Self).map_err(|_| {
            error!(
                Invalid,
                "{:?} is not a key; `millpond key` at the other site prints it",
                names::shorten(text)
            )
        })
    }
}

/// Its file holds the private key in PKCS #8.
pub struct Identity {
    pub(crate) pkcs8: Vec<u8>,
    pub public: PublicKey,
}

impl Identity {
    /// Where this user's is kept in a store.
    pub fn path_in(store: &Path) -> PathBuf {
        store.join(".millpond").join(format!("identity-{}", rustix::process::geteuid().as_raw()))
    }

    /// Makes one if the file does not exist.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, mut pkcs8) = (path.display(), Vec::new());
        let failed = |cause| Error::io(format_args!("cannot use the identity {name}"), cause);
        if path.symlink_metadata().is_err() {
            create(path).map_err(failed)?;
        }
        let file = File::open(path).map_err(failed)?;
        let mode = file.metadata().map_err(failed)?.mode();
        file.take(1024).read_to_end(&mut pkcs8).map_err(failed)?;
        let Ok(pair) = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&pkcs8) else {
            bail!(Invalid, "{name} holds no identity; give a new path, and `millpond key` makes one there");
        };
        if mode & 0o077 != 0 {
            bail!(Denied, "others can read the identity {name}; restrict it with `chmod 600`");
        }
        let public = PublicKey(pair.public_key().as_ref().try_into().expect("such a key has 32 bytes"));
        Ok(Self { pkcs8, public })
    }
}

fn create(path: &Path) -> io::Result<()> {
    let pkcs8 = Ed25519KeyPair::generate_pkcs8(&ring::rand::SystemRandom::new())
        .map_err(|_| io::Error::other("the system gives no random numbers"))?;
    millpond_log::create_private(path, pkcs8.as_ref())
}
