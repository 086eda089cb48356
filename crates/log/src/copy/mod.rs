//! The copy kernel: between an array of any layout and its dense little-endian bytes, in one pass.
#![allow(unsafe_code)]

mod layout;
mod stream;
mod walk;

pub(crate) use layout::Layout;
pub(crate) use stream::Stores;

/// The cache line of every processor that has a streaming kernel here.
const LINE_BYTES: usize = 64;
