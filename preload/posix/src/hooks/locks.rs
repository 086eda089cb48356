//! `flock`, `lockf`, and the locks of `fcntl`.

use std::ffi::c_int;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use crate::{
    argument::{Pointer, unsigned},
    description::Description,
    hook::{Errno, Outcome},
    locks::{self, ENDLESS, Family, Request},
    table::{self, on_file},
};

hooks! {
    fn flock(fd: c_int, operation: c_int) -> c_int {
        let kind = match operation & !libc::LOCK_NB {
            libc::LOCK_SH => Some(F_RDLCK),
            libc::LOCK_EX => Some(F_WRLCK),
            libc::LOCK_UN => Some(F_UNLCK),
            _ => None,
        };
        kind.filter(|_| table::is_served(fd)).and_then(|kind| {
            let request = Request { family: Family::Flock, kind, range: 0..ENDLESS };
            let attempt = || on_file(fd, |description| locks::set(description, &request));
            locks::waiting(operation & libc::LOCK_NB == 0, attempt)
        })
    }
    fn lockf | lockf64 (fd: c_int, command: c_int, len: i64) -> c_int {
        let from_position = |kind: c_int| libc::flock {
            l_type: kind as i16, l_whence: libc::SEEK_CUR as i16, l_start: 0, l_len: len, l_pid: 0
        };
        match command {
            _ if !table::is_served(fd) => None,
            libc::F_LOCK => control(fd, libc::F_SETLKW, Pointer::of(&mut from_position(F_WRLCK))),
            libc::F_TLOCK => control(fd, libc::F_SETLK, Pointer::of(&mut from_position(F_WRLCK))),
            libc::F_ULOCK => control(fd, libc::F_SETLK, Pointer::of(&mut from_position(F_UNLCK))),
            libc::F_TEST => on_file(fd, |description| {
                let mut record = from_position(F_RDLCK);
                let answer = test(description, Family::Process, Pointer::of(&mut record))?;
                let is_taken = answer.is_some() && c_int::from(record.l_type) != F_UNLCK;
                if is_taken { Err(Errno::ACCESS) } else { Ok(answer) }
            }),
            _ => None,
        }
    }
}

/// One of `fcntl`'s six commands for record locks.
pub fn control(fd: c_int, command: c_int, record: Pointer<libc::flock>) -> Option<c_int> {
    let family = if command >= libc::F_OFD_GETLK { Family::Description } else { Family::Process };
    if matches!(command, libc::F_GETLK | libc::F_OFD_GETLK) {
        return on_file(fd, |description| test(description, family, record));
    }
    locks::waiting(matches!(command, libc::F_SETLKW | libc::F_OFD_SETLKW), || {
        on_file(fd, |description| {
            let Some(request) = parse(description, family, record.get()?)? else { return Ok(None) };
            if request.kind == F_RDLCK && !description.reads()
                || request.kind == F_WRLCK && !description.writes()
            {
                return Err(Errno::BADF);
            }
            locks::set(description, &request)
        })
    })
}

fn test(description: &Description, family: Family, record: Pointer<libc::flock>) -> Outcome<c_int> {
    let asked = record.get()?;
    let Some(request) = parse(description, family, asked)? else { return Ok(None) };
    let Some(obstacle) = locks::obstacle(description, &request)? else { return Ok(None) };
    record.set(obstacle.unwrap_or(libc::flock { l_type: F_UNLCK as i16, ..asked })).map(|()| Some(0))
}

fn parse(description: &Description, family: Family, record: libc::flock) -> Outcome<Request> {
    let kind = c_int::from(record.l_type);
    if !matches!(kind, F_RDLCK | F_WRLCK | F_UNLCK) || family == Family::Description && record.l_pid != 0 {
        return Err(Errno::INVAL);
    }
    let origin = match record.l_whence.into() {
        libc::SEEK_SET => Some(0),
        libc::SEEK_CUR => description.seek(0, libc::SEEK_CUR)?,
        libc::SEEK_END => description.info()?.map(|info| info.size as i64),
        _ => return Err(Errno::INVAL),
    };
    let Some(origin) = origin else { return Ok(None) };
    let start = unsigned(origin.checked_add(record.l_start).ok_or(Errno::OVERFLOW)?)?;
    let range = match record.l_len {
        0 => start..ENDLESS,
        len @ 1.. => start..Some(start + len as u64).filter(|&end| end <= ENDLESS).ok_or(Errno::OVERFLOW)?,
        len => start.checked_add_signed(len).ok_or(Errno::INVAL)?..start,
    };
    Ok(Some(Request { family, kind, range }))
}
