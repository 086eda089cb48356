//! libmillpond_posix.so: replaces libc's file calls, and serves the regular files beneath one store from its
//! buffer.
//!
//! A hook first asks, with no system call, lock or allocation, whether its descriptor ([`table`]) or path
//! ([`place`]) can concern the store. If so it [serves](hook::serve) the call through an [`agent`], or
//! [hands the file over](handover) and lets libc make the call.
#![cfg(all(target_os = "linux", target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
#![allow(unsafe_code)]

#[macro_use]
mod hook;

mod agent;
mod argument;
mod config;
mod description;
mod direct;
mod handover;
mod hooks;
mod life;
mod listing;
mod locks;
mod name;
mod place;
mod status;
mod stream;
mod table;
mod working;

at_load!(life::begin());
