//! Who may touch which bytes of the pool, going only by what was said and by what was done.

use millpond_model::{ClientId, Extent};
use millpond_protocol::node::JobId;
use rangemap::RangeMap;

use super::{Checked, Invariant::PoolExclusive};

/// Somebody who needs bytes to stay as they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Job(JobId),
    /// A read in progress, with a random id.
    Pin(ClientId, u64),
    /// An array from `reserve`, with its record.
    View(ClientId, u64),
}

#[derive(Default)]
pub struct Uses {
    /// With the request that each part answered.
    leases: RangeMap<u64, (ClientId, u64)>,
    users: Vec<(User, Extent)>,
}

impl Uses {
    /// The server answers request `id`, perhaps for the second time.
    pub fn lease(&mut self, client: ClientId, id: u64, extent: Extent) -> Checked {
        let rival = self.leases.overlapping(extent.range()).find(|&(_, &lessee)| lessee != (client, id));
        PoolExclusive
            .demands(rival.is_none(), || format!("{extent:?} is leased to {client:?} and to {rival:?}"))?;
        self.leases.insert(extent.range(), (client, id));
        self.unused(extent, None, "leased")
    }

    /// In request `id`, which it may be repeating, the client says that it writes here no more.
    pub fn surrender(&mut self, client: ClientId, id: u64, extent: Extent) {
        let own =
            self.leases.overlapping(extent.range()).filter(|(_, lessee)| lessee.0 == client && lessee.1 < id);
        for range in own.map(|(range, _)| range.clone()).collect::<Vec<_>>() {
            self.leases.remove(range.start.max(extent.offset)..range.end.min(extent.end()));
        }
    }

    /// `view` is the reserved array that is written through, if any.
    pub fn write(&self, client: ClientId, extent: Extent, view: Option<User>) -> Checked {
        let range = extent.range();
        let own = self.leases.gaps(&range).next().is_none()
            && self.leases.overlapping(&range).all(|(_, lessee)| lessee.0 == client);
        PoolExclusive.demands(own, || format!("{client:?} writes {extent:?} outside its lease"))?;
        self.unused(extent, view, "written")
    }

    /// The server gives a copy these bytes.
    pub fn take_in(&self, extent: Extent) -> Checked {
        PoolExclusive.demands(!self.leases.overlaps(&extent.range()), || {
            format!("{extent:?} is leased, and gets a copy")
        })?;
        self.unused(extent, None, "given to a copy")
    }

    fn unused(&self, extent: Extent, but: Option<User>, verb: &str) -> Checked {
        let overlaps = |used: &Extent| used.offset < extent.end() && extent.offset < used.end();
        match self.users.iter().find(|(user, used)| Some(*user) != but && overlaps(used)) {
            Some(user) => PoolExclusive.broken(format!("{extent:?} is {verb} under {user:?}")),
            None => Ok(()),
        }
    }

    pub fn add(&mut self, user: User, extents: impl IntoIterator<Item = Extent>) {
        self.users.extend(extents.into_iter().map(|extent| (user, extent)));
    }

    pub fn remove(&mut self, user: User) {
        self.users.retain(|(other, _)| *other != user);
    }

    pub fn forget_jobs(&mut self) {
        self.users.retain(|(user, _)| !matches!(user, User::Job(_)));
    }

    pub fn forget_client(&mut self, client: ClientId) {
        self.surrender(client, u64::MAX, (0..u64::MAX).into());
        self.users
            .retain(|(user, _)| !matches!(user, User::Pin(own, _) | User::View(own, _) if *own == client));
    }
}
