//! One server's cells of one table. docs/format-shelf.md gives the bytes.
//!
//! A write is one frame in a log that is mapped from the memory folder. A *memtable* is an ordered index of the log's
//! frames, so a value is in memory once. A full memtable is frozen, and a thread *flushes* it to the engine.
//!
//! A read looks in the active memtable, the frozen one and the engine, in that order. Edits that are made again in
//! their order change nothing, so neither a read nor a replay needs to know whether a flush has committed yet.

mod budget;
mod engine;
mod flush;
mod frame;
mod head;
mod layers;
mod local;
mod log;
mod memtable;
mod node;
mod paths;
mod prefetch;
mod room;
mod segment;
mod tree;

pub use local::LocalShelf;
pub use room::Room;
