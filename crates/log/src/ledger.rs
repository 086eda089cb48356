//! The log's small records.
//!
//! A header says which bytes of the file are the frames. Every change first writes outside those bytes,
//! then replaces the header with one small write, which a kill cannot tear.

use std::{fs::File, io, os::unix::fs::FileExt};

use millpond_model::{Error, ErrorKind, Extent, Result, bail, error};
use rustix::fs::OFlags;

use crate::{Folder, Seat, crc32c, folder::LEDGER, pool::allocate};

const MAGIC: &[u8; 12] = b"millpond-log";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 52;
/// A frame's checksum and length.
const PREFIX_BYTES: usize = 8;
/// How often a reader starts again when the server changes the file under it.
const READ_ATTEMPTS_MAX: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Header {
    reserve_bytes: u64,
    rewrites: u64,
    start: u64,
    end: u64,
}

impl Header {
    fn encode(self) -> [u8; HEADER_BYTES as usize] {
        let mut bytes = [0; HEADER_BYTES as usize];
        bytes[..12].copy_from_slice(MAGIC);
        bytes[12..16].copy_from_slice(&VERSION.to_le_bytes());
        let words = [self.reserve_bytes, self.rewrites, self.start, self.end].map(u64::to_le_bytes);
        bytes[16..48].copy_from_slice(words.as_flattened());
        let checksum = crc32c(&bytes[..48]);
        bytes[48..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    fn read(folder: &Folder, file: &File) -> Result<Self> {
        let mut bytes = [0; HEADER_BYTES as usize];
        read_at(folder, file, &mut bytes, 0)?;
        let version = u32::from_le_bytes(bytes.as_chunks().0[3]);
        if bytes.starts_with(MAGIC) && version > VERSION {
            bail!(
                Invalid,
                "the buffer {} has format version {version}, which is newer than this Millpond's {VERSION}; \
                 upgrade Millpond, or drain it with the one that wrote it",
                folder.path().display()
            );
        }
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let header = Self { reserve_bytes: word(2), rewrites: word(3), start: word(4), end: word(5) };
        if header.encode() != bytes || header.start < HEADER_BYTES || header.end <= header.start {
            return Err(damaged(folder, "its header is wrong"));
        }
        Ok(header)
    }
}

/// Checksummed frames that outlive a kill at any instruction. Nothing is synced: this is the memory tier.
#[derive(Debug)]
pub struct Ledger {
    folder: Folder,
    file: File,
    header: Header,
    first_bytes: u64,
}

impl Ledger {
    /// Replaces any ledger with one whose only frame is `first`. While it stays within `reserve_bytes`,
    /// it needs no more room from the file system.
    pub fn create(seat: &Seat, reserve_bytes: u64, first: &[u8]) -> Result<Self> {
        let folder = seat.folder().clone();
        let frame = encode_frames(&[first])?;
        let first_bytes = frame.len() as u64;
        let header =
            Header { reserve_bytes, rewrites: 0, start: HEADER_BYTES, end: HEADER_BYTES + first_bytes };
        let file = folder.create_file(LEDGER, |file| {
            allocate(file, Extent { offset: 0, len: reserve_bytes })?;
            file.write_all_at(&frame, header.start)?;
            file.write_all_at(&header.encode(), 0)
        })?;
        Ok(Self { folder, file, header, first_bytes })
    }

    /// The ledger and its frames, or `None` if there is none.
    pub fn open(seat: &Seat) -> Result<Option<(Self, Vec<Vec<u8>>)>> {
        let folder = seat.folder().clone();
        let Some(file) = open_file(&folder, OFlags::RDWR)? else { return Ok(None) };
        let header = Header::read(&folder, &file)?;
        let frames = read_frames(&folder, &file, header)?;
        let first_bytes = (PREFIX_BYTES + frames[0].len()) as u64;
        Ok(Some((Self { folder, file, header, first_bytes }, frames)))
    }

    /// The frames at some moment during the call. A server may be writing meanwhile.
    pub fn read(folder: &Folder) -> Result<Option<Vec<Vec<u8>>>> {
        let Some(file) = open_file(folder, OFlags::RDONLY)? else { return Ok(None) };
        let mut failure = None;
        for _ in 0..READ_ATTEMPTS_MAX {
            let attempt = Header::read(folder, &file).and_then(|header| {
                let frames = read_frames(folder, &file, header);
                // Only after a rewrite is anything written over bytes that were frames.
                let settled = Header::read(folder, &file)?.rewrites == header.rewrites;
                settled.then_some(frames).transpose()
            });
            match attempt {
                Ok(Some(frames)) => return Ok(Some(frames)),
                Ok(None) => failure = None,
                // A read can see half of a header that is being written.
                Err(error) if error.kind() == ErrorKind::Corrupt && folder.server().is_some() => {
                    failure = Some(error);
                    std::thread::yield_now();
                }
                Err(error) => return Err(error),
            }
        }
        Err(failure.unwrap_or_else(|| {
            error!(
                Unavailable,
                "the buffer {} changes too fast to be read; try again",
                folder.path().display()
            )
        }))
    }

    pub fn reserve_bytes(&self) -> u64 {
        self.header.reserve_bytes
    }

    /// All of them or none. After an error the ledger is as it was.
    pub fn append(&mut self, frames: &[impl AsRef<[u8]>]) -> Result<()> {
        let bytes = encode_frames(frames)?;
        self.write(&bytes, Header { end: self.header.end + bytes.len() as u64, ..self.header })
    }

    /// Replaces all frames with one. After an error the ledger is as it was.
    pub fn rewrite(&mut self, first: &[u8]) -> Result<()> {
        let frame = encode_frames(&[first])?;
        let len = frame.len() as u64;
        let Header { reserve_bytes, rewrites, start, end } = self.header;
        let start = if HEADER_BYTES + len <= start { HEADER_BYTES } else { end };
        self.write(&frame, Header { reserve_bytes, rewrites: rewrites + 1, start, end: start + len })?;
        self.first_bytes = len;
        Ok(())
    }

    /// Whether the later frames outweigh both the first and an eighth of the reserve. A caller that then
    /// rewrites stays within the reserve as long as its first frames are below a fifth of it.
    pub fn wants_rewrite(&self) -> bool {
        let later_bytes = self.header.end - self.header.start - self.first_bytes;
        later_bytes > self.first_bytes.max(self.header.reserve_bytes / 8)
    }

    /// Puts `frame` at the end of the bytes that `header` names, and then makes that the header.
    fn write(&mut self, frame: &[u8], header: Header) -> Result<()> {
        (self.file.write_all_at(frame, header.end - frame.len() as u64))
            .and_then(|()| self.file.write_all_at(&header.encode(), 0))
            .map_err(|cause| self.folder.error("write", LEDGER, cause))?;
        self.header = header;
        Ok(())
    }
}

fn encode_frames(payloads: &[impl AsRef<[u8]>]) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for payload in payloads.iter().map(AsRef::as_ref) {
        let Ok(len) = u32::try_from(payload.len()) else {
            bail!(
                Full,
                "the buffer's bookkeeping has grown past 4 GiB; write fewer blocks or keep fewer steps"
            );
        };
        let start = out.len();
        out.reserve(PREFIX_BYTES + payload.len());
        [&[0; 4], &len.to_le_bytes(), payload].into_iter().for_each(|part| out.extend_from_slice(part));
        let frame = &mut out[start..];
        let checksum = crc32c(&frame[4..]);
        frame[..4].copy_from_slice(&checksum.to_le_bytes());
    }
    Ok(out)
}

/// The payload of the frame that `bytes` begin with, and what follows it.
fn decode_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (checksum, checked) = bytes.split_first_chunk()?;
    let (len, rest) = checked.split_first_chunk()?;
    let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    (crc32c(&checked[..len.len() + payload.len()]) == u32::from_le_bytes(*checksum))
        .then_some((payload, rest))
}

fn open_file(folder: &Folder, access: OFlags) -> Result<Option<File>> {
    match folder.open_file(LEDGER, access) {
        Ok(file) => Ok(Some(file)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(folder.error("open", LEDGER, cause)),
    }
}

fn read_frames(folder: &Folder, file: &File, header: Header) -> Result<Vec<Vec<u8>>> {
    if file.metadata().map_err(|cause| folder.error("read", LEDGER, cause))?.len() < header.end {
        return Err(damaged(folder, "it is cut short"));
    }
    let mut bytes = vec![0; (header.end - header.start) as usize];
    read_at(folder, file, &mut bytes, header.start)?;
    let (mut frames, mut rest) = (Vec::new(), &bytes[..]);
    while !rest.is_empty() {
        let (payload, after) = decode_frame(rest)
            .ok_or_else(|| damaged(folder, &format!("frame {} fails its checksum", frames.len())))?;
        frames.push(payload.to_vec());
        rest = after;
    }
    Ok(frames)
}

fn read_at(folder: &Folder, file: &File, bytes: &mut [u8], offset: u64) -> Result<()> {
    file.read_exact_at(bytes, offset).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => damaged(folder, "it is cut short"),
        _ => folder.error("read", LEDGER, cause),
    })
}

fn damaged(folder: &Folder, how: &str) -> Error {
    error!(Corrupt, "{} is damaged: {how}", folder.path().join(LEDGER).display())
        .advise("`millpond clean --force` discards this buffer and keeps what has drained")
}
