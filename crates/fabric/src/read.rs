//! The side that reads.

use std::{io, os::fd::BorrowedFd, ptr::NonNull};

use crate::{
    Port, Window,
    abi::{self, Context},
};

const READS_MAX: usize = 4;

/// What a read tells its caller. An error ends it.
pub enum Progress<'a> {
    /// These bytes have arrived, at this place in `out`.
    Piece(usize, &'a [u8]),
    Waiting,
}

impl Port {
    /// Fills `out` from `offset` in the window on, in pieces of `piece_bytes` that arrive in any order.
    ///
    /// A provider may stay silent when its peer dies, so the read also fails once `socket` can be read. Only success
    /// gives the port back: nothing else can stop a read that is under way.
    pub fn read(
        self,
        (window, offset): (&Window, u64),
        (out, piece_bytes): (&mut [u8], usize),
        socket: BorrowedFd,
        mut watch: impl FnMut(Progress) -> io::Result<()>,
    ) -> io::Result<Self> {
        // The port is declared last, so that it has closed before its contexts go.
        let (out, mut contexts) = (NonNull::from(out), [Context::default(); READS_MAX]);
        let (contexts, mut port) = (contexts.as_mut_ptr(), self);
        if piece_bytes > port.message_bytes_max {
            return Err(io::Error::other("the provider's reads are too short"));
        }
        let peer = port.peer(&window.endpoint)?;
        if port.mr_mode & abi::MR_LOCAL != 0 {
            // SAFETY: `out` is borrowed until the port has been dropped, or has withdrawn it.
            unsafe { port.register(out, abi::READ, 0) }?;
        }
        let descriptor = port.descriptor();
        let piece_at = |start: usize| {
            (out.cast::<u8>().as_ptr().wrapping_add(start), piece_bytes.min(out.len() - start))
        };
        // Where the piece of each context begins.
        let (mut running, mut next) = ([None; READS_MAX], 0);
        while next < out.len() || running.iter().any(Option::is_some) {
            while let Some(free) = running.iter().position(Option::is_none).filter(|_| next < out.len()) {
                let ((to, len), from) = (piece_at(next), window.address.wrapping_add(offset + next as u64));
                // SAFETY: the piece is inside `out`, and nothing touches it or its context until the read has ended.
                let status = unsafe {
                    let read = (*(*port.endpoint).own.rma).read;
                    read(
                        port.endpoint,
                        to,
                        len,
                        descriptor,
                        peer,
                        from,
                        window.key,
                        contexts.add(free).cast(),
                    )
                };
                if status == -libc::EAGAIN as isize {
                    break;
                }
                port.library.check("read from the peer", status)?;
                (running[free], next) = (Some(next), next + len);
            }
            match port.progress()? {
                Some(context) => {
                    let position =
                        (0..READS_MAX).find(|&position| contexts.wrapping_add(position).addr() == context);
                    let start = position.and_then(|position| running[position].take());
                    let start =
                        start.ok_or_else(|| io::Error::other("libfabric ended a read that had not begun"))?;
                    let (piece, len) = piece_at(start);
                    // SAFETY: it is inside `out`, and its read has ended.
                    watch(Progress::Piece(start, unsafe { std::slice::from_raw_parts(piece, len) }))?;
                }
                None if port.sleep(socket) => return Err(io::Error::other("the peer has gone")),
                None => watch(Progress::Waiting)?,
            }
        }
        port.withdraw();
        Ok(port)
    }
}
