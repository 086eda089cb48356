use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    path::Path,
};

use millpond_model::{Address, Error, Result};
use rustix::{
    fs::{self, Mode},
    io::Errno,
    net::{self, SocketAddrUnix},
};

use crate::{Connection, FLAGS, Key, handshake::Handshake, peer_is_this_user, pollable, socket, tcp_socket};

/// Accepts this user's connections. Dropping it leaves the socket's file in place.
pub struct Listener {
    socket: OwnedFd,
    /// For TCP.
    key: Option<Key>,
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
            Ok(Self { socket, key: None })
        };
        bind().map_err(|cause| Error::io(format_args!("cannot listen on {}", path.display()), cause))
    }

    /// Also returns the address with the port that it got.
    pub fn bind_tcp(address: Address, key: &Key) -> Result<(Self, Address)> {
        let ip = match address.ips() {
            [one] => *one,
            several if several[0].is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        let bind = || -> io::Result<_> {
            let local = SocketAddr::new(ip, address.port());
            let socket = tcp_socket(local)?;
            net::sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &local)?;
            net::listen(&socket, i32::MAX)?;
            let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
            let bound = Address::new(address.ips(), port).expect("it has an interface");
            Ok((Self { socket, key: Some(key.clone()) }, bound))
        };
        bind().map_err(|cause| {
            Error::io(format_args!("cannot listen on {address}"), cause).advise("check the setting listen")
        })
    }

    /// The next waiting connection. After an error it still waits, and no new event announces it.
    pub fn accept(&self) -> Result<Option<Connection>> {
        loop {
            match net::accept_with(&self.socket, FLAGS) {
                Ok(socket) if self.key.is_some() || peer_is_this_user(&socket) => {
                    let handshake = self.key.as_ref().map(|key| Handshake::new(key, false)).transpose();
                    let handshake = handshake.map_err(|cause| Error::io("cannot accept a client", cause))?;
                    return Ok(Some(Connection::new(socket, handshake)));
                }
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
