//! Whether to use libfabric, and the ports that are kept for the next transfer.

use std::{
    net::IpAddr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use millpond_fabric::{Port, Providers, has_rdma_device};
use millpond_model::{Result, Transport, error};

const IDLE_MAX: usize = 8;
/// After a failure that TCP did not share, the fabric is left alone for so long.
const REST: Duration = Duration::from_secs(30);

pub struct Ports {
    /// Or why none is ever opened.
    providers: Result<Providers, &'static str>,
    state: Mutex<State>,
    bytes_read: AtomicU64,
    calls_heard: AtomicU64,
}

#[derive(Default)]
struct State {
    /// The last used come last.
    idle: Vec<(IpAddr, Port)>,
    failure: Option<(Instant, String)>,
    /// When an endpoint for messages last failed to open. Remote reads may work all the same.
    messages_failed_at: Option<Instant>,
}

/// `transport=fabric` is an error where libfabric cannot work, while `auto` goes on without it.
pub fn check_transport(transport: Option<Transport>) -> Result<()> {
    if transport != Some(Transport::Fabric) {
        return Ok(());
    }
    millpond_fabric::load().map_err(|cause| {
        error!(Invalid, "transport=fabric cannot be used: {cause}; install it, or use auto or tcp")
    })
}

impl Ports {
    pub fn new(transport: Option<Transport>) -> Self {
        let providers = match transport.unwrap_or_default() {
            Transport::Fabric => Ok(Providers::Any),
            Transport::Auto if has_rdma_device() => Ok(Providers::Rdma),
            Transport::Auto => Err("this node has no RDMA device"),
            Transport::Tcp => Err("the setting says so"),
        };
        Self { providers, state: Mutex::default(), bytes_read: 0.into(), calls_heard: 0.into() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_wanted(&self) -> bool {
        self.providers.is_ok()
    }

    /// A port on the interface with this address, or why there is none.
    pub(crate) fn take(&self, ip: IpAddr) -> Result<Port, String> {
        let (providers, mut state) = (self.providers?, self.state());
        if let Some((_, cause)) = state.failure.as_ref().filter(|(at, _)| at.elapsed() < REST) {
            return Err(cause.clone());
        }
        let kept = state.idle.iter().rposition(|(own, _)| *own == ip).map(|at| state.idle.remove(at).1);
        drop(state);
        let open = || Port::open(ip, providers).map_err(|cause| cause.to_string());
        kept.map_or_else(open, Ok).inspect_err(|cause| self.note_failure(cause.clone()))
    }

    /// Has `open` make an endpoint for messages, unless none is wanted or that has just failed.
    pub(crate) fn open_for_messages<T, E>(&self, open: impl FnOnce(Providers) -> Result<T, E>) -> Option<T> {
        let is_resting = self.state().messages_failed_at.is_some_and(|at| at.elapsed() < REST);
        let providers = self.providers.ok().filter(|_| !is_resting)?;
        open(providers).inspect_err(|_| self.state().messages_failed_at = Some(Instant::now())).ok()
    }

    pub(crate) fn keep(&self, ip: IpAddr, port: Port) {
        let mut state = self.state();
        if !port.is_worn_out() && state.idle.len() < IDLE_MAX {
            state.idle.push((ip, port));
        }
    }

    pub(crate) fn note_failure(&self, cause: String) {
        self.state().failure = Some((Instant::now(), cause));
    }

    pub(crate) fn note_read(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Opens a first port, which can take a second. Returns what [`Self::describe`] needs.
    pub fn warm(&self, ip: IpAddr) -> Result<String, String> {
        let port = self.take(ip)?;
        let provider = port.describe();
        self.keep(ip, port);
        Ok(provider)
    }

    /// How bytes travel just now.
    pub fn describe(&self, warmed: &Result<String, String>) -> String {
        let failure = self.state().failure.clone().filter(|(at, _)| at.elapsed() < REST);
        match failure.as_ref().map_or(warmed.as_ref(), |(_, cause)| Err(cause)) {
            Ok(provider) => format!("fabric, by {provider}"),
            Err(cause) => format!("tcp, because {cause}"),
        }
    }

    pub fn note_call(&self) {
        self.calls_heard.fetch_add(1, Ordering::Relaxed);
    }

    /// How many calls on tables have arrived as libfabric messages.
    pub fn calls_heard(&self) -> u64 {
        self.calls_heard.load(Ordering::Relaxed)
    }

    /// What has arrived by remote reads.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }
}
