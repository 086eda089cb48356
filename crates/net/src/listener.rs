use std::{os::fd::OwnedFd, path::Path};

use millpond_model::{Error, Result};
use rustix::{
    fs::{self, Mode},
    io::Errno,
    net::{self, SocketAddrUnix},
};

use crate::{Connection, FLAGS, peer_is_this_user, pollable, socket};

/// Accepts this user's connections. Dropping it leaves the socket's file in place.
#[derive(Debug)]
pub struct Listener {
    socket: OwnedFd,
}

pollable!(Listener);

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        let bind = || -> rustix::io::Result<Self> {
            let socket = socket()?;
            let private = Mode::RUSR | Mode::WUSR;
            // Linux gives the file the socket's mode less the umask, so it is never open to others.
            let _ = fs::fchmod(&socket, private);
            net::bind(&socket, &SocketAddrUnix::new(path)?)?;
            fs::chmod(path, private)?;
            // The kernel cuts this to its own limit.
            net::listen(&socket, i32::MAX)?;
            Ok(Self { socket })
        };
        bind().map_err(|cause| Error::io(format_args!("cannot listen on {}", path.display()), cause))
    }

    /// The next waiting connection. After an error it still waits, and no new event announces it.
    pub fn accept(&self) -> Result<Option<Connection>> {
        loop {
            match net::accept_with(&self.socket, FLAGS) {
                Ok(socket) if peer_is_this_user(&socket) => return Ok(Some(Connection::new(socket))),
                Ok(_) | Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::MFILE) => {
                    return Err(Error::io("cannot accept a client", Errno::MFILE)
                        .advise("raise the limit with `ulimit -n`"));
                }
                Err(cause) => return Err(Error::io("cannot accept a client", cause)),
            }
        }
    }
}
