//! An endpoint with all that belongs to it, and the side that is read from.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_int},
    io,
    net::IpAddr,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::{self, NonNull, null_mut},
    sync::Once,
    time::Duration,
};

use crate::{
    abi::{self, Any, Av, AvAttr, Cq, CqAttr, CqEntry, CqError, Domain, Endpoint, Fabric, Fid, Info, Region},
    library::{Library, keeping_signals},
};

/// Each peer costs a connection's buffers, so a port that has met more should be replaced.
const PEERS_MAX: usize = 256;
const NAME_BYTES_MAX: usize = 256;
/// Some providers set up connections only when they are polled.
const WAIT_MAX: Duration = Duration::from_millis(1);
const BLIND_WAIT: Duration = Duration::from_micros(50);
/// These run over sockets or inside one host.
const SOFTWARE: [&str; 7] = ["tcp", "net", "sockets", "udp", "shm", "sm2", "lnx"];
/// These are told which interface to use by its IP address.
const BY_ADDRESS: [&str; 2] = ["verbs", "tcp"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Providers {
    Rdma,
    /// Those, or else `tcp`.
    Any,
}

/// Where some exposed bytes can be read.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Window {
    pub provider: String,
    pub endpoint: Vec<u8>,
    pub address: u64,
    pub key: u64,
}

/// It serves one transfer at a time. After a failure it must be dropped, which ends all that it was doing.
pub struct Port {
    pub(crate) library: &'static Library,
    infos: *mut Info,
    fabric: *mut Fabric,
    domain: *mut Domain,
    av: *mut Av,
    cq: *mut Cq,
    pub(crate) endpoint: *mut Endpoint,
    /// Registered for the present transfer.
    region: *mut Region,
    pub(crate) wait_fd: Option<c_int>,
    pub(crate) mr_mode: c_int,
    key_mask: u64,
    pub(crate) message_bytes_max: usize,
    provider: String,
    pub(crate) name: Vec<u8>,
    peers: BTreeMap<Vec<u8>, u64>,
    opened_by: u32,
}

// SAFETY: it has a domain of its own, which any one thread at a time may use.
unsafe impl Send for Port {}

/// # Safety
/// `object` is open.
unsafe fn ops_of<'a, T>(object: *mut T) -> &'a abi::FidOps {
    // SAFETY: every object begins with a `Fid`.
    unsafe { &*(*object.cast::<Fid>()).ops }
}

/// # Safety
/// `object` is open or null.
unsafe fn close<T>(object: &mut *mut T) {
    if let Some(object) = NonNull::new(std::mem::replace(object, null_mut())) {
        // SAFETY: it is open, and its one pointer has been cleared.
        unsafe { (ops_of(object.as_ptr()).close)(object.as_ptr().cast()) };
    }
}

fn core_of(provider: &str) -> &str {
    provider.split(';').next().unwrap_or(provider)
}

impl Port {
    /// On the interface that has the address `ip`, for providers that go by such addresses.
    pub fn open(ip: IpAddr, providers: Providers) -> io::Result<Self> {
        Self::open_for(abi::RMA | abi::READ | abi::REMOTE_READ, ip, providers)
    }

    pub(crate) fn open_for(abilities: u64, ip: IpAddr, providers: Providers) -> io::Result<Self> {
        let wanted = if abilities & abi::MSG == 0 { "remote reads" } else { "messages" };
        let (library, node) = (Library::get()?, CString::new(ip.to_string())?);
        let is_rdma = |core: &str| !SOFTWARE.contains(&core);
        let mut failure = io::Error::other(match providers {
            Providers::Rdma => "libfabric has no RDMA provider here".to_owned(),
            Providers::Any => format!("libfabric has no provider with {wanted} on {ip}"),
        });
        type Accepts<'a> = &'a dyn Fn(&str) -> bool;
        let tries: [(_, Accepts); 3] = [
            (Some(&*node), &|core| is_rdma(core) && BY_ADDRESS.contains(&core)),
            // A store on loopback must not be open to the fabric.
            (None, &|core| is_rdma(core) && !BY_ADDRESS.contains(&core) && !ip.is_loopback()),
            (Some(&*node), &|core| core == "tcp" && providers == Providers::Any),
        ];
        for (node, is_fit) in tries {
            let mut port = Self::unopened(library);
            match port.find(abilities, node, is_fit).map(|info| port.connect(info)) {
                Some(Ok(())) => return Ok(port),
                Some(Err(cause)) => failure = cause,
                None => {}
            }
        }
        Err(failure)
    }

    fn unopened(library: &'static Library) -> Self {
        Self {
            library,
            infos: null_mut(),
            fabric: null_mut(),
            domain: null_mut(),
            av: null_mut(),
            cq: null_mut(),
            endpoint: null_mut(),
            region: null_mut(),
            wait_fd: None,
            mr_mode: 0,
            key_mask: 0,
            message_bytes_max: 0,
            provider: String::new(),
            name: Vec::new(),
            peers: BTreeMap::new(),
            opened_by: std::process::id(),
        }
    }

    /// The first interface whose core provider `is_fit`.
    fn find(
        &mut self,
        abilities: u64,
        node: Option<&CStr>,
        is_fit: &dyn Fn(&str) -> bool,
    ) -> Option<NonNull<Info>> {
        static PROVIDERS_LOADED: Once = Once::new();
        // SAFETY: the library allocates the hints with all their parts, and the list lives until this port's drop.
        unsafe {
            let hints = (self.library.copy_info)(ptr::null()).as_mut()?;
            (hints.caps, hints.mode) = (abilities | abi::REMOTE_COMM, abi::CONTEXT | abi::CONTEXT2);
            (*hints.endpoint).kind = abi::EP_RDM;
            (*hints.domain).threading = abi::THREAD_DOMAIN;
            (*hints.domain).mr_mode =
                abi::MR_LOCAL | abi::MR_VIRT_ADDR | abi::MR_ALLOCATED | abi::MR_PROV_KEY | abi::MR_ENDPOINT;
            let (node, flags) =
                node.map_or((ptr::null(), 0), |node| (node.as_ptr(), abi::SOURCE | abi::NUMERIC_HOST));
            let (mut ask, mut first) = (
                || (self.library.get_info)(abi::VERSION, node, ptr::null(), flags, hints, &mut self.infos),
                None,
            );
            PROVIDERS_LOADED.call_once(|| first = Some(keeping_signals(&mut ask)));
            first.unwrap_or_else(ask);
            (self.library.free_info)(hints);
            let mut all =
                std::iter::successors(NonNull::new(self.infos), |info| NonNull::new(info.as_ref().next));
            all.find(|info| {
                self.provider =
                    CStr::from_ptr((*info.as_ref().fabric).provider).to_string_lossy().into_owned();
                is_fit(core_of(&self.provider)) && (*info.as_ref().domain).key_bytes <= size_of::<u64>()
            })
        }
    }

    fn connect(&mut self, info: NonNull<Info>) -> io::Result<()> {
        let (library, info) = (self.library, info.as_ptr());
        // SAFETY: `info` is one of this port's, each object is used only once it is open, and each pointer that a call
        // is given is to a live value of the type that it wants.
        unsafe {
            (self.mr_mode, self.message_bytes_max) =
                ((*(*info).domain).mr_mode, (*(*info).endpoint).message_bytes_max);
            self.key_mask = u64::MAX >> (64 - 8 * (*(*info).domain).key_bytes.max(1));
            library
                .check("open its fabric", (library.fabric)((*info).fabric, &mut self.fabric, null_mut()))?;
            let status = ((*(*self.fabric).own).domain)(self.fabric, info, &mut self.domain, null_mut());
            library.check("open its domain", status)?;
            let (ops, mut attr) =
                (&*(*self.domain).own.ops, AvAttr { count: PEERS_MAX, ..AvAttr::default() });
            library.check(
                "make an address vector",
                (ops.av)(self.domain, &mut attr, &mut self.av, null_mut()),
            )?;
            let mut open_cq = |wait| {
                let mut attr = CqAttr { format: abi::CQ_FORMAT_MSG, wait, ..CqAttr::default() };
                library.check("make a queue", (ops.cq)(self.domain, &mut attr, &mut self.cq, null_mut()))
            };
            let can_wait =
                open_cq(abi::WAIT_FD).map(|()| true).or_else(|_| open_cq(abi::WAIT_NONE).map(|()| false))?;
            library.check(
                "open an endpoint",
                (ops.endpoint)(self.domain, info, &mut self.endpoint, null_mut()),
            )?;
            let (endpoint, ops) = (self.endpoint.cast(), ops_of(self.endpoint));
            library.check("bind its addresses", (ops.bind)(endpoint, self.av.cast(), 0))?;
            library
                .check("bind its queue", (ops.bind)(endpoint, self.cq.cast(), abi::TRANSMIT | abi::RECV))?;
            library.check("enable its endpoint", (ops.control)(endpoint, abi::ENABLE, null_mut()))?;
            let mut fd: c_int = -1;
            let has_fd = can_wait
                && (ops_of(self.cq).control)(self.cq.cast(), abi::GET_WAIT, (&raw mut fd).cast()) == 0;
            self.wait_fd = has_fd.then_some(fd);
            let (mut name, mut len) = ([0; NAME_BYTES_MAX], NAME_BYTES_MAX);
            let status =
                ((*(*self.endpoint).own.connections).name)(self.endpoint, name.as_mut_ptr(), &mut len);
            library.check("name its endpoint", status)?;
            self.name = name[..len].to_vec();
        }
        Ok(())
    }

    /// As libfabric names it, such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// The provider and the library's version.
    pub fn describe(&self) -> String {
        format!(
            "{} of libfabric {}.{}",
            self.provider,
            self.library.version >> 16,
            self.library.version & 0xffff
        )
    }

    pub fn is_worn_out(&self) -> bool {
        self.peers.len() >= PEERS_MAX
    }

    pub(crate) fn peer(&mut self, endpoint: &[u8]) -> io::Result<u64> {
        if let Some(&known) = self.peers.get(endpoint) {
            return Ok(known);
        }
        let (mut name, mut peer) = (endpoint.to_vec(), 0);
        // The library takes as many bytes as its own addresses have.
        name.resize(NAME_BYTES_MAX, 0);
        // SAFETY: the vector is open, and the name is as long as any.
        if unsafe { ((*(*self.av).own).insert)(self.av, name.as_ptr(), 1, &mut peer, 0, null_mut()) } != 1 {
            return Err(io::Error::other("libfabric cannot use the peer's address"));
        }
        self.peers.insert(endpoint.to_vec(), peer);
        Ok(peer)
    }

    /// # Safety
    /// The bytes stay mapped until [`Self::withdraw`] or the drop.
    pub(crate) unsafe fn register(&mut self, bytes: NonNull<[u8]>, access: u64, key: u64) -> io::Result<()> {
        self.withdraw();
        let (library, start, key) = (self.library, bytes.cast().as_ptr(), key & self.key_mask);
        // SAFETY: the domain and the endpoint are open, and the region is used only once it is.
        unsafe {
            let register = (*(*self.domain).own.regions).register;
            let status =
                register(self.domain, start, bytes.len(), access, 0, key, 0, &mut self.region, null_mut());
            library.check("register memory (see `ulimit -l`)", status)?;
            if self.mr_mode & abi::MR_ENDPOINT != 0 {
                let (region, ops) = (self.region.cast(), ops_of(self.region));
                library.check("bind memory", (ops.bind)(region, self.endpoint.cast(), 0))?;
                library.check("enable memory", (ops.control)(region, abi::ENABLE, null_mut()))?;
            }
        }
        Ok(())
    }

    /// Lets whoever knows the window read the bytes, while [`Self::wait`] is called. `key` is random, and counts unless
    /// the provider chooses its own.
    ///
    /// # Safety
    /// The bytes stay mapped until the reader has them all and [`Self::withdraw`] has been called, or until the drop.
    pub unsafe fn expose(&mut self, bytes: NonNull<[u8]>, key: u64) -> io::Result<Window> {
        // SAFETY: the caller keeps the bytes mapped, and the region is open once it is registered.
        let key = unsafe { self.register(bytes, abi::REMOTE_READ, key).map(|()| (*self.region).own.key)? };
        let address = if self.mr_mode & abi::MR_VIRT_ADDR == 0 { 0 } else { bytes.addr().get() as u64 };
        Ok(Window { provider: self.provider.clone(), endpoint: self.name.clone(), address, key })
    }

    pub fn withdraw(&mut self) {
        // SAFETY: it is open or null.
        unsafe { close(&mut self.region) }
    }

    /// Of the registered bytes, if there are any.
    pub(crate) fn descriptor(&self) -> Any {
        // SAFETY: it is open or null.
        unsafe { self.region.as_ref() }.map_or(null_mut(), |region| region.own.descriptor)
    }

    /// Lets the provider work. Returns how many operations have ended, and if that is one that failed, its error code.
    pub(crate) fn completions(&mut self, ended: &mut [CqEntry]) -> io::Result<(usize, Option<c_int>)> {
        // SAFETY: the queue is open.
        let (ops, mut error) = (unsafe { &*(*self.cq).own }, CqError::default());
        // SAFETY: the queue's entries are of this type, and there is room for so many.
        let status = unsafe { (ops.read)(self.cq, ended.as_mut_ptr(), ended.len()) };
        match -status as c_int {
            ..=0 => Ok((status as usize, None)),
            libc::EAGAIN => Ok((0, None)),
            abi::ERROR_AVAILABLE => {
                // SAFETY: the entry is as large as any version's.
                unsafe { (ops.read_error)(self.cq, &mut error, 0) };
                ended[0] = error.entry;
                Ok((1, Some(error.code.abs().max(1))))
            }
            _ => self.library.check("look at its queue", status).map(|()| (0, None)),
        }
    }

    /// The same for reads. Returns the address of the context of one that has ended.
    pub(crate) fn progress(&mut self) -> io::Result<Option<usize>> {
        let mut ended = [CqEntry::default()];
        let (count, failure) = self.completions(&mut ended)?;
        self.library.check("read from the peer", -failure.unwrap_or(0))?;
        Ok((count > 0).then_some(ended[0].context))
    }

    /// Whether the provider has no work, and will tell of more through `wait_fd`.
    pub(crate) fn may_sleep(&mut self) -> bool {
        let mut queue = self.cq.cast();
        // SAFETY: the fabric and the queue are open.
        unsafe { ((*(*self.fabric).own).try_wait)(self.fabric, &mut queue, 1) == 0 }
    }

    /// Sleeps for a moment, or until there is work or `socket` can be read. True in that last case.
    pub(crate) fn sleep(&mut self, socket: BorrowedFd) -> bool {
        let time = match self.wait_fd.map(|_| self.may_sleep()) {
            None => BLIND_WAIT,
            Some(true) => WAIT_MAX,
            Some(false) => Duration::ZERO,
        };
        let mut fds = [socket.as_raw_fd(), self.wait_fd.unwrap_or(-1)].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        let time = libc::timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
        // SAFETY: the call is given two entries and a time that outlive it.
        unsafe { libc::ppoll(fds.as_mut_ptr(), 2, &time, ptr::null()) };
        fds[0].revents != 0
    }

    /// Serves readers for a moment. True if `socket` can be read.
    pub fn wait(&mut self, socket: BorrowedFd) -> io::Result<bool> {
        self.progress().map(|_| self.sleep(socket))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // A forked child would shut its parent's connections down.
        if self.opened_by != std::process::id() {
            return;
        }
        // SAFETY: each is open or null, and goes before what it was made from.
        unsafe {
            if self.mr_mode & abi::MR_ENDPOINT != 0 {
                close(&mut self.region);
            }
            close(&mut self.endpoint);
            close(&mut self.region);
            close(&mut self.cq);
            close(&mut self.av);
            close(&mut self.domain);
            close(&mut self.fabric);
            (self.library.free_info)(self.infos);
        }
    }
}
