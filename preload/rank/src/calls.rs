//! The C interface. Its callers are Millpond's own libraries, which keep to what `engine.h` says of each pointer.

use std::{
    ffi::{CStr, c_char},
    ptr, slice,
};

use millpond_carrier::{Ask, Buffer};
use millpond_replay::{How, Kind, Pattern, RequestId, Status};

use crate::{
    engine::Engine,
    files,
    state::{self, with_engine},
    transport,
};

/// Ticks stay below this.
const TICK_END: u64 = 1 << 44;

unsafe fn items<'a, T>(start: *const T, count: u64) -> &'a [T] {
    // SAFETY: the caller lends so many.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count as usize) } }
}

fn pattern(from: i32, context: u64, tag: i32) -> Pattern {
    Pattern { source: from.try_into().ok(), context, tag: (tag >= 0).then_some(tag) }
}

fn lend(engine: &Engine, is_there: bool, bytes: &mut u64) -> *const u8 {
    *bytes = if is_there { engine.lent.len() as u64 } else { 0 };
    if is_there { engine.lent.as_ptr() } else { ptr::null() }
}

#[unsafe(no_mangle)]
extern "C" fn replay_start(rank: &mut u32, size: &mut u32) {
    (*rank, *size) = state::start();
}

#[unsafe(no_mangle)]
extern "C" fn replay_offer_transport(calls: &transport::Calls, rank: u32, size: u32) {
    transport::offer(*calls, rank, size).unwrap_or_else(|error| state::fail(&error));
}

#[unsafe(no_mangle)]
extern "C" fn replay_joined() {
    with_engine(|engine| engine.line.ask(&Ask::Joined));
}

#[unsafe(no_mangle)]
extern "C" fn replay_finish() {
    transport::retire();
    with_engine(Engine::finish);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_stop(status: i32, message: *const c_char) -> ! {
    // SAFETY: it is text.
    state::abort(status as u8, &unsafe { CStr::from_ptr(message) }.to_string_lossy())
}

#[unsafe(no_mangle)]
extern "C" fn replay_node(rank: u32) -> u32 {
    with_engine(|engine| Ok(engine.site.plan.sites[rank as usize]))
}

#[unsafe(no_mangle)]
extern "C" fn replay_unique() -> u64 {
    with_engine(|engine| Ok((u64::from(engine.me) + 1) * TICK_END + engine.rank.journal.advance()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_send(to: u32, context: u64, tag: i32, data: *const u8, bytes: u64) {
    // SAFETY: see the module.
    with_engine(|engine| engine.send(to, Kind::Message, context, tag, unsafe { items(data, bytes) }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_send_synchronous(
    to: u32,
    context: u64,
    tag: i32,
    data: *const u8,
    bytes: u64,
) -> RequestId {
    // SAFETY: see the module.
    with_engine(|engine| engine.send(to, Kind::Synchronous, context, tag, unsafe { items(data, bytes) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_receive(
    from: i32,
    context: u64,
    tag: i32,
    start: *mut u8,
    capacity: usize,
) -> RequestId {
    // SAFETY: see the module.
    let buffer = unsafe { Buffer::new(start, capacity) };
    with_engine(|engine| {
        let request = engine.rank.receive(pattern(from, context, tag), buffer)?;
        engine.act().map(|()| request)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_join(parts: *const RequestId, count: u32) -> RequestId {
    // SAFETY: see the module.
    with_engine(|engine| Ok(engine.rank.join(unsafe { items(parts, count.into()) })))
}

#[unsafe(no_mangle)]
extern "C" fn replay_wait(request: RequestId, status: Option<&mut Status>) {
    let found = if request == RequestId::DONE {
        Status::default()
    } else {
        with_engine(|engine| engine.wait(request))
    };
    status.into_iter().for_each(|status| *status = found);
}

#[unsafe(no_mangle)]
extern "C" fn replay_forget(request: RequestId) {
    with_engine(|engine| {
        engine.rank.forget(request);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn replay_cancel(request: RequestId) {
    with_engine(|engine| engine.cancel(request));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_choose(
    how: u32,
    block: i32,
    requests: *const RequestId,
    count: u32,
    out: *mut u32,
) -> u32 {
    let how = [How::One, How::Some, How::All][how as usize];
    // SAFETY: see the module.
    let chosen =
        with_engine(|engine| engine.choose(how, block != 0, unsafe { items(requests, count.into()) }));
    // SAFETY: `out` has room for all that `how` can choose.
    unsafe { out.copy_from_nonoverlapping(chosen.as_ptr(), chosen.len()) };
    chosen.len() as u32
}

#[unsafe(no_mangle)]
extern "C" fn replay_probe(
    from: i32,
    context: u64,
    tag: i32,
    block: i32,
    status: Option<&mut Status>,
    claim: Option<&mut RequestId>,
) -> i32 {
    let found = with_engine(|engine| engine.probe(pattern(from, context, tag), block != 0, claim.is_some()));
    let Some((found, claimed)) = found else { return 0 };
    status.into_iter().for_each(|status| *status = found);
    claim.into_iter().for_each(|claim| *claim = claimed);
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_receive_claimed(claim: RequestId, start: *mut u8, capacity: usize) {
    with_engine(|engine| {
        // SAFETY: see the module.
        engine.rank.receive_claimed(claim, unsafe { Buffer::new(start, capacity) });
        engine.act()
    });
}

#[unsafe(no_mangle)]
extern "C" fn replay_recall(bytes: &mut u64) -> *const u8 {
    with_engine(|engine| engine.recall().map(|is_there| lend(engine, is_there, bytes)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_answer(answer: *const u8, bytes: u64) {
    with_engine(|engine| {
        // SAFETY: see the module.
        engine.answer(unsafe { items(answer, bytes) });
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_ambient(kind: u32, value: *mut u8, bytes: usize) {
    if bytes > 0 {
        // SAFETY: see the module.
        state::read(kind, unsafe { slice::from_raw_parts_mut(value, bytes) });
    }
}

// The rest is for the store's library.

#[unsafe(no_mangle)]
extern "C" fn replay_life() -> u32 {
    if state::is_rank() { state::life() } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn replay_aside(on: i32) {
    state::set_aside(on != 0);
}

#[unsafe(no_mangle)]
extern "C" fn replay_resuming() {
    files::flush();
    with_engine(Engine::end_start_up);
}

#[unsafe(no_mangle)]
extern "C" fn replay_snapshot(bytes: &mut u64) -> *const u8 {
    files::flush();
    with_engine(|engine| engine.snapshot().map(|is_there| lend(engine, is_there, bytes)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_restore(snapshot: *const u8, bytes: u64) {
    // SAFETY: see the module.
    with_engine(|engine| engine.restore(unsafe { items(snapshot, bytes) }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_keep(snapshot: *const u8, bytes: u64) {
    // SAFETY: see the module.
    with_engine(|engine| engine.keep(unsafe { items(snapshot, bytes) }));
}
