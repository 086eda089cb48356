//! How a function of libc is replaced, and the border between the program's code and ours.

use std::{
    cell::Cell,
    ffi::{CStr, c_char, c_int, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

pub use rustix::io::{Errno, Result};

/// `None` leaves the call to libc.
pub type Outcome<T> = Result<Option<T>>;

/// Evaluates an expression when the library is loaded.
macro_rules! at_load {
    ($action:expr) => {
        const _: () = {
            extern "C" fn run() {
                $action;
            }
            #[used]
            #[unsafe(link_section = ".init_array")]
            static ENTRY: extern "C" fn() = run;
        };
    };
}

/// Declares the [`Next`](crate::hook::Next) of a function. It is looked up at once, since `dlsym` is safe
/// neither in a signal handler nor in an agent for which a constructor waits.
macro_rules! next {
    ($next:ident = $name:ident) => {
        static $next: $crate::hook::Next = $crate::hook::Next::new(concat!(stringify!($name), "\0"));
        at_load!($next.address());
    };
}

/// Replaces functions. A body gives `Some` result, or `None` to have libc's function called; `as real` names
/// a closure that calls it. Cancelling a thread unwinds through that call, so nothing may need a drop there.
///
/// On both architectures a variadic integer or pointer is passed like any other, so `open` and its like
/// simply declare theirs.
macro_rules! hooks {
    ($(fn $($name:ident)|+ ($($parameters:tt)*) -> $result:ty $(as $real:ident)? $body:block)*) => {
        $(hooks!(@each [$($name)+] ($($parameters)*) $result, [$($real)?] $body);)*
    };
    (@each [$($name:ident)+] $parameters:tt $result:ty, $real:tt $body:block) => {
        $(hooks!(@one $name $parameters $result, $real $body);)+
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) $result:ty, [$($real:ident)?] $body:block) => {
        #[unsafe(no_mangle)]
        #[allow(clippy::too_many_arguments, clippy::unused_unit)]
        pub extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            next!(NEXT = $name);
            let next = move || {
                type Function = Option<extern "C-unwind" fn($($type),*) -> $result>;
                // SAFETY: the address is null, or that of the function whose signature this hook repeats.
                match unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>(NEXT.address()) } {
                    Some(function) => function($($argument),*),
                    None => $crate::hook::fail($crate::hook::Errno::NOSYS),
                }
            };
            $(let $real = next;)?
            let answer: Option<$result> = $body;
            answer.unwrap_or_else(next)
        }
    };
}

/// Replaces functions by a body, which sees their first arguments, and then a jump to libc's. That finds all
/// arguments and the return address as the program left them, which variadic functions and `dlopen` need.
macro_rules! detours {
    ($(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $(detours!(@each [$($name)+] ($($parameters)*) $body);)*
    };
    (@each [$($name:ident)+] $parameters:tt $body:block) => {
        $(detours!(@one $name $parameters $body);)+
    };
    (@one $name:ident $parameters:tt $body:block) => {
        const _: () = {
            extern "C" fn before $parameters -> *mut std::ffi::c_void {
                next!(NEXT = $name);
                $body;
                NEXT.address_or_stub()
            }
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!("lea r11, [rip + {}]", "jmp {}", sym before, sym $crate::hook::detour);
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    "adrp x9, {0}", "add x9, x9, :lo12:{0}", "b {1}", sym before, sym $crate::hook::detour
                );
            }
        };
    };
}

/// Calls the function in r11 or x9, restores every register that may hold an argument, and jumps to its
/// result.
#[unsafe(naked)]
pub extern "C" fn detour() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        ".irp r, rax, rdi, rsi, rdx, rcx, r8, r9; push \\r; .endr",
        "sub rsp, 128",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups [rsp + 16 * \\n], xmm\\n; .endr",
        "call r11",
        "mov r11, rax",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups xmm\\n, [rsp + 16 * \\n]; .endr",
        "add rsp, 128",
        ".irp r, r9, r8, rcx, rdx, rsi, rdi, rax; pop \\r; .endr",
        "jmp r11",
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x29, x30, [sp, -208]!",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; str x\\n, [sp, 16 + 8 * \\n]; str q\\n, [sp, 80 + 16 * \\n]; .endr",
        "blr x9",
        "mov x16, x0",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; ldr x\\n, [sp, 16 + 8 * \\n]; ldr q\\n, [sp, 80 + 16 * \\n]; .endr",
        "ldp x29, x30, [sp], 208",
        "br x16",
    );
}

/// The function that a hook hides.
pub struct Next {
    /// Ends with a NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Null if this libc lacks it.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        if known.is_null() { self.look_up() } else { known }
    }

    pub fn address_or_stub(&self) -> *mut c_void {
        extern "C" fn stub() -> isize {
            fail(Errno::NOSYS)
        }
        Some(self.address()).filter(|address| !address.is_null()).unwrap_or(stub as *mut c_void)
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let (name, before): (*const c_char, _) = (self.name.as_ptr().cast(), errno());
        let mut address = ptr::null_mut();
        // SAFETY: the name and the version end with a NUL.
        unsafe {
            if let Some(version) = self.version() {
                address = libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr());
            }
            if address.is_null() {
                address = libc::dlsym(libc::RTLD_NEXT, name);
            }
            if address.is_null() {
                libc::dlerror();
            }
        }
        set_errno(before);
        self.address.store(address, Relaxed);
        address
    }

    /// Before glibc 2.36, `dlsym` gives the oldest version of these, which behaves otherwise.
    fn version(&self) -> Option<&'static CStr> {
        match self.name.trim_end_matches('\0').trim_end_matches("64") {
            "glob" => Some(c"GLIBC_2.27"),
            "lio_listio" => Some(c"GLIBC_2.4"),
            "nftw" => Some(c"GLIBC_2.3.3"),
            "posix_spawn" | "posix_spawnp" => Some(c"GLIBC_2.15"),
            "realpath" => Some(c"GLIBC_2.3"),
            _ => None,
        }
    }
}

/// What a function returns.
pub trait Answer {
    const FAILURE: Self;
}

impl Answer for c_int {
    const FAILURE: Self = -1;
}
impl Answer for i64 {
    const FAILURE: Self = -1;
}
impl Answer for isize {
    const FAILURE: Self = -1;
}
impl<T> Answer for *mut T {
    const FAILURE: Self = ptr::null_mut();
}
impl Answer for () {
    const FAILURE: Self = ();
}

pub fn errno() -> c_int {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() = value }
}

pub fn fail<T: Answer>(error: Errno) -> T {
    set_errno(error.raw_os_error());
    T::FAILURE
}

/// The result of a call to libc.
pub fn checked<T: Answer + PartialEq>(answer: T) -> Result<T> {
    if answer == T::FAILURE { Err(Errno::from_raw_os_error(errno())) } else { Ok(answer) }
}

thread_local! {
    static SERVING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the present call is Millpond's own. Those go straight to libc, and their descriptors may be
/// another table's.
#[inline]
pub fn is_ours() -> bool {
    SERVING.get() || millpond_log::is_own_thread()
}

/// Runs our side of a call from the program. `errno` changes only with a failure, and a panic becomes EIO.
///
/// `work` makes its system calls through rustix, where no thread is cancelled.
#[inline(never)]
pub fn serve<T: Answer>(work: impl FnOnce() -> Outcome<T>) -> Option<T> {
    if is_ours() {
        return None;
    }
    let before = errno();
    SERVING.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Errno::IO));
    SERVING.set(false);
    set_errno(before);
    outcome.unwrap_or_else(|error| Some(fail(error)))
}

/// Like [`serve`], for work beside a call that libc makes whatever comes of it.
pub fn aside(work: impl FnOnce() -> Result<()>) {
    let before = errno();
    serve::<()>(|| work().map(|()| None));
    set_errno(before);
}

/// For a function that returns the number of its error, and leaves `errno` alone.
#[inline]
pub fn as_number(hook: impl FnOnce() -> Option<c_int>) -> Option<c_int> {
    let before = errno();
    let number = hook().map(|answer| if answer == -1 { errno() } else { answer });
    set_errno(before);
    number
}
