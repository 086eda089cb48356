//! Starting a server: take a seat on this node, adopt the log there or make a new one, and post a card.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::JoinHandle,
};

use millpond_log::{Files, Folder, Ledger, Pool, Seat, page_bytes, random_id};
use millpond_model::{BufferId, Error, ErrorKind, Result, ServerId, error, units::format_bytes};
use millpond_net::Listener;
use millpond_protocol::{
    journal::Contents,
    node::{Buffer, Config, Node},
};
use millpond_transfer::Dialler;
use mio::{Poll, Waker};
use rustix::thread::CpuSet;

use crate::{
    Site, contact,
    event_loop::{EventLoop, Parts, WAKER},
    jobs::Storage,
    leftovers,
    lender::{Call, Caller},
    logbook::{Logbook, Scribe},
    secret,
    tables::shelves_in,
};

/// For tables, unless the user gives less.
const TABLE_BYTES_MIN: u64 = 8 << 20;

#[derive(Clone, Copy)]
pub struct Launch {
    pub slot: u32,
    pub embedded: bool,
    pub standby: bool,
    /// How many servers share this host's default memory and spill.
    pub among: u32,
}

/// What other threads can see of a server.
#[derive(Default)]
pub(crate) struct Signs {
    pub rooted: AtomicBool,
    pub leaving: AtomicBool,
    pub ending: AtomicBool,
}

/// A running server. Dropping this leaves it running.
pub struct Server {
    pub id: ServerId,
    thread: JoinHandle<()>,
    signs: Arc<Signs>,
    control: Control,
    result: mpsc::Receiver<Result<()>>,
}

#[derive(Clone)]
pub struct Control(Caller);

impl Control {
    /// Has the server hand over or drain what it holds, and stop. An embedded one first waits for its keepers.
    pub fn leave(&self) {
        self.0.call(Call::Leave);
    }
}

impl Server {
    /// Returns once it takes connections, or with `None` if another server has the slot.
    pub fn start(site: &Site, launch: Launch) -> Result<Option<Self>> {
        let known = site.local_roll()?.slots.into_iter().find(|slot| slot.number == launch.slot);
        let folder = known
            .map_or_else(|| Folder::create(&site.default_folder(launch.slot)), |slot| Ok(slot.folder))?;
        let id = ServerId(random_id());
        let Some(seat) = folder.take_seat(id)? else { return Ok(None) };
        let mut is_new = !folder.has_ledger();
        let scribe = Scribe::start(site.directory.clone(), site.log_path(launch.slot));
        let how = if launch.embedded { "embedded in" } else { "as" };
        let (version, pid, host) = (env!("CARGO_PKG_VERSION"), std::process::id(), millpond_log::host_name());
        scribe
            .logbook
            .note(format_args!("server {id} of Millpond {version} starts {how} process {pid} on {host}"));
        let prepared = prepare(site, launch, id, &seat, &scribe.logbook, &mut is_new);
        match prepared.inspect_err(|error| scribe.logbook.note_trouble(format_args!("cannot start: {error}")))
        {
            Ok(assemble) => Self::run(id, assemble(seat, scribe)).map(Some),
            Err(error) if is_new => seat.remove_folder().and(Err(error)),
            Err(error) => Err(error),
        }
    }

    fn run(id: ServerId, parts: Parts) -> Result<Self> {
        let (signs, (report, result)) = (Arc::new(Signs::default()), mpsc::channel());
        let (own_signs, control) = (signs.clone(), Control(parts.storage.caller.clone()));
        let thread = millpond_log::spawn("millpond-server", parts.storage.pace(), move || {
            unbind_from_core();
            match EventLoop::new(parts, own_signs) {
                Ok(event_loop) => drop((report.send(Ok(())), report.send(event_loop.run()))),
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let server = Self { id, thread, signs, control, result };
        server.next_result()?;
        Ok(server)
    }

    fn next_result(&self) -> Result<()> {
        self.result
            .recv()
            .unwrap_or_else(|_| Err(error!(Unavailable, "the server stopped on an internal error")))
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Whether it has been a member of the store's cluster, or stood by for it.
    pub fn has_joined(&self) -> bool {
        self.signs.rooted.load(Ordering::Acquire)
    }

    pub fn is_leaving(&self) -> bool {
        self.signs.leaving.load(Ordering::Acquire)
    }

    /// False from the moment that it takes no more clients.
    pub fn is_running(&self) -> bool {
        !self.signs.ending.load(Ordering::Acquire) && !self.thread.is_finished()
    }

    /// Waits until it has stopped. An error means that it could not join, or left its buffer undrained.
    pub fn wait(self) -> Result<()> {
        let result = self.next_result();
        let _ = self.thread.join();
        result
    }
}

/// A launcher binds a rank to a core, and threads inherit that. The node's server must not be one rank's
/// burden. The kernel still holds it to the job's cores.
fn unbind_from_core() {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &all);
}

/// Does all that can fail. `is_new` tells whether the folder then holds nothing of an earlier server's.
fn prepare(
    site: &Site,
    launch: Launch,
    id: ServerId,
    seat: &Seat,
    logbook: &Logbook,
    is_new: &mut bool,
) -> Result<impl FnOnce(Seat, Scribe) -> Parts + use<>> {
    let (settings, directory) = (&site.settings, &site.directory);
    let key = secret::key(&secret::read(directory.root(), true)?);
    let address = millpond_net::listen_addresses(
        settings.listen.as_ref(),
        millpond_net::spans_hosts(|name| std::env::var(name).ok()),
    );
    let (network, address) = match address.and_then(|address| Listener::bind_tcp(address, &key)) {
        Ok(bound) => Some(bound).unzip(),
        // One node's job needs no network, not even loopback.
        Err(_) if settings.listen.is_none() => (None, None),
        Err(error) => return Err(error),
    };
    let dialler = Dialler::new(key, settings.failure_timeout(), settings.transport);
    let provider = address
        .ok_or_else(|| "it has no network".to_owned())
        .and_then(|own| dialler.ports.warm(own.ips()[0]));
    let spill_bytes = millpond_log::spill_bytes(settings.spill, &site.spill_dir, launch.among)?;
    let adopted = adopt(site, seat, directory.journal()?.contents(), logbook)?;
    *is_new = adopted.is_none();
    let (buffer, ledger, pool) = adopted.map_or_else(|| create(site, seat, launch), Ok)?;

    let failed = |cause| Error::io("cannot start the server", cause);
    let poll = Poll::new().map_err(failed)?;
    let (caller, calls) = Caller::new(Waker::new(poll.registry(), WAKER).map_err(failed)?);
    let card = site.card(launch, id, buffer.id(), seat.folder(), address);
    directory.post_card(&card)?;
    settings.contact.iter().try_for_each(|path| contact::publish(site, path))?;
    let (timeout, failure_timeout) = (settings.timeout(), settings.failure_timeout());
    let (memory_bytes, copies, placement) =
        (pool.capacity() + ledger.reserve_bytes(), settings.copies, settings.placement);
    let table_bytes = match settings.table_memory {
        Some(size) => millpond_log::own_pool_bytes(Some(size)),
        None => (memory_bytes / 4).max(TABLE_BYTES_MIN),
    };
    logbook.note(format_args!(
        "{} the buffer {}, of {}, and may spill {}",
        if *is_new { "has made" } else { "has taken over" },
        seat.folder().path().display(),
        format_bytes(memory_bytes),
        format_bytes(spill_bytes),
    ));
    let listening = address.map_or("no address".to_owned(), |address| address.to_string());
    logbook.note(format_args!("listens on {listening}, and uses {}", dialler.ports.describe(&provider)));
    let storage = Storage {
        shelves: shelves_in(
            seat.folder(),
            (spill_bytes > 0).then(|| site.spill_dir.clone()),
            directory.overflow_dir(buffer.id()),
            table_bytes,
        ),
        snapshots: Default::default(),
        files: Files::new(seat.folder(), directory.overflow_dir(buffer.id()), Some(site.spill_dir.clone())),
        site: site.clone(),
        card: card.clone(),
        pool,
        dialler,
        provider,
        caller,
        logbook: logbook.clone(),
        bytes_written: 0.into(),
        epoch: Mutex::default(),
        heartbeat: Mutex::default(),
    };
    let node = Node::new(
        Config {
            card,
            memory_bytes,
            spill_bytes,
            copies,
            placement,
            fan_in: settings.fan_in(),
            outline_above_ranks: 16,
            timeout,
            failure_timeout,
        },
        buffer,
    );
    Ok(move |seat, scribe| Parts { seat, scribe, node, ledger, storage, network, poll, calls })
}

/// The folder's log, if the journal marks its cluster. Any other is moved out of the way.
fn adopt(
    site: &Site,
    seat: &Seat,
    contents: &Contents,
    logbook: &Logbook,
) -> Result<Option<(Buffer, Ledger, Pool)>> {
    let log = Ledger::open(seat)
        .and_then(|log| log.map(|(ledger, frames)| Ok((Buffer::replay(&frames)?, ledger))).transpose());
    match log {
        Ok(None) => {}
        Ok(Some((buffer, ledger))) if buffer.is_marked_in(contents) || buffer.cluster().is_none() => {
            return Ok(Some((buffer, ledger, Pool::open(seat.folder())?)));
        }
        // No later try could read it, and the job can go on from the directory.
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            logbook.warn(error.advise("going on without the steps that had not drained"));
            seat.set_aside()?;
        }
        Err(error) if contents.mark.is_some() => {
            let way_out = "`millpond clean --force` gives up what it holds, and goes on from the directory";
            return Err(error
                .context(format_args!("cannot take over the buffer in {}", seat.folder().path().display()))
                .advise(way_out));
        }
        Ok(Some(_)) | Err(_) => drop(seat.set_aside()?),
    }
    let (root, marked) = (site.directory.root(), contents.mark.as_ref().map(|mark| mark.cluster));
    leftovers::remove_orphaned_spills(root, &site.settings)?;
    for leftover in leftovers::find(root, &site.settings, contents)? {
        if leftover.in_use || (marked.is_some() && leftover.cluster == marked) {
            continue;
        }
        if leftover.may_hold_data() {
            logbook.warn(format_args!(
                "{} holds {} that an earlier run left and that is not part of {} as it is now; \
                 `millpond clean --force` frees it",
                leftover.path.display(),
                leftover.describe(),
                root.display()
            ));
        } else if leftover.buffer.is_some() {
            leftover.remove(Some(&site.directory))?;
        }
    }
    Ok(None)
}

fn create(site: &Site, seat: &Seat, launch: Launch) -> Result<(Buffer, Ledger, Pool)> {
    let memory_bytes = millpond_log::memory_bytes(site.settings.memory, site.memory_dir(), launch.among)?;
    let reserve_bytes = (memory_bytes / 16).clamp(128 << 10, 8 << 20).next_multiple_of(page_bytes());
    let pool = Pool::create(seat, memory_bytes.saturating_sub(reserve_bytes))?;
    let grown_bytes = if site.settings.memory.is_some() { pool.capacity() } else { 0 };
    pool.grow((0..grown_bytes).into())?;
    let buffer = Buffer::new(BufferId(random_id()), pool.capacity(), grown_bytes);
    let ledger = Ledger::create(seat, reserve_bytes, &buffer.snapshot())?;
    Ok((buffer, ledger, pool))
}
