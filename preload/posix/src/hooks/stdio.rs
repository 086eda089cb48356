//! Opening and closing streams.

use std::{ffi::c_int, sync::atomic::Ordering::Relaxed};

use libc::{O_ACCMODE, O_APPEND, O_RDONLY, O_WRONLY};

use super::{descriptors::close, io::lseek, open::try_open};
use crate::{
    argument::Text,
    description::Description,
    handover,
    hook::{self, Answer, Errno, Result},
    place::Place,
    stream::{Stream, open_flags},
    table::{self, Kind},
};

hooks! {
    fn fopen | fopen64 (path: Text, mode: Text) -> Stream as real {
        let mut kind = Kind::Outside;
        let served = Place::of(path).may_be_ours().then(|| open_stream(path, mode, &mut kind)).flatten();
        served.or_else(|| Some(noted(real(), kind)))
    }
    fn fdopen(fd: c_int, mode: Text) -> Stream {
        table::on_file(fd, |description| adopt(fd, description, mode).map(Some))
    }
    fn freopen | freopen64 (path: Text, mode: Text, stream: Stream) -> Stream as real {
        let failure = stream.make_real().or_else(|| handover::before_lookup(Place::of(path)));
        failure.or_else(|| {
            table::note(stream.fd(), Kind::Unknown);
            let reopened = real();
            table::is_within(reopened.fd());
            Some(reopened)
        })
    }
    fn fclose(stream: Stream) -> c_int {
        if stream.is_ours() {
            hook::aside(|| {
                stream.forget();
                Ok(())
            });
        } else {
            table::note(stream.fd(), Kind::Unknown);
        }
        None
    }
}

// A cookie's stream has no wide characters, and `dprintf` makes a stream of libc's own.
detours! {
    fn fwide | fgetwc | fgetwc_unlocked | getwc | getwc_unlocked | fwprintf | vfwprintf | __fwprintf_chk
        | __vfwprintf_chk | fwscanf | vfwscanf | __isoc99_fwscanf | __isoc99_vfwscanf | __isoc23_fwscanf
        | __isoc23_vfwscanf (stream: Stream) {
        stream.make_real::<()>()
    }
    fn fputwc | fputwc_unlocked | putwc | putwc_unlocked | ungetwc | fputws | fputws_unlocked (
        _text: usize, stream: Stream,
    ) {
        stream.make_real::<()>()
    }
    fn fgetws | fgetws_unlocked (_out: usize, _count: c_int, stream: Stream) {
        stream.make_real::<()>()
    }
    fn __fgetws_chk | __fgetws_unlocked_chk (_out: usize, _room: usize, _count: c_int, stream: Stream) {
        stream.make_real::<()>()
    }
    fn dprintf | vdprintf | __dprintf_chk | __vdprintf_chk (fd: c_int) {
        handover::try_before_use(fd)
    }
}

fn adopt(fd: c_int, description: &Description, mode: Text) -> Result<Stream> {
    let flags = open_flags(mode)?;
    let access = flags & O_ACCMODE;
    if access != O_WRONLY && !description.reads() || access != O_RDONLY && !description.writes() {
        return Err(Errno::INVAL);
    }
    let begins_to_append =
        flags & O_APPEND != 0 && description.flags.fetch_or(O_APPEND, Relaxed) & O_APPEND == 0;
    if begins_to_append && access == O_WRONLY {
        description.seek(0, libc::SEEK_END)?;
    }
    Stream::open(fd, mode)
}

fn noted(stream: Stream, kind: Kind) -> Stream {
    table::note(stream.fd(), kind);
    stream
}

/// Like [`try_open`].
fn open_stream(path: Text, mode: Text, kind: &mut Kind) -> Option<Stream> {
    if mode.contains(c",ccs=") {
        *kind = Kind::Unknown;
        return handover::before_lookup(Place::of(path));
    }
    let flags = open_flags(mode).ok()?;
    let fd = try_open(libc::AT_FDCWD, path, flags, 0o666, kind)?;
    if fd < 0 {
        return Some(Stream::FAILURE);
    }
    if flags & (O_APPEND | O_ACCMODE) == O_APPEND | O_WRONLY {
        lseek(fd, 0, libc::SEEK_END);
    }
    let stream = fdopen(fd, mode);
    if stream == Stream::FAILURE {
        close(fd);
    }
    Some(stream)
}
