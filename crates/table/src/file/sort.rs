//! Sorts index entries in bounded memory. SQLite's own sorter would fill a temporary folder that only the
//! whole process can choose, and on a compute node that is often memory.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
};

use millpond_model::{Error, Result};

const RUN_BYTES: usize = 32 << 20;
const MERGE_RUNS_MAX: usize = 128;
const BUFFER_BYTES: usize = 256 << 10;

/// An entry's cell, and the id of its record.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub id: i64,
}

impl Entry {
    const HEAD_BYTES: usize = 16;

    fn write(out: &mut impl Write, key: &[u8], value: &[u8], id: i64) -> io::Result<()> {
        let head = key.len() as u128 | (value.len() as u128) << 32 | u128::from(id as u64) << 64;
        [&head.to_le_bytes(), key, value].iter().try_for_each(|part| out.write_all(part))
    }

    fn lengths(head: u128) -> (usize, usize) {
        (head as u32 as usize, (head >> 32) as u32 as usize)
    }

    /// The key of the entry that `bytes` begin with, and all of that entry.
    fn first_in(bytes: &[u8]) -> (&[u8], &[u8]) {
        let (head, rest) = bytes.split_first_chunk().expect("entries are whole");
        let (key_len, value_len) = Self::lengths(u128::from_le_bytes(*head));
        (&rest[..key_len], &bytes[..Self::HEAD_BYTES + key_len + value_len])
    }

    fn read(&mut self, input: &mut impl Read) -> io::Result<()> {
        let mut head = [0; Self::HEAD_BYTES];
        input.read_exact(&mut head)?;
        let head = u128::from_le_bytes(head);
        let (key_len, value_len) = Self::lengths(head);
        self.id = (head >> 64) as i64;
        self.key.resize(key_len, 0);
        self.value.resize(value_len, 0);
        input.read_exact(&mut self.key)?;
        input.read_exact(&mut self.value)
    }
}

pub struct Sorter {
    /// Where to make the file for runs, which has that name only for a moment.
    path: PathBuf,
    run_bytes: usize,
    bytes: Vec<u8>,
    /// The first bytes of each entry's key, which settle most comparisons, and where it is in `bytes`.
    order: Vec<(u128, usize)>,
    file: Option<File>,
    runs: Vec<Run>,
}

/// Sorted entries in the file.
struct Run {
    place: Range<u64>,
    entries: u64,
}

impl Sorter {
    pub fn new(path: PathBuf) -> Self {
        let (bytes, order, file, runs) = Default::default();
        Self { path, run_bytes: RUN_BYTES, bytes, order, file, runs }
    }

    pub fn push(&mut self, key: &[u8], value: &[u8], id: i64) -> Result<()> {
        let (mut start, len) = ([0; 16], key.len().min(16));
        start[..len].copy_from_slice(&key[..len]);
        self.order.push((u128::from_be_bytes(start), self.bytes.len()));
        Entry::write(&mut self.bytes, key, value, id).map_err(failure)?;
        if self.bytes.len() + size_of_val(&*self.order) >= self.run_bytes {
            self.spill().map_err(failure)?;
        }
        Ok(())
    }

    /// Visits the entries by key.
    pub fn finish(mut self, mut visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
        if self.file.is_some() {
            self.spill().map_err(failure)?;
        }
        let Some(file) = self.file.take() else {
            let mut entry = Entry::default();
            return self.sorted().try_for_each(|mut bytes| {
                entry.read(&mut bytes).map_err(failure)?;
                visit(&entry)
            });
        };
        (self.bytes, self.order) = Default::default();
        while self.runs.len() > MERGE_RUNS_MAX {
            let some: Vec<_> = self.runs.drain(..MERGE_RUNS_MAX).collect();
            let mut out = BufWriter::with_capacity(BUFFER_BYTES, &file);
            let start = out.stream_position().map_err(failure)?;
            merge(&file, &some, |Entry { key, value, id }| {
                Entry::write(&mut out, key, value, *id).map_err(failure)
            })?;
            let place = start..out.stream_position().map_err(failure)?;
            self.runs.push(Run { place, entries: some.iter().map(|run| run.entries).sum() });
        }
        merge(&file, &self.runs, visit)
    }

    fn sorted(&mut self) -> impl Iterator<Item = &[u8]> {
        let entry = |at: usize| Entry::first_in(&self.bytes[at..]);
        self.order.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| entry(a.1).0.cmp(entry(b.1).0)));
        self.order.iter().map(move |&(_, at)| entry(at).1)
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let file =
                    File::options().read(true).write(true).create_new(true).mode(0o600).open(&self.path)?;
                fs::remove_file(&self.path)?;
                file
            }
        };
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, &file);
        let start = out.stream_position()?;
        self.sorted().try_for_each(|bytes| out.write_all(bytes))?;
        // Asking for the position flushes.
        self.runs.push(Run { place: start..out.stream_position()?, entries: self.order.len() as u64 });
        drop(out);
        self.file = Some(file);
        self.bytes.clear();
        self.order.clear();
        Ok(())
    }
}

fn merge(file: &File, runs: &[Run], mut visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
    let (mut heads, mut inputs) = (BinaryHeap::new(), Vec::new());
    for run in runs.iter().filter(|run| run.entries > 0) {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, Part(file, run.place.clone()));
        let mut entry = Entry::default();
        entry.read(&mut input).map_err(failure)?;
        heads.push(Reverse((entry, inputs.len())));
        inputs.push((input, run.entries));
    }
    while let Some(mut head) = heads.peek_mut() {
        let (entry, run) = &mut head.0;
        visit(entry)?;
        let (input, left) = &mut inputs[*run];
        *left -= 1;
        if *left == 0 {
            PeekMut::pop(head);
        } else {
            entry.read(input).map_err(failure)?;
        }
    }
    Ok(())
}

/// Reads without moving the file's position, which stays at its end for the next run.
struct Part<'a>(&'a File, Range<u64>);

impl Read for Part<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = (self.1.end - self.1.start).min(out.len() as u64) as usize;
        let read = self.0.read_at(&mut out[..len], self.1.start)?;
        self.1.start += read as u64;
        Ok(read)
    }
}

fn failure(cause: io::Error) -> Error {
    Error::io("its indexes cannot be sorted beside it", cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_runs_gives_the_same_order() {
        let entry = |id: i64| {
            let key = format!("{}{}", "\0".repeat(id as usize % 20), id * 7919 % 3001).into_bytes();
            Entry { key, value: vec![id as u8; id as usize % 3], id }
        };
        let mut expected: Vec<_> = (0..3000).map(entry).collect();
        expected.sort();
        for (run_bytes, runs) in [(RUN_BYTES, 0..1), (20_000, 2..MERGE_RUNS_MAX), (1, 3000..3001)] {
            let folder = tempfile::tempdir().unwrap();
            let mut sorter = Sorter { run_bytes, ..Sorter::new(folder.path().join("runs")) };
            (0..3000).map(entry).for_each(|own| sorter.push(&own.key, &own.value, own.id).unwrap());
            assert!(runs.contains(&sorter.runs.len()));
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
            let mut found = Vec::new();
            let keep = |entry: &Entry| {
                found.push(entry.clone());
                Ok(())
            };
            sorter.finish(keep).unwrap();
            assert_eq!(found, expected);
        }
    }
}
