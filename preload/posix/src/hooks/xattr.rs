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

/// cp, mv and tar set a mode as an access list of just the owner, the group and others.
fn set(subject: Subject, name: Text, value: Bytes, len: usize) -> Option<c_int> {
    // SAFETY: the length came with the pointer.
    match unsafe { value.items(len) } {
        Ok(
            &[
                2,
                0,
                0,
                0,
                1,
                0,
                owner,
                0,
                _,
                _,
                _,
                _,
                4,
                0,
                group,
                0,
                _,
                _,
                _,
                _,
                32,
                0,
                others,
                0,
                _,
                _,
                _,
                _,
            ],
        ) if name.bytes() == b"system.posix_acl_access" && owner | group | others < 8 => {
            subject.set_mode(u32::from(owner) << 6 | u32::from(group) << 3 | u32::from(others))
        }
        _ => subject.hand_over(),
    }
}
