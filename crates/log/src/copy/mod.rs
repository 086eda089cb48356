//! The copy kernel: between an array of any layout and its dense little-endian bytes, in one pass.
#![allow(unsafe_code)]

mod layout;
mod stream;
#[cfg(target_arch = "x86_64")]
mod summed;
mod walk;

pub(crate) use layout::Layout;
pub(crate) use stream::{Stores, expect_next};

/// The cache line of every processor that has a streaming kernel here.
const LINE_BYTES: usize = 64;
