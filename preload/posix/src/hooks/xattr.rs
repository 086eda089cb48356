//! Extended attributes, of which a buffered file has none.

use std::ffi::c_int;

use super::attributes::Subject::{self, Descriptor, Path};
use crate::{
    argument::{Pointer, Text},
    hook::Errno,
    place::Place,
};

type Bytes = Pointer<u8>;

hooks! {
    fn getxattr(path: Text, name: Text, out: Bytes, len: usize) -> isize {
        Path(Place::of(path)).answer(Err(Errno::NODATA))
    }
    fn lgetxattr(path: Text, name: Text, out: Bytes, len: usize) -> isize {
        Path(Place::link(path)).answer(Err(Errno::NODATA))
    }
    fn fgetxattr(fd: c_int, name: Text, out: Bytes, len: usize) -> isize {
        Descriptor(fd).answer(Err(Errno::NODATA))
    }

    fn listxattr(path: Text, out: Bytes, len: usize) -> isize {
        Path(Place::of(path)).answer(Ok(0))
    }
    fn llistxattr(path: Text, out: Bytes, len: usize) -> isize {
        Path(Place::link(path)).answer(Ok(0))
    }
    fn flistxattr(fd: c_int, out: Bytes, len: usize) -> isize {
        Descriptor(fd).answer(Ok(0))
    }

    fn removexattr(path: Text, name: Text) -> c_int {
        Path(Place::of(path)).answer(Err(Errno::NODATA))
    }
    fn lremovexattr(path: Text, name: Text) -> c_int {
        Path(Place::link(path)).answer(Err(Errno::NODATA))
    }
    fn fremovexattr(fd: c_int, name: Text) -> c_int {
        Descriptor(fd).answer(Err(Errno::NODATA))
    }

    fn setxattr(path: Text, name: Text, value: Bytes, len: usize, flags: c_int) -> c_int {
        set(Path(Place::of(path)), name, value, len)
    }
    fn lsetxattr(path: Text, name: Text, value: Bytes, len: usize, flags: c_int) -> c_int {
        set(Path(Place::link(path)), name, value, len)
    }
    fn fsetxattr(fd: c_int, name: Text, value: Bytes, len: usize, flags: c_int) -> c_int {
        set(Descriptor(fd), name, value, len)
    }
}

fn set(subject: Subject, name: Text, value: Bytes, len: usize) -> Option<c_int> {
    // SAFETY: the length came with the pointer.
    let list = unsafe { value.items(len) }.ok().filter(|_| name.bytes() == b"system.posix_acl_access");
    match list.and_then(mode_in) {
        Some(mode) => subject.set_mode(mode),
        None => subject.hand_over(),
    }
}

/// cp, mv and tar set a mode as an access list of just the owner, the group and others. A list is a version, and for
/// each entry a tag, permissions and an id.
fn mode_in(list: &[u8]) -> Option<u32> {
    let ([owner, group, others], []) = list.strip_prefix(&[2, 0, 0, 0])?.as_chunks::<8>() else {
        return None;
    };
    [(owner, 1), (group, 4), (others, 32)].into_iter().try_fold(0, |mode, (entry, tag)| match *entry {
        [own, 0, permissions @ 0..8, 0, ..] if own == tag => Some(mode << 3 | u32::from(permissions)),
        _ => None,
    })
}
