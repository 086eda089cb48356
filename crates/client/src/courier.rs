//! Carries calls to the primaries of tables, on the caller's own thread.
//!
//! Small calls across the network go through the [`Switchboard`]. For the node's own servers, and for large calls, which
//! would hold up other threads there, each caller has connections of its own.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_model::{Address, Result};
use millpond_net::{Connection, Mailbox, Spin};
use millpond_protocol::{
    bulk::Purpose,
    message::ToServer,
    table::{
        call::{Ask, Call, Intention, Reply, Ticket, Told, weight},
        chart::Holder,
    },
};
use millpond_transfer::{Express, Post};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{
    Client, Interrupt, Located,
    shared::{Phase, Shared},
    switchboard::Switchboard,
};

/// A server that is silent for so long may have been replaced, so the chart is worth another look.
pub(crate) const SILENCE_MAX: Duration = Duration::from_millis(1500);
/// Where a server needs longer than that for a large call, to send it again as soon would never get it through.
const PATIENCE_MAX: Duration = Duration::from_secs(24);
pub(crate) const SLICE: Duration = Duration::from_millis(50);
/// So many keep their connections while no thread uses them.
const IDLE_MAX: usize = 64;
/// A call that asks for more cells is large.
const SMALL_CELLS_MAX: usize = 256;

/// One thread's connections and tickets for the time of one call. They are kept for the next.
pub struct Courier {
    shared: Arc<Shared>,
    satchel: Satchel,
    /// No other thread was calling when it began. Several that spin take the cores from each other and from the server.
    is_alone: bool,
    /// How long a server may be silent on one of its own connections. Doubles whenever one has been.
    patience: Duration,
    pub interrupt: Interrupt,
}

#[derive(Default)]
pub(crate) struct Satchel {
    caller: u64,
    tickets_made: u64,
    posts: Posts,
    /// Of the servers that it has called through the switchboard.
    addresses: BTreeMap<Holder, Address>,
    switchboard: Option<Arc<Switchboard>>,
    spin: Spin,
}

type Posts = BTreeMap<Holder, Post>;
/// How many replies each server owes.
type Awaited = Vec<(Holder, usize)>;

impl Client {
    pub fn courier(&self) -> Result<Courier> {
        let (shared, mut state) = (self.shared.clone(), self.shared.enter()?);
        state.couriers += 1;
        let (kept, is_alone) = (state.satchels.pop(), state.couriers == 1);
        let satchel =
            kept.unwrap_or_else(|| Satchel { caller: millpond_log::random_id(), ..Satchel::default() });
        Ok(Courier { interrupt: shared.interrupt, shared, satchel, is_alone, patience: SILENCE_MAX })
    }
}

impl Courier {
    pub fn ticket(&mut self) -> Ticket {
        self.satchel.tickets_made += 1;
        Ticket { caller: self.satchel.caller, number: self.satchel.tickets_made }
    }

    /// Lets go of the connections that servers have closed.
    pub fn tidy(&mut self) {
        self.satchel.posts.retain(|_, post| matches!(post.receive::<Reply>(), Ok(None)));
        self.satchel.addresses.clear();
    }

    /// Sends the calls, whose ids are their positions. Those that get no answer count as [`Told::Stale`].
    pub fn exchange(
        &mut self,
        mut calls: Vec<(Holder, Call)>,
        way_to: impl Fn(Holder) -> Located,
    ) -> Result<Vec<Result<Told>>> {
        let mut answers = vec![Ok(Told::Stale); calls.len()];
        let is_switched =
            |(holder, call): &mut (Holder, Call)| is_small(&call.ask) && self.is_remote(*holder, &way_to);
        let small: Vec<_> = calls.extract_if(.., is_switched).collect();
        let Some(switchboard) = self.satchel.switchboard.clone().filter(|_| !small.is_empty()) else {
            return self.exchange_alone(calls, way_to, &mut answers).map(|()| answers);
        };
        let small = small.into_iter().map(|(holder, call)| (holder, self.satchel.addresses[&holder], call));
        let shared = self.shared.clone();
        let pending =
            switchboard.send(shared.dialler()?, small.collect(), self.is_alone || !calls.is_empty());
        if !calls.is_empty() {
            self.exchange_alone(calls, way_to, &mut answers)?;
        }
        let told = pending.wait(self.is_alone.then_some(&mut self.satchel.spin), &mut self.interrupt)?;
        told.into_iter().for_each(|(id, told)| answers[id as usize] = told);
        Ok(answers)
    }

    /// If so, the satchel has its address and the switchboard.
    fn is_remote(&mut self, holder: Holder, way_to: impl Fn(Holder) -> Located) -> bool {
        let Satchel { posts, addresses, switchboard, .. } = &mut self.satchel;
        if addresses.contains_key(&holder) {
            return true;
        } else if posts.get(&holder).is_some_and(|post| post.mailbox.is_some()) {
            return false;
        }
        let (Located::Near(_, address) | Located::Remote(_, address)) = way_to(holder) else { return false };
        *switchboard = switchboard.take().or_else(|| self.shared.switchboard());
        addresses.extend(switchboard.as_ref().map(|_| (holder, address)));
        switchboard.is_some()
    }

    fn exchange_alone(
        &mut self,
        calls: Vec<(Holder, Call)>,
        way_to: impl Fn(Holder) -> Located,
        answers: &mut [Result<Told>],
    ) -> Result<()> {
        let mut awaited = Awaited::new();
        for (holder, _) in &calls {
            match awaited.iter_mut().find(|own| own.0 == *holder) {
                Some((_, count)) => *count += 1,
                None => awaited.push((*holder, 1)),
            }
        }
        awaited.retain(|&(holder, count)| {
            let post = match self.satchel.posts.entry(holder) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => match self.shared.connect_for_tables(holder, way_to(holder)) {
                    Some(post) => place.insert(post),
                    None => return false,
                },
            };
            for (_, call) in calls.iter().filter(|own| own.0 == holder) {
                if count == 1 { post.send_in_turn(call) } else { post.send(call) }
            }
            post.connection.flush().is_ok() || self.satchel.posts.remove(&holder).is_none()
        });
        let gathered = self.gather(&mut awaited, answers);
        if !awaited.is_empty() {
            self.patience = PATIENCE_MAX.min(2 * self.patience);
        }
        // A late answer must not be taken for that of a later call.
        awaited.iter().for_each(|(holder, _)| drop(self.satchel.posts.remove(holder)));
        gathered
    }

    fn gather(&mut self, awaited: &mut Awaited, answers: &mut [Result<Told>]) -> Result<()> {
        let (Satchel { posts, spin, .. }, mut silence) = (&mut self.satchel, Duration::ZERO);
        let set_awake = |posts: &Posts, awaited: &Awaited, awake| {
            awaited
                .iter()
                .filter_map(|(holder, _)| posts[holder].mailbox.as_ref())
                .for_each(|own| own.set_awake(awake));
        };
        set_awake(posts, awaited, true);
        if self.is_alone && spin.for_answer(|| collect(posts, awaited, answers, false)) {
            return Ok(());
        }
        set_awake(posts, awaited, false);
        let mut is_woken = false;
        while silence < self.patience {
            let has_mail = awaited
                .iter()
                .any(|(holder, _)| posts[holder].mailbox.as_ref().is_some_and(Mailbox::has_message));
            if (has_mail || is_woken) && collect(posts, awaited, answers, is_woken) || awaited.is_empty() {
                break;
            }
            self.interrupt.check()?;
            let began = Instant::now();
            is_woken = wait_for(awaited.iter().map(|(holder, _)| &posts[holder].connection));
            silence = if is_woken { Duration::ZERO } else { silence + began.elapsed().min(2 * SLICE) };
        }
        Ok(())
    }
}

fn is_small(ask: &Ask) -> bool {
    let (cells, bytes) = match ask {
        Ask::Get { keys, .. } => (keys.len(), keys.iter().map(|key| weight(key, &[])).sum()),
        Ask::Scan { limit, .. } => (*limit as usize, 0),
        Ask::Count(_) => (0, 0),
        Ask::Write { writes, .. } => {
            (0, writes.iter().map(|(key, write)| weight(key, &[]) + write.bytes()).sum())
        }
        Ask::Intend { intentions, .. } => (0, intentions.iter().map(Intention::bytes).sum()),
    };
    cells <= SMALL_CELLS_MAX && bytes <= Express::CALL_BYTES_MAX
}

/// Takes the replies that have come. True if no more are to come. A socket beside a mailbox is read only if `is_woken`.
fn collect(posts: &mut Posts, awaited: &mut Awaited, answers: &mut [Result<Told>], is_woken: bool) -> bool {
    awaited.retain_mut(|(holder, count)| {
        match take_replies(posts.get_mut(holder).expect("it is awaited"), count, answers, is_woken) {
            Ok(()) => *count > 0,
            Err(_) => posts.remove(holder).is_none(),
        }
    });
    awaited.is_empty()
}

/// False if nothing has happened to any within a slice of time.
fn wait_for<'a>(connections: impl Iterator<Item = &'a Connection>) -> bool {
    let watch = |own: &'a Connection| {
        PollFd::new(own, if own.wants_write() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    };
    let slice = Timespec::try_from(SLICE).expect("it is short");
    poll(&mut connections.map(watch).collect::<Vec<_>>(), Some(&slice)).is_ok_and(|ready| ready > 0)
}

fn take_replies(
    post: &mut Post,
    count: &mut usize,
    answers: &mut [Result<Told>],
    is_woken: bool,
) -> io::Result<()> {
    let reads_socket = is_woken || post.mailbox.is_none() || *count > 1;
    post.connection.flush()?;
    while *count > 0 {
        let framed = if reads_socket { post.receive()? } else { None };
        let Some(Reply { id, told }) =
            framed.map_or_else(|| post.receive_in_turn(), |reply| Ok(Some(reply)))?
        else {
            break;
        };
        *answers.get_mut(id as usize).ok_or(io::ErrorKind::InvalidData)? = told;
        *count -= 1;
    }
    Ok(())
}

impl Drop for Courier {
    fn drop(&mut self) {
        let Ok(mut state) = self.shared.enter() else { return };
        state.couriers -= 1;
        if state.satchels.len() < IDLE_MAX && state.phase != Phase::Closed {
            state.satchels.push(std::mem::take(&mut self.satchel));
        }
    }
}

impl Shared {
    fn switchboard(&self) -> Option<Arc<Switchboard>> {
        let mut state = self.dialler().and_then(|_| self.enter()).ok()?;
        if state.switchboard.is_none() && state.phase != Phase::Closed {
            state.switchboard = Switchboard::new().ok().map(Arc::new);
        }
        state.switchboard.clone()
    }

    fn connect_for_tables(&self, holder: Holder, way: Located) -> Option<Post> {
        match way {
            Located::Local(folder) => {
                let mut post = Post::new(Connection::connect(&folder.socket_path(holder.server)).ok()??);
                post.connection.send(&ToServer::Tables.encode());
                post.connection.flush().ok()?;
                let slices = SILENCE_MAX.as_millis() / SLICE.as_millis();
                (0..slices).find(|_| wait_for([&post.connection].into_iter()))?;
                post.mailbox = Mailbox::accept(&post.connection).ok()?;
                Some(post)
            }
            Located::Near(_, address) | Located::Remote(_, address) => self
                .dialler()
                .ok()?
                .dial(address, &Purpose::Tables { from: None, to: holder.buffer })
                .ok()
                .map(Post::new),
            Located::Soon | Located::Nowhere => None,
        }
    }
}
