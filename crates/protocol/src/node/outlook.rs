//! Where a server stands, cheaply enough for its driver to look after every turn and log what has changed.

use millpond_model::{Address, BufferId};

use super::Node;
use crate::status::Totals;

impl Node {
    /// The root that lists this server, and its epoch.
    pub fn root(&self) -> Option<(BufferId, u64)> {
        self.keeper.root()
    }

    /// Only a voter knows names.
    pub fn name_of(&self, server: BufferId) -> Option<&str> {
        self.members().find(|member| member.0 == server).map(|member| member.1)
    }

    pub fn address_of(&self, server: BufferId) -> Option<Address> {
        self.book.get(&server).copied().flatten()
    }

    /// In the order of their ids, as this server's copy of the catalog has them.
    pub fn members(&self) -> impl Iterator<Item = (BufferId, &str)> {
        let all = self.office.replica().into_iter().flat_map(|replica| &replica.catalog.members.all);
        all.map(|(&id, member)| (id, member.name.as_str()))
    }

    pub fn totals(&self) -> Option<&Totals> {
        self.office.replica().map(|replica| &replica.catalog.totals)
    }
}
