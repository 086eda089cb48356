//! The part of libfabric's binary interface that is used, as in versions 1.17 to 2.x.
//!
//! The library allocates most of these, and they only ever grow at their ends. So they are declared as far as needed.

use std::ffi::{c_char, c_int, c_void};

pub const VERSION: u32 = 1 << 16 | 17;

pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const READ: u64 = 1 << 8;
pub const RECV: u64 = 1 << 10;
pub const TRANSMIT: u64 = 1 << 11;
pub const REMOTE_READ: u64 = 1 << 12;
pub const REMOTE_COMM: u64 = 1 << 52;
pub const NUMERIC_HOST: u64 = 1 << 55;
pub const SOURCE: u64 = 1 << 57;
pub const CONTEXT: u64 = 1 << 59;
pub const CONTEXT2: u64 = 1 << 52;

pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;
pub const MR_ENDPOINT: c_int = 1 << 9;

pub const EP_RDM: c_int = 3;
pub const THREAD_DOMAIN: c_int = 3;
pub const CQ_FORMAT_MSG: c_int = 2;
pub const WAIT_NONE: c_int = 0;
pub const WAIT_FD: c_int = 3;
pub const GET_WAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const ERROR_AVAILABLE: c_int = 259;

pub type Any = *mut c_void;
/// The provider's to use, while its operation is under way.
pub type Context = [usize; 8];
type Unused = usize;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    _addresses: [Unused; 4],
    _handle_tx_rx: [Unused; 3],
    pub endpoint: *mut EndpointAttr,
    pub domain: *mut DomainAttr,
    pub fabric: *mut FabricAttr,
}

#[repr(C)]
pub struct EndpointAttr {
    pub kind: c_int,
    _protocol: [u32; 2],
    pub message_bytes_max: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain_and_name: [Unused; 2],
    pub threading: c_int,
    _progress_resources_av: [c_int; 4],
    pub mr_mode: c_int,
    pub key_bytes: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric_and_name: [Unused; 2],
    pub provider: *const c_char,
}

/// How every object begins.
#[repr(C)]
pub struct Fid {
    _class_and_context: [Unused; 2],
    pub ops: *const FidOps,
}

#[repr(C)]
pub struct FidOps {
    _size: usize,
    pub close: unsafe extern "C" fn(Any) -> c_int,
    pub bind: unsafe extern "C" fn(Any, Any, u64) -> c_int,
    pub control: unsafe extern "C" fn(Any, c_int, Any) -> c_int,
}

/// An object with tables of operations.
#[repr(C)]
pub struct Object<T> {
    _fid: Fid,
    pub own: T,
}

pub type Fabric = Object<*const FabricOps>;
pub type Domain = Object<DomainTables>;
pub type Av = Object<*const AvOps>;
pub type Cq = Object<*const CqOps>;
pub type Endpoint = Object<EndpointTables>;
pub type Region = Object<RegionFields>;

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: unsafe extern "C" fn(*mut Fabric, *mut Info, *mut *mut Domain, Any) -> c_int,
    _others: [Unused; 3],
    pub try_wait: unsafe extern "C" fn(*mut Fabric, *mut Any, c_int) -> c_int,
}

#[repr(C)]
pub struct DomainTables {
    pub ops: *const DomainOps,
    pub regions: *const RegionOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av: unsafe extern "C" fn(*mut Domain, *mut AvAttr, *mut *mut Av, Any) -> c_int,
    pub cq: unsafe extern "C" fn(*mut Domain, *mut CqAttr, *mut *mut Cq, Any) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, *mut *mut Endpoint, Any) -> c_int,
}

#[repr(C)]
pub struct RegionOps {
    _size: usize,
    /// Takes the address, the length, the access, an offset, the wanted key and flags.
    pub register: unsafe extern "C" fn(
        *mut Domain,
        *const u8,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut Region,
        Any,
    ) -> c_int,
}

#[repr(C)]
pub struct RegionFields {
    pub descriptor: Any,
    pub key: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind_and_bits: [c_int; 2],
    pub count: usize,
    pub rest: [Unused; 3],
    pub flags: u64,
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Any) -> c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait: c_int,
    pub vector_and_condition: [c_int; 2],
    pub wait_set: Unused,
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    _read_from: Unused,
    pub read_error: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    /// The address of the operation's [`Context`].
    pub context: usize,
    _flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct CqError {
    pub entry: CqEntry,
    _operation: [u64; 4],
    pub code: c_int,
    _provider_code: c_int,
    /// With room for what later versions add.
    _rest: [u64; 8],
}

#[repr(C)]
pub struct EndpointTables {
    _ops: Unused,
    pub connections: *const ConnectionOps,
    pub messages: *const MessageOps,
    pub rma: *const RmaOps,
}

#[repr(C)]
pub struct ConnectionOps {
    _size_and_set_name: [Unused; 2],
    pub name: unsafe extern "C" fn(*mut Endpoint, *mut u8, *mut usize) -> c_int,
}

/// Each takes the buffer, its length and descriptor, the peer and a context.
#[repr(C)]
pub struct MessageOps {
    _size: usize,
    pub receive: unsafe extern "C" fn(*mut Endpoint, *mut u8, usize, Any, u64, Any) -> isize,
    _other_receives: [Unused; 2],
    pub send: unsafe extern "C" fn(*mut Endpoint, *const u8, usize, Any, u64, Any) -> isize,
}

#[repr(C)]
pub struct RmaOps {
    _size: usize,
    /// Takes the buffer, its length and descriptor, then the peer, the address there and the key, and a context.
    pub read: unsafe extern "C" fn(*mut Endpoint, *mut u8, usize, Any, u64, u64, u64, Any) -> isize,
}
