//! The service directory: who provides what, and whom `lookup` names.

use std::collections::BTreeMap;

use millpond_model::ClientId;
use serde::{Deserialize, Serialize};

use super::TxKey;
use crate::deal::Endpoint;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Services(BTreeMap<Endpoint, Service>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    /// `None` once its process has gone. One that is listed may come back.
    pub provider: Option<ClientId>,
    pub ready: bool,
    /// A transaction has added it.
    pub listed: bool,
    /// The transaction that waits for it to empty its queue, and whether it has.
    pub retirer: Option<(TxKey, bool)>,
    pub retired: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ServiceChange {
    Provide { client: ClientId, ready: bool },
    Retire(TxKey),
    Emptied,
    Withdraw,
}

impl Services {
    pub fn get(&self, endpoint: &Endpoint) -> Option<&Service> {
        self.0.get(endpoint)
    }

    pub fn named(&self, name: &str) -> impl Iterator<Item = (&Endpoint, &Service)> {
        let first = Endpoint { name: name.to_owned(), address: String::new() };
        self.0.range(first..).take_while(move |(endpoint, _)| endpoint.name == name)
    }

    pub(super) fn apply(&mut self, endpoint: Endpoint, change: ServiceChange) {
        let service = self.0.entry(endpoint).or_default();
        match change {
            ServiceChange::Provide { client, ready } => {
                (service.provider, service.ready) = (Some(client), ready)
            }
            ServiceChange::Retire(tx) => service.retirer = Some((tx, false)),
            ServiceChange::Emptied => service.retirer.iter_mut().for_each(|retirer| retirer.1 = true),
            ServiceChange::Withdraw => service.vacate(),
        }
        self.tidy();
    }

    pub(super) fn list(&mut self, endpoint: &Endpoint) {
        let service = self.0.entry(endpoint.clone()).or_default();
        (service.listed, service.retired) = (true, false);
    }

    pub(super) fn retire(&mut self, endpoint: &Endpoint) {
        if let Some(service) = self.0.get_mut(endpoint) {
            (service.listed, service.retired, service.retirer) = (false, true, None);
        }
        self.tidy();
    }

    pub(super) fn retirers(&self) -> impl Iterator<Item = &TxKey> {
        self.0.values().filter_map(|service| Some(&service.retirer.as_ref()?.0))
    }

    pub(super) fn call_off(&mut self, tx: &TxKey) {
        self.0.values_mut().for_each(|service| _ = service.retirer.take_if(|retirer| retirer.0 == *tx));
    }

    pub(super) fn see_off(&mut self, client: ClientId) {
        self.0.values_mut().filter(|service| service.provider == Some(client)).for_each(Service::vacate);
        self.tidy();
    }

    fn tidy(&mut self) {
        self.0.retain(|_, service| service.listed || service.provider.is_some());
    }
}

impl Service {
    fn vacate(&mut self) {
        (self.provider, self.ready) = (None, false);
    }
}
