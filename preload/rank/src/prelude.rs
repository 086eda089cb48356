//! Clocks and randomness before `MPI_Init`, when a process cannot know that it will be the rank.

use std::{collections::VecDeque, env, os::unix::ffi::OsStrExt};

use millpond_carrier::{Reader, Track};
use millpond_model::Result;
use millpond_replay::{Prelude, Reading};

use crate::state::{find_site, life};

/// With the few bytes that each reading takes besides, it is one write to the log. Later ones are not logged.
const BYTES_MAX: usize = 48 << 10;
const READING_BYTES: usize = 12;

pub struct Early {
    pub prelude: Prelude,
    bytes: usize,
    /// From an earlier life, if this is the same program.
    logged: VecDeque<Reading>,
}

impl Early {
    pub fn new() -> Self {
        let program = program();
        // If the log cannot be read, `MPI_Init` will say why.
        let logged = (life() > 1).then(logged).and_then(|logged| logged.ok()?);
        let logged = logged.filter(|logged| logged.program == program).unwrap_or_default().readings.into();
        Self { prelude: Prelude { program, readings: Vec::new() }, bytes: 0, logged }
    }

    pub fn read(&mut self, kind: u32, value: &mut [u8]) {
        if let Some(at) = self.logged.iter().position(|it| (it.kind, it.bytes.len()) == (kind, value.len())) {
            value.copy_from_slice(&self.logged.remove(at).expect("it was found").bytes);
        }
        self.bytes += READING_BYTES + value.len();
        if self.bytes <= BYTES_MAX {
            self.prelude.readings.push(Reading { kind, bytes: value.to_vec() });
        }
    }
}

pub fn program() -> u64 {
    xxhash_rust::xxh3::xxh3_64(env::current_exe().unwrap_or_default().as_os_str().as_bytes())
}

fn logged() -> Result<Option<Prelude>> {
    let (site, rank) = find_site()?;
    let tape = site.tape(rank, Track::Events)?;
    let end = tape.written().min(2 * BYTES_MAX as u64);
    Ok(Prelude::of(&Reader::new(tape).read_kept(0..end)?))
}
