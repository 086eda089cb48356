//! What a client asks of its surroundings, since it knows neither the directory nor any server's code.

use std::path::PathBuf;

use millpond_log::Folder;
use millpond_model::{Address, BufferId, Result, ServerId};
use millpond_net::Key;
use millpond_protocol::journal::Card;

pub trait Locator: Send + Sync {
    fn locate(&self, wish: Wish) -> Result<Located>;
    /// Others should be tried first for a while. Unless it is `alive`, it should not be waited for either.
    fn shun(&self, server: ServerId, alive: bool);
    /// A server has welcomed the client.
    fn found(&self);
    /// The way to a server that the client has been told to move to, if it is worth trying.
    fn way_to(&self, card: &Card) -> Option<Located>;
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
    /// It has had a server.
    pub attached: bool,
    /// It has written, and so can use no other pool.
    pub bound: bool,
    /// The store had other servers when it last heard.
    pub company: bool,
}

pub enum Located {
    /// A server has this folder's seat, though it may not be listening yet.
    Local(Folder),
    /// Over TCP, though it is on this node.
    Near(ServerId, Address),
    Remote(ServerId, Address),
    /// One is about to take over.
    Soon,
    Nowhere,
}
