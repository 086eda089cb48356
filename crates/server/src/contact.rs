//! The file that the setting `contact` names. It is all that a client needs of the directory to reach the servers.

use std::{fs::File, io::Read, path::Path};

use millpond_model::{Error, ErrorKind, Result, StoreId, bail, error};
use millpond_protocol::journal::Card;
use serde::{Deserialize, Serialize};

use crate::{Site, secret};

const VERSION: u64 = 1;
const FILE_BYTES_MAX: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub struct ContactFile {
    version: u64,
    pub store: StoreId,
    #[serde(with = "hex")]
    pub(crate) secret: Vec<u8>,
    pub(crate) servers: Vec<Card>,
}

impl ContactFile {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let (mut bytes, name) = (Vec::new(), path.display());
        let read = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX).read_to_end(&mut bytes));
        read.map_err(|cause| {
            Error::io(format_args!("cannot read the contact {name}"), cause)
                .advise("servers write it when they start with the setting contact")
        })?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let foreign = |_| error!(Invalid, "{name} is not a contact that a server has written");
        match serde_json::from_slice(text).map_err(foreign)? {
            Versioned { version: VERSION } => serde_json::from_slice(text).map_err(foreign),
            Versioned { version } => {
                bail!(Invalid, "the contact {name} has version {version}, and this Millpond reads {VERSION}")
            }
        }
    }
}

/// Replaces an earlier contact, but no other file.
pub(crate) fn publish(site: &Site, path: &Path) -> Result<()> {
    ContactFile::read(path).map(drop).or_else(|error| match error.kind() {
        ErrorKind::NotFound => Ok(()),
        _ => Err(error.advise("remove it, or give contact another path")),
    })?;
    let (secret, mut written) = (secret::read(site.directory.root(), false)?, None);
    // Servers that start together overwrite each other, so each looks again after it has written.
    loop {
        let mut servers = site.directory.cards()?;
        servers.retain(|card| site.is_own(card) && card.uid == crate::site::uid());
        if written.replace(servers.clone()).as_ref() == Some(&servers) {
            return Ok(());
        }
        let contact =
            ContactFile { version: VERSION, store: site.directory.id(), secret: secret.clone(), servers };
        let text = serde_json::to_vec_pretty(&contact).map_err(std::io::Error::from);
        text.and_then(|text| millpond_log::replace_private(path, &text))
            .map_err(|cause| Error::io(format_args!("cannot write the contact {}", path.display()), cause))?;
    }
}
