//! Carries calls to the primaries of tables, on the caller's own thread, and leaves a transaction's intents there.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_model::Result;
use millpond_net::Connection;
use millpond_protocol::{
    bulk::Purpose,
    message::ToServer,
    table::{
        call::{Call, Owner, Reply, Ticket, Told},
        chart::Holder,
    },
};
use millpond_transfer::Post;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{
    Client, Interrupt, Located, Transaction,
    shared::{Phase, Shared, State},
};

/// A server that is silent for so long may have been replaced, so the chart is worth another look.
const SILENCE_MAX: Duration = Duration::from_millis(1500);
const SLICE: Duration = Duration::from_millis(50);
/// So many keep their connections while no thread uses them.
const IDLE_MAX: usize = 64;

/// One thread's connections and tickets for the time of one call. They are kept for the next.
pub struct Courier {
    shared: Arc<Shared>,
    satchel: Satchel,
    pub interrupt: Interrupt,
}

#[derive(Default)]
pub(crate) struct Satchel {
    caller: u64,
    tickets_made: u64,
    posts: BTreeMap<Holder, Post>,
}

impl Client {
    pub fn courier(&self) -> Result<Courier> {
        let (shared, kept) = (self.shared.clone(), self.shared.enter()?.satchels.pop());
        let satchel =
            kept.unwrap_or_else(|| Satchel { caller: millpond_log::random_id(), ..Satchel::default() });
        Ok(Courier { interrupt: shared.interrupt, shared, satchel })
    }

    /// Waits for the transactions that this process has committed alone and that write tables, so that it reads
    /// what it wrote.
    pub fn settle_tables(&self) -> Result<()> {
        let oldest = |state: &mut State| {
            state.tabled.retain(|&id| state.session.is_due_alone(id));
            state.tabled.first().copied()
        };
        while let Some(id) = self.shared.enter().map(|mut state| oldest(&mut state))? {
            self.outwait(id, oldest)?;
        }
        Ok(())
    }
}

impl Transaction {
    pub fn owner(&self) -> Result<Owner> {
        self.client.shared.enter()?.session.owner(self.id)
    }

    /// After its commit, for [`Client::settle_tables`].
    pub fn note_tables(&self) -> Result<()> {
        self.client.shared.enter().map(|mut state| state.tabled.push(self.id))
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
    }

    /// Sends the calls, whose ids are their positions. Those that get no answer count as [`Told::Stale`].
    pub fn exchange(
        &mut self,
        calls: Vec<(Holder, Call)>,
        way_to: impl Fn(Holder) -> Located,
    ) -> Result<Vec<Result<Told>>> {
        let (mut answers, mut awaited) = (vec![Ok(Told::Stale); calls.len()], Vec::<(Holder, usize)>::new());
        for (holder, call) in calls {
            let post = match self.satchel.posts.entry(holder) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => match self.shared.connect_for_tables(holder, way_to(holder)) {
                    Some(connection) => place.insert(Post::new(connection)),
                    None => continue,
                },
            };
            post.send(&call);
            match awaited.iter_mut().find(|own| own.0 == holder) {
                Some((_, count)) => *count += 1,
                None => awaited.push((holder, 1)),
            }
        }
        let gathered = self.gather(&mut awaited, &mut answers);
        // A late answer must not be taken for that of a later call.
        awaited.iter().for_each(|(holder, _)| drop(self.satchel.posts.remove(holder)));
        gathered.map(|()| answers)
    }

    fn gather(&mut self, awaited: &mut Vec<(Holder, usize)>, answers: &mut [Result<Told>]) -> Result<()> {
        let (posts, mut silence) = (&mut self.satchel.posts, Duration::ZERO);
        awaited.retain(|(holder, _)| {
            posts.get_mut(holder).is_some_and(|post| post.connection.flush().is_ok())
                || posts.remove(holder).is_none()
        });
        while !awaited.is_empty() && silence < SILENCE_MAX {
            let began = Instant::now();
            let is_moving = wait_for(awaited.iter().map(|(holder, _)| &posts[holder].connection));
            silence = if is_moving { Duration::ZERO } else { silence + began.elapsed().min(2 * SLICE) };
            awaited.retain_mut(|(holder, count)| {
                if take_replies(posts.get_mut(holder).expect("it is awaited"), count, answers).is_err() {
                    return posts.remove(holder).is_none();
                }
                *count > 0
            });
            self.interrupt.check()?;
        }
        Ok(())
    }
}

/// False if nothing has happened to any within a slice of time.
fn wait_for<'a>(connections: impl Iterator<Item = &'a Connection>) -> bool {
    let watch = |own: &'a Connection| {
        PollFd::new(own, if own.wants_write() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    };
    let slice = Timespec::try_from(SLICE).expect("it is short");
    poll(&mut connections.map(watch).collect::<Vec<_>>(), Some(&slice)).is_ok_and(|ready| ready > 0)
}

fn take_replies(post: &mut Post, count: &mut usize, answers: &mut [Result<Told>]) -> io::Result<()> {
    post.connection.flush()?;
    while *count > 0
        && let Some(Reply { id, told }) = post.receive()?
    {
        *answers.get_mut(id as usize).ok_or(io::ErrorKind::InvalidData)? = told;
        *count -= 1;
    }
    Ok(())
}

impl Drop for Courier {
    fn drop(&mut self) {
        if let Ok(mut state) = self.shared.enter()
            && state.satchels.len() < IDLE_MAX
            && state.phase != Phase::Closed
        {
            state.satchels.push(std::mem::take(&mut self.satchel));
        }
    }
}

impl Shared {
    fn connect_for_tables(&self, holder: Holder, way: Located) -> Option<Connection> {
        match way {
            Located::Local(folder) => {
                let mut connection = Connection::connect(&folder.socket_path(holder.server)).ok()??;
                connection.send(&ToServer::Tables.encode());
                Some(connection)
            }
            Located::Near(_, address) | Located::Remote(_, address) => {
                self.dialler().ok()?.dial(address, &Purpose::Tables { from: None, to: holder.buffer }).ok()
            }
            Located::Soon | Located::Nowhere => None,
        }
    }
}
