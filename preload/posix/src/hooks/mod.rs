//! The functions that the library exports, by family.

mod attributes;
mod descriptors;
mod folders;
mod io;
mod locks;
mod names;
mod open;
mod processes;
mod raw;
mod stat;
mod stdio;
mod transfers;
mod xattr;
