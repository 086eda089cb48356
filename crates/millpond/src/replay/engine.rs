//! The engine that `millpond run --log-messages` preloads into a rank, found by its C functions' names.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_void},
    sync::OnceLock,
};

/// What the library asks of the engine, on one thread.
pub trait Engine: Send + Sync {
    /// 0 unless this process is a protected rank that has called `MPI_Init`. Else 1, and higher after restarts.
    fn life(&self) -> u32;
    /// The next logged answer. Without one it returns once all that led here is stable, and [`Self::answer`] follows.
    fn recall(&self) -> Option<Vec<u8>>;
    fn answer(&self, answer: &[u8]);
    /// Ends the job.
    fn stop(&self, message: &str) -> !;
    /// While it is on, this thread's clocks and randomness are the library's, and are not logged.
    fn aside(&self, _on: bool) {}
    /// The program's first `resume` ends its start-up.
    fn resuming(&self);
    /// Appends the engine's state. False if no checkpoint can be taken here.
    fn snapshot(&self, out: &mut Vec<u8>) -> bool;
    fn restore(&self, snapshot: &[u8]);
    /// No later life will go back behind this one.
    fn keep(&self, snapshot: &[u8]);
}

static ENGINE: OnceLock<Option<Box<dyn Engine>>> = OnceLock::new();

/// Stands in for the preloaded engine. It must come before any other call of the library.
pub fn inject(engine: Box<dyn Engine>) {
    assert!(ENGINE.set(Some(engine)).is_ok(), "the library has already looked for an engine");
}

#[inline]
pub(super) fn find() -> Option<&'static dyn Engine> {
    ENGINE.get_or_init(|| Some(Box::new(Preloaded::find()?))).as_deref()
}

type Give = unsafe extern "C" fn(*mut u64) -> *const c_void;
type Take = unsafe extern "C" fn(*const c_void, u64);

struct Preloaded {
    life: extern "C" fn() -> u32,
    recall: Give,
    answer: Take,
    stop: unsafe extern "C" fn(i32, *const c_char) -> !,
    aside: Option<extern "C" fn(i32)>,
    resuming: extern "C" fn(),
    snapshot: Give,
    restore: Take,
    keep: Take,
}

/// # Safety
/// `F` is the type of a pointer to the function of that name.
unsafe fn symbol<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the name ends with a NUL, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

fn given(give: Give, out: &mut Vec<u8>) -> bool {
    let mut len = 0;
    // SAFETY: the engine gives null, or that many bytes which stay until its next call.
    unsafe {
        let bytes = give(&mut len);
        if !bytes.is_null() {
            out.extend_from_slice(std::slice::from_raw_parts(bytes.cast(), len as usize));
        }
        !bytes.is_null()
    }
}

fn hand(take: Take, bytes: &[u8]) {
    // SAFETY: the engine only reads them, during the call.
    unsafe { take(bytes.as_ptr().cast(), bytes.len() as u64) }
}

impl Preloaded {
    fn find() -> Option<Self> {
        // SAFETY: the fields have the types with which the engine declares these.
        unsafe {
            Some(Self {
                life: symbol(c"replay_life")?,
                recall: symbol(c"replay_recall")?,
                answer: symbol(c"replay_answer")?,
                stop: symbol(c"replay_stop")?,
                aside: symbol(c"replay_aside"),
                resuming: symbol(c"replay_resuming")?,
                snapshot: symbol(c"replay_snapshot")?,
                restore: symbol(c"replay_restore")?,
                keep: symbol(c"replay_keep")?,
            })
        }
    }
}

impl Engine for Preloaded {
    fn life(&self) -> u32 {
        (self.life)()
    }

    fn recall(&self) -> Option<Vec<u8>> {
        let mut answer = Vec::new();
        given(self.recall, &mut answer).then_some(answer)
    }

    fn answer(&self, answer: &[u8]) {
        hand(self.answer, answer)
    }

    fn stop(&self, message: &str) -> ! {
        let message = CString::new(message.replace('\0', " ")).expect("it has no NUL");
        // SAFETY: the text ends with a NUL.
        unsafe { (self.stop)(1, message.as_ptr()) }
    }

    fn aside(&self, on: bool) {
        self.aside.into_iter().for_each(|aside| aside(on.into()));
    }

    fn resuming(&self) {
        (self.resuming)()
    }

    fn snapshot(&self, out: &mut Vec<u8>) -> bool {
        given(self.snapshot, out)
    }

    fn restore(&self, snapshot: &[u8]) {
        hand(self.restore, snapshot)
    }

    fn keep(&self, snapshot: &[u8]) {
        hand(self.keep, snapshot)
    }
}
