//! The C library: `include/millpond.h` over the `millpond` crate. The header documents each function.
//!
//! A handle is a boxed Rust value, so a function takes `Option<&T>` to use one and `Option<Box<T>>` to
//! close it. Every other pointer arrives as one of the types in [`args`].

#![allow(unsafe_code, reason = "foreign calls")]

mod args;
mod attrs;
mod block;
mod checkpoint;
mod file;
mod fill;
mod follow;
mod options;
mod protected;
mod read;
mod service;
mod status;
mod store;
mod stream;
mod table;
mod transaction;
mod write;

#[unsafe(no_mangle)]
extern "C" fn millpond_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
