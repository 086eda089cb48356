//! What a client asks of its surroundings, since it knows neither the directory nor any server's code.

use std::{net::SocketAddr, path::PathBuf};

use millpond_log::Folder;
use millpond_model::{BufferId, Result, ServerId};
use millpond_net::Key;

pub trait Locator: Send + Sync {
    fn locate(&self, wish: Wish) -> Result<Located>;
    /// Others should be tried first for a while. Unless it is `alive`, it should not be waited for either.
    fn shun(&self, server: ServerId, alive: bool);
    fn key(&self) -> Result<Key>;
    fn overflow_dir(&self, buffer: BufferId) -> PathBuf;
    /// Free bytes where the overflow goes.
    fn overflow_room(&self) -> u64;
    /// Names the store in a message.
    fn describe(&self) -> String;
    fn server_pid(&self) -> Option<u32>;
}

#[derive(Clone, Copy, Default)]
pub struct Wish<'a> {
    /// Start a server if none will do.
    pub start: bool,
    /// The folder of its last home on this node, unless it has become remote.
    pub home: Option<&'a Folder>,
    /// It has written, and so can use no other pool.
    pub bound: bool,
    /// The store had other servers when it last heard.
    pub company: bool,
}

pub enum Located {
    /// A server has this folder's seat, though it may not be listening yet.
    Local(Folder),
    Remote(ServerId, SocketAddr),
    /// One is about to take over.
    Soon,
    Nowhere,
}
