//! Adding and retiring services and servers.

use millpond_model::{Result, bail};
use millpond_protocol::deal::Deed;

use super::Transaction;
use crate::{replay, service::endpoint};

impl Transaction {
    /// The commit waits until that provider is ready, and only then does `lookup` name it.
    pub fn add_service(&self, name: &str, address: &str) -> Result<()> {
        self.first.part.add_deed(Deed::AddService(endpoint(name, address)?))
    }

    /// The commit waits until that provider has emptied its queue or died, and then tells it to stop.
    pub fn retire_service(&self, name: &str, address: &str) -> Result<()> {
        self.first.part.add_deed(Deed::RetireService(endpoint(name, address)?))
    }

    /// The standby with this id joins if the transaction commits.
    pub fn add_server(&self, id: &str) -> Result<()> {
        let _call = replay::unrepeatable(format_args!("add_server()"));
        let card = self.store.card_of(id)?;
        if !card.standby {
            bail!(
                Invalid,
                "the server {id} is a member already; start one with `millpond serve --standby` to add it"
            );
        }
        self.first.part.add_deed(Deed::AddServer(card.buffer, card.name()))
    }

    /// The server with this id hands over what it holds and stops, if the transaction commits.
    pub fn retire_server(&self, id: &str) -> Result<()> {
        let _call = replay::unrepeatable(format_args!("retire_server()"));
        let card = self.store.card_of(id)?;
        if card.standby {
            bail!(Invalid, "the server {id} only stands by; end its process to stop it");
        }
        self.first.part.add_deed(Deed::RetireServer(card.buffer, card.name()))
    }
}
