//! libmillpond_rank.so: the part of the MPI layer that knows no MPI. `preload/mpi/engine.h` declares its calls.
//!
//! `run --log-messages` preloads it into everything that its command starts. In a launcher's child it starts a
//! [supervisor](launch). Below that it [drives](engine) a rank.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(unsafe_code)]

mod calls;
mod checkpoint;
mod engine;
mod files;
mod launch;
mod pace;
mod prelude;
mod stand_in;
mod state;
mod transport;
