//! Chooses a server for a client, and embeds one when the client needs it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use millpond_archive::Directory;
use millpond_client::{Located, Locator, Wish};
use millpond_log::{Folder, lock};
use millpond_model::{BufferId, Result, ServerId, Transport, bail};
use millpond_net::Key;
use millpond_protocol::journal::Card;
use millpond_server::{Launch, Roll, Server, Site, Slot};

const REAP_PERIOD: Duration = Duration::from_millis(2);
const REDIAL_PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Host {
    pub site: Site,
    pub may_start: bool,
    /// Spread clients over this node's servers, and over other nodes'.
    spread: [u64; 2],
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Those that this store has started.
    servers: Vec<Server>,
    /// Since when, and whether it is alive.
    shunned: BTreeMap<ServerId, (Instant, bool)>,
    /// Since when none of the servers that it waits for has answered.
    unanswered_since: Option<Instant>,
}

impl Host {
    pub fn new(site: Site, rank: Option<u32>) -> Self {
        let spread = rank.map_or([0, millpond_log::random_id()], |rank| [rank.into(); 2]);
        Self { site, may_start: true, spread, state: Arc::default() }
    }

    /// For a program that does not know of Millpond, and may end or exec at any moment.
    pub fn without_servers(self) -> Self {
        Self { may_start: false, ..self }
    }

    /// `None` if this node cannot see it, and has only the store's contact.
    pub fn seen_directory(&self) -> Option<&Directory> {
        (!self.site.is_afar()).then_some(&self.site.directory)
    }

    /// An error if the store was removed or replaced.
    pub fn check_store(&self) -> Result<()> {
        self.seen_directory().map_or(Ok(()), Directory::check_current)
    }

    /// Of the servers that run or may run.
    pub fn cards(&self) -> Result<Vec<Card>> {
        self.seen_directory().map_or_else(|| Ok(self.site.roll()?.foreign), Directory::cards)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Servers that were started only for their logs need not wait for a client of their own.
    pub fn dismiss(&self) {
        self.state().servers.iter().for_each(|server| server.control().leave());
    }

    /// Waits for servers that are stopping. One that other processes still use goes on until this one exits.
    pub fn reap(&self, patiently: bool) {
        // One that has yet to find its cluster may go on looking for all of `failure_timeout`.
        let patiently = patiently && self.state().servers.iter().any(Server::has_joined);
        while patiently
            && self.state().servers.iter().any(|server| server.is_running() && server.is_leaving())
        {
            std::thread::sleep(REAP_PERIOD);
        }
        let stopping: Vec<_> = self.state().servers.extract_if(.., |server| !server.is_running()).collect();
        // Their clients have been told why they stopped.
        stopping.into_iter().for_each(|server| drop(server.wait()));
    }

    /// Whether servers that have ended left a buffer on this node.
    pub fn has_leftover(&self) -> Result<bool> {
        let roll = self.site.local_roll()?;
        Ok(!roll.slots.is_empty() && !roll.has_local_server() && !roll.has_keeper())
    }

    /// Starts a server for each of these slots, or for the first if there is none.
    fn start<'a>(&self, slots: impl Iterator<Item = &'a Slot>) -> Result<Located> {
        if !self.may_start {
            bail!(
                Unavailable,
                "the servers of {} are lost; `millpond recover` brings back what they held",
                self.describe()
            );
        }
        let ended: Vec<_> = self.state().servers.extract_if(.., |server| !server.is_running()).collect();
        for server in ended {
            // One that could not join may have ended before it could say why.
            let is_news = !server.has_joined() && !self.state().shunned.contains_key(&server.id);
            server.wait().or_else(|error| if is_news { Err(error) } else { Ok(()) })?;
        }
        let mut numbers: Vec<_> = slots.map(|slot| slot.number).collect();
        if numbers.is_empty() {
            let taken = self.site.local_roll()?.slots;
            let is_free =
                |&number: &u32| !taken.iter().any(|slot| slot.number == number && slot.is_standing_by());
            numbers.extend((0..).find(is_free));
        }
        for slot in numbers {
            let server =
                Server::start(&self.site, Launch { slot, embedded: true, standby: false, among: 1 })?;
            self.state().servers.extend(server);
        }
        Ok(Located::Soon)
    }

    /// The servers that a client could try, in order.
    fn candidates(&self, roll: &Roll, wish: Wish) -> Vec<(ServerId, Located)> {
        let over_tcp = wish.bound || self.site.settings.transport.unwrap_or_default() != Transport::Auto;
        let is_home = |slot: &Slot| wish.home.is_some_and(|home| home.same_as(&slot.folder));
        let way_to = |slot: &Slot| {
            let card = slot.card.as_ref().filter(|card| Some(card.server) == slot.server);
            let located = match card.map(|card| card.address) {
                _ if is_home(slot) || !over_tcp => Located::Local(slot.folder.clone()),
                Some(Some(address)) => Located::Near(slot.server?, address),
                Some(None) => Located::Local(slot.folder.clone()),
                None => Located::Soon,
            };
            Some((slot.server?, located))
        };
        let mut local: Vec<_> =
            roll.slots.iter().filter(|slot| !slot.is_standing_by()).filter_map(way_to).collect();
        // A new writer brings a server to its node, unless the user has started some for it.
        let takes_any = !wish.start || wish.bound || self.site.is_afar();
        let foreign = roll.foreign.iter().filter(|card| !card.standby && (!card.embedded || takes_any));
        let mut foreign: Vec<_> = foreign
            .filter_map(|card| Some((card.server, Located::Remote(card.server, self.site.address_of(card)?))))
            .collect();
        for (servers, spread) in [&mut local, &mut foreign].into_iter().zip(self.spread) {
            let first = spread as usize % servers.len().max(1);
            servers.rotate_left(first);
        }
        local.extend(foreign);
        local
    }

    /// The way to this very server, for calls on its tables.
    pub fn direct_way(&self, card: &Card) -> Located {
        let over_tcp =
            card.address.is_some() && self.site.settings.transport.unwrap_or_default() != Transport::Auto;
        let is_near = self.site.is_local(card) && !over_tcp && !self.site.is_afar();
        match is_near.then(|| Folder::open(&card.folder).ok().flatten()).flatten() {
            Some(folder) => Located::Local(folder),
            None => self
                .site
                .address_of(card)
                .map_or(Located::Nowhere, |address| Located::Remote(card.server, address)),
        }
    }

    pub fn is_shunned(&self, server: ServerId) -> bool {
        self.state().shunned.contains_key(&server)
    }

    /// None of the staging servers answers. A client that has had one gives them time to restart, since a server of
    /// its own would give up their buffers.
    fn redial(&self, roll: &Roll, wish: Wish) -> Result<Located> {
        let (candidates, mut state) = (self.candidates(roll, wish), self.state());
        if !wish.attached {
            state.shunned.clear();
        } else if state.unanswered_since.get_or_insert_with(Instant::now).elapsed() / 2
            < self.site.settings.failure_timeout()
        {
            let rest =
                |server: &ServerId| state.shunned.get(server).map_or(Duration::MAX, |shun| shun.0.elapsed());
            let due = candidates.into_iter().filter(|(server, _)| rest(server) > REDIAL_PERIOD);
            return Ok(due
                .max_by_key(|(server, _)| rest(server))
                .map_or(Located::Soon, |(_, located)| located));
        }
        let tried = |card: &Card| match (self.site.address_of(card), card.address) {
            (Some(address), _) => format!("{address} (node {})", card.name()),
            (None, _) => {
                format!("node {}, which listens on no other host's network; set listen there", card.name())
            }
        };
        let tried: Vec<_> = roll.foreign.iter().map(tried).collect();
        bail!(Unavailable, "no server of {} answers; tried {}", self.describe(), tried.join(" and "))
    }
}

impl Locator for Host {
    fn locate(&self, wish: Wish) -> Result<Located> {
        let limit = self.site.settings.failure_timeout();
        self.state().shunned.retain(|_, (since, _)| since.elapsed() / 4 < limit);
        let shunned = self.state().shunned.clone();
        if let Some(home) =
            wish.home.filter(|home| home.server().is_some_and(|server| !shunned.contains_key(&server)))
        {
            return Ok(Located::Local(home.clone()));
        }
        if wish.start {
            // Servers are found through the directory, where another store may have taken this one's place.
            self.check_store()?;
        }
        let mut roll = self.site.local_roll()?;
        if self.candidates(&roll, wish).iter().all(|(server, _)| shunned.contains_key(server)) {
            roll = self.site.roll()?;
        }
        let vacant = || roll.slots.iter().filter(|slot| slot.server.is_none());
        let was_embedded = |slot: &&Slot| slot.card.as_ref().is_some_and(|card| card.embedded);
        // Writers take over from one of their own kind. From a server that the user started, only if it was the last.
        let home = vacant().find(|slot| wish.home.is_some_and(|home| home.same_as(&slot.folder)));
        match home.filter(|home| was_embedded(home) || !wish.company) {
            Some(home) if wish.start => {
                return self.start(vacant().filter(|slot| was_embedded(slot) || slot.number == home.number));
            }
            Some(home) if home.folder.has_keeper() => return Ok(Located::Soon),
            _ => {}
        }
        let is_seated = |server| roll.slots.iter().any(|slot| slot.server == Some(server));
        let living = self
            .candidates(&roll, wish)
            .into_iter()
            .filter(|&(server, _)| is_seated(server) || shunned.get(&server).is_none_or(|shun| shun.1));
        let is_staged =
            roll.slots.is_empty() && roll.foreign.iter().any(|card| !card.embedded && !card.standby);
        match living.min_by_key(|(server, _)| shunned.get(server).map(|shun| shun.0)) {
            Some((_, located)) => Ok(located),
            None if self.site.is_afar() || (is_staged && wish.attached && wish.start) => {
                self.redial(&roll, wish)
            }
            None if wish.start => self.start(vacant()),
            None => Ok(if roll.has_keeper() { Located::Soon } else { Located::Nowhere }),
        }
    }

    fn shun(&self, server: ServerId, alive: bool) {
        self.state().shunned.insert(server, (Instant::now(), alive));
    }

    fn found(&self) {
        self.state().unanswered_since = None;
    }

    fn way_to(&self, card: &Card) -> Option<Located> {
        let address = self.site.address_of(card).filter(|_| !self.is_shunned(card.server))?;
        Some(if self.site.is_local(card) {
            Located::Near(card.server, address)
        } else {
            Located::Remote(card.server, address)
        })
    }

    fn key(&self) -> Result<Key> {
        self.site.key()
    }

    fn overflow_dir(&self, buffer: BufferId) -> PathBuf {
        self.site.directory.overflow_dir(buffer)
    }

    fn overflow_room(&self) -> u64 {
        rustix::fs::statvfs(self.site.directory.root())
            .map_or(u64::MAX, |room| room.f_bavail.saturating_mul(room.f_frsize))
    }

    fn server_pid(&self) -> Option<u32> {
        Some(self.site.directory.newest_epoch().ok()??.contact?.card.pid)
    }

    fn describe(&self) -> String {
        self.site.directory.root().display().to_string()
    }
}
