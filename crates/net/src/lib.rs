//! Length-prefixed frames between one user's processes: over the local socket, or over TCP once both ends have
//! proven that they know the store's secret. Nothing here knows what a frame means, and only [`Blocking`] blocks.

mod address;
mod blocking;
mod connection;
mod handshake;
mod listener;
mod mailbox;
mod spin;

pub use address::{foreign_ips, listen_addresses, spans_hosts};
pub use blocking::Blocking;
pub use connection::{Connection, FRAME_BYTES_MAX};
pub use handshake::{Key, random_bytes};
pub use listener::Listener;
pub use mailbox::Mailbox;
pub use spin::Spin;

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket() -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

fn tcp_socket(address: std::net::SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    // Accepted sockets inherit both.
    sockopt::set_tcp_nodelay(&socket, true)?;
    // BBR paces packets by timers, which inside a cluster gains nothing and costs a third of a transfer's processor time.
    if sockopt::tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr")) {
        let _ = sockopt::set_tcp_congestion(&socket, "cubic")
            .or_else(|_| sockopt::set_tcp_congestion(&socket, "reno"));
    }
    Ok(socket)
}

/// A peer in a container may have the process id 0 here, which rustix's type for this option cannot hold.
#[allow(unsafe_code)]
fn peer_is_this_user(socket: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes at the pointer, which is to a live `ucred` of that size.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

/// Lets mio and `poll` watch a type's `socket` field.
macro_rules! pollable {
    ($type:ty) => {
        const _: () = {
            use std::{
                io,
                os::fd::{AsFd, AsRawFd, BorrowedFd},
            };

            use mio::{Interest, Registry, Token, event::Source, unix::SourceFd};

            impl Source for $type {
                fn register(&mut self, registry: &Registry, token: Token, on: Interest) -> io::Result<()> {
                    SourceFd(&self.socket.as_raw_fd()).register(registry, token, on)
                }

                fn reregister(&mut self, registry: &Registry, token: Token, on: Interest) -> io::Result<()> {
                    SourceFd(&self.socket.as_raw_fd()).reregister(registry, token, on)
                }

                fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
                    SourceFd(&self.socket.as_raw_fd()).deregister(registry)
                }
            }

            impl AsFd for $type {
                fn as_fd(&self) -> BorrowedFd<'_> {
                    self.socket.as_fd()
                }
            }
        };
    };
}
use pollable;
