//! A rank's standard streams. Each life gets the same input, and what it prints is shown once.

use std::{
    fs::File,
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::{fd::AsFd, unix::fs::FileExt},
    process::{ChildStdin, Command, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use millpond_carrier::Site;
use millpond_model::{Error, Result};
use millpond_replay::{Piece, Transcript};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{
    post::{Post, locked},
    records::{Records, Text, Unshown},
};

const CHUNK_BYTES: usize = 64 << 10;
/// An unfinished line, such as a prompt, is shown after this.
const LINE_PATIENCE: Duration = Duration::from_millis(100);

fn failed(cause: impl Into<io::Error>) -> Error {
    Error::io("cannot pass on a standard stream", cause)
}

/// What is kept of one stream: in the site's folder, and if the site can be lost also in the store.
struct Copy {
    file: File,
    number: u32,
}

impl Copy {
    fn open(site: &Site, rank: u32, descriptor: u32) -> Result<Self> {
        Ok(Self {
            file: site.open_file(&format!("{rank}.stream{descriptor}"))?,
            number: 3 * rank + descriptor,
        })
    }

    fn bytes(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(failed)?.len())
    }

    fn append(&self, post: &Post, bytes: &[u8]) -> Result<()> {
        if !post.site.plan.is_alone() {
            post.records.put((self.number, self.bytes()?), &Text(bytes.to_vec().into()))?;
        }
        (&self.file).write_all(bytes).map_err(failed)
    }
}

/// For a new generation of the rank's site.
pub fn restore(site: &Site, records: &Records, rank: u32) -> Result<()> {
    for descriptor in 0..3 {
        let copy = Copy::open(site, rank, descriptor)?;
        for found in records.scan::<Text>((copy.number, 0)..(copy.number, u64::MAX))? {
            let ((_, offset), Text(bytes)) = found?;
            if offset == copy.bytes()? {
                (&copy.file).write_all(&bytes).map_err(failed)?;
            }
        }
    }
    Ok(())
}

struct Output {
    transcript: Transcript,
    copy: Copy,
    shown: Box<dyn Write + Send>,
}

pub struct Relay {
    pipes: [(PipeReader, PipeWriter); 2],
    outputs: Mutex<[Output; 2]>,
    input: Copy,
    /// Held while the launcher's input is read.
    reading: Mutex<()>,
}

impl Relay {
    pub fn new(post: &Post) -> Result<Self> {
        let output = |descriptor, shown: Box<dyn Write + Send>| {
            let (copy, mut bytes) = (Copy::open(&post.site, post.rank, descriptor)?, Vec::new());
            (&copy.file).read_to_end(&mut bytes).map_err(failed)?;
            let pieces = bytes.as_chunks().0.iter().map(|&piece| Piece(u64::from_le_bytes(piece))).collect();
            Ok::<_, Error>(Output { transcript: Transcript::new(pieces), copy, shown })
        };
        Ok(Self {
            pipes: [io::pipe().map_err(failed)?, io::pipe().map_err(failed)?],
            outputs: Mutex::new([output(1, Box::new(io::stdout()))?, output(2, Box::new(io::stderr()))?]),
            input: Copy::open(&post.site, post.rank, 0)?,
            reading: Mutex::default(),
        })
    }

    pub fn connect(&self, command: &mut Command) -> Result<()> {
        let [stdout, stderr] = self.pipes.each_ref().map(|(_, writer)| writer.try_clone().map_err(failed));
        command.stdin(Stdio::piped()).stdout(stdout?).stderr(stderr?);
        Ok(())
    }

    /// Passes output on as it comes.
    pub fn run(&self, post: &Post) -> Result<()> {
        loop {
            let holds_text = locked(&self.outputs).iter().any(|output| output.transcript.holds_text());
            let patience = Timespec::try_from(LINE_PATIENCE).ok().filter(|_| holds_text);
            let mut watched = self.pipes.each_ref().map(|(reader, _)| PollFd::new(reader, PollFlags::IN));
            let is_quiet = poll(&mut watched, patience.as_ref()) == Ok(0);
            self.pass_on(post, is_quiet)?;
        }
    }

    /// Takes all that the rank has written, and returns how much it has printed.
    pub fn pass_on(&self, post: &Post, flush: bool) -> Result<[u64; 2]> {
        let mut outputs = locked(&self.outputs);
        for ((reader, _), output) in self.pipes.iter().zip(&mut *outputs) {
            let mut text = vec![0; rustix::io::ioctl_fionread(reader).map_err(failed)? as usize];
            (&*reader).read_exact(&mut text).map_err(failed)?;
            let known = output.transcript.pieces().len();
            let shown = output.transcript.take(&text, flush);
            if shown.is_empty() {
                continue;
            }
            post.stabilize()?;
            let new = output.transcript.pieces()[known..].iter().flat_map(|piece| piece.0.to_le_bytes());
            if let new @ [_, ..] = &new.collect::<Vec<_>>()[..] {
                output.copy.append(post, new)?;
            }
            if output.shown.write_all(&shown).and_then(|()| output.shown.flush()).is_err() {
                let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
                let unshown = Unshown { is_error: output.copy.number % 3 == 2, bytes: shown.into() };
                post.records.put((post.rank, nanos), &unshown)?;
            }
        }
        Ok(outputs.each_ref().map(|output| output.transcript.position()))
    }

    pub fn go_to(&self, post: &Post, positions: [u64; 2]) -> Result<()> {
        self.pass_on(post, false)?;
        locked(&self.outputs).iter_mut().zip(positions).for_each(|(output, at)| output.transcript.go_to(at));
        Ok(())
    }

    /// Gives one life all input from its start, until either ends.
    pub fn feed(self: Arc<Self>, post: &Post, mut life: ChildStdin) -> Result<()> {
        let (mut offset, mut chunk) = (0, vec![0; CHUNK_BYTES]);
        loop {
            let read = self.input.file.read_at(&mut chunk, offset).map_err(failed)?;
            if life.write_all(&chunk[..read]).is_err() {
                return Ok(());
            }
            offset += read as u64;
            if read == 0 && !self.read_input(post, offset, &mut chunk)? {
                return Ok(());
            }
        }
    }

    /// False at the input's end. The thread of an earlier life may be reading for this one.
    fn read_input(&self, post: &Post, offset: u64, chunk: &mut [u8]) -> Result<bool> {
        let _turn = locked(&self.reading);
        while self.input.bytes()? == offset {
            let stdin = io::stdin();
            let _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None);
            match rustix::io::read(stdin.as_fd(), &mut *chunk) {
                Ok(read @ 1..) => self.input.append(post, &chunk[..read])?,
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}
