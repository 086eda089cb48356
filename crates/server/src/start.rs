//! Starting a server: take the node's seat, win an epoch, and adopt the marked buffer or make a new one.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread::JoinHandle,
    time::Duration,
};

use millpond_archive::Epoch;
use millpond_log::{Folder, Ledger, Pace, Pool, Seat, page_bytes, random_id, warn};
use millpond_model::{BufferId, ErrorKind, Result, ServerId, bail, error, units::format_bytes};
use millpond_protocol::{
    journal::{Change, Contact, Mark},
    node::{Buffer, Config, Node},
};
use rustix::thread::CpuSet;

use crate::{
    Site, Watch,
    event_loop::{EventLoop, Parts},
    heartbeat::Heartbeat,
    jobs::NoSteps,
    leftovers, site,
};

const WATCH_PERIOD: Duration = Duration::from_millis(50);

/// A running server. Dropping this leaves it running.
pub struct Server {
    thread: JoinHandle<()>,
    ending: Arc<AtomicBool>,
    result: mpsc::Receiver<Result<()>>,
}

impl Server {
    /// Returns once it takes clients, or with `None` if another server of this node is there or is coming.
    pub fn start(site: &Site, embedded: bool, cancelled: &dyn Fn() -> bool) -> Result<Option<Self>> {
        let folder = site.folder()?.map_or_else(|| Folder::create(&site.default_folder()), Ok)?;
        let id = ServerId(random_id());
        let Some(seat) = folder.take_seat(id)? else { return Ok(None) };
        let prepared = win_epoch(site, &seat, id, cancelled).and_then(|won| {
            won.map(|(epoch, contact)| prepare(site, &seat, epoch, contact, embedded)).transpose()
        });
        match prepared {
            Ok(Some(parts)) => Self::run(site.clone(), seat, parts).map(Some),
            other => {
                if !folder.has_ledger() {
                    seat.remove_folder()?;
                }
                other.map(|_| None)
            }
        }
    }

    fn run(site: Site, seat: Seat, parts: Parts) -> Result<Self> {
        let (ending, (report, result)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let own_ending = ending.clone();
        let thread = millpond_log::spawn("millpond-server", Pace::Background, move || {
            unbind_from_core();
            match EventLoop::new(site, seat, parts, own_ending) {
                Ok(event_loop) => drop((report.send(Ok(())), report.send(event_loop.run()))),
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let server = Self { thread, ending, result };
        server.next_result()?;
        Ok(server)
    }

    fn next_result(&self) -> Result<()> {
        self.result
            .recv()
            .unwrap_or_else(|_| Err(error!(Unavailable, "the server stopped on an internal error")))
    }

    /// False from the moment that it takes no more clients.
    pub fn is_running(&self) -> bool {
        !self.ending.load(Ordering::Acquire) && !self.thread.is_finished()
    }

    /// Waits until it has stopped. An error means that it left its buffer undrained.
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

fn win_epoch(
    site: &Site,
    seat: &Seat,
    id: ServerId,
    cancelled: &dyn Fn() -> bool,
) -> Result<Option<(Epoch, Contact)>> {
    let newest = site.directory.newest_epoch()?;
    let last = newest.as_ref().and_then(|epoch| epoch.contact.as_ref());
    // A server of this node may have its folder under another `memory_dir`.
    if let Some(last) = last.filter(|last| site.is_local(last))
        && site::own_folder(&last.folder)?.is_some_and(|folder| {
            !folder.same_as(seat.folder()) && (folder.has_ledger() || folder.server().is_some())
        })
    {
        return Ok(None);
    }
    if let Some(remote) = newest.as_ref().and_then(|epoch| site.remote(epoch)) {
        let mut watch = Watch::default();
        let alive = loop {
            match watch.look(site)? {
                Some(alive) => break alive,
                None if cancelled() => return Ok(None),
                None => std::thread::sleep(WATCH_PERIOD),
            }
        };
        if alive
            && site.directory.newest_epoch()?.map(|epoch| epoch.number)
                != newest.as_ref().map(|epoch| epoch.number)
        {
            return Ok(None);
        } else if alive {
            let server = remote.map_or(
                "a server that gives no address".to_owned(),
                |Contact { pid, uid, node, folder, .. }| {
                    format!("process {pid} of user {uid} on node {node}, at {}", folder.display())
                },
            );
            bail!(
                Unavailable,
                "{} is served by {server}, which cannot be reached from here: one user on one node writes a store \
                 at a time; wait for that job to end, or open with mode \"r\" to read what it has drained",
                site.directory.root().display()
            );
        }
    }
    let contact = site.contact(newest.map_or(1, |epoch| epoch.number + 1), id, seat.folder());
    Ok(site.directory.begin_epoch(&contact)?.map(|epoch| (epoch, contact)))
}

fn prepare(site: &Site, seat: &Seat, mut epoch: Epoch, contact: Contact, embedded: bool) -> Result<Parts> {
    let settings = &site.settings;
    let opened = Heartbeat::start(epoch.heart(), settings.failure_timeout()).and_then(|heartbeat| {
        let log = adopt(site, seat, &epoch)?.map_or_else(|| create(site, seat, &mut epoch, &contact), Ok)?;
        Ok((heartbeat, log))
    });
    let (heartbeat, (buffer, ledger, pool)) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            let _ = epoch.end();
            return Err(error);
        }
    };
    let overflow_dir = site.directory.overflow_dir(buffer.id());
    let (timeout, failure_timeout) = (settings.timeout(), settings.failure_timeout());
    let (id, server) = (buffer.id(), contact.server);
    let memory_bytes = pool.capacity() + ledger.reserve_bytes();
    let config = Config { contact, embedded, memory_bytes, timeout, failure_timeout };
    let node = Node::new(config, buffer, epoch.contents().clone(), epoch.take_waiters());
    Ok(Parts { server, buffer: id, node, ledger, pool, overflow_dir, epoch, heartbeat })
}

/// The folder's log, if the journal marks it. Any other is moved out of the way.
fn adopt(site: &Site, seat: &Seat, epoch: &Epoch) -> Result<Option<(Buffer, Ledger, Pool)>> {
    let contents = epoch.contents();
    let log = Ledger::open(seat)
        .and_then(|log| log.map(|(ledger, frames)| Ok((Buffer::replay(&frames)?, ledger))).transpose());
    match log {
        Ok(None) => {}
        Ok(Some((buffer, ledger))) if buffer.is_marked_in(contents) => {
            return Ok(Some((buffer, ledger, Pool::open(seat.folder())?)));
        }
        // No later try could read it, and the job can go on from the directory.
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            warn(error.advise("going on without the steps that had not drained"));
            seat.set_aside()?;
        }
        Err(error) if contents.mark.as_ref().is_some_and(|mark| site.is_local(&mark.contact)) => {
            let way_out = "`millpond clean --force` gives up what it holds, and goes on from the directory";
            return Err(error
                .context(format_args!("cannot take over the buffer in {}", seat.folder().path().display()))
                .advise(way_out));
        }
        Ok(Some(_)) | Err(_) => drop(seat.set_aside()?),
    }
    for leftover in leftovers::find(site.directory.root(), &site.settings, contents)?
        .iter()
        .filter(|leftover| !leftover.in_use)
    {
        if leftover.may_hold_data() {
            warn(format_args!(
                "{} holds {} that an earlier run left and that is not part of {} as it is now; \
                 `millpond clean --force` frees it",
                leftover.path.display(),
                format_bytes(leftover.undrained_bytes),
                site.directory.root().display()
            ));
        } else if leftover.buffer.is_some() {
            leftover.remove(Some(&site.directory))?;
        }
    }
    Ok(None)
}

fn create(site: &Site, seat: &Seat, epoch: &mut Epoch, contact: &Contact) -> Result<(Buffer, Ledger, Pool)> {
    let memory_bytes = millpond_log::memory_bytes(site.settings.memory, site.memory_dir())?;
    let reserve_bytes = (memory_bytes / 16).clamp(128 << 10, 8 << 20).next_multiple_of(page_bytes());
    let pool = Pool::create(seat, memory_bytes.saturating_sub(reserve_bytes))?;
    let grown_bytes = if site.settings.memory.is_some() { pool.capacity() } else { 0 };
    pool.grow((0..grown_bytes).into())?;
    let buffer = Buffer::new(BufferId(random_id()), pool.capacity(), grown_bytes, epoch.contents());
    let ledger = Ledger::create(seat, reserve_bytes, &buffer.snapshot())?;
    let superseded = epoch.contents().mark.as_ref().map(|mark| mark.buffer);
    let mark = Mark { buffer: buffer.id(), contact: contact.clone() };
    if let Err(error) = epoch.commit(&[Change::Mark(Some(mark))], &mut NoSteps) {
        seat.discard_log()?;
        return Err(error);
    }
    // That buffer can never be adopted now, and nothing else can read its overflow.
    if let Some(superseded) = superseded {
        site.directory.remove_overflow(superseded).unwrap_or_else(warn);
    }
    Ok((buffer, ledger, pool))
}
