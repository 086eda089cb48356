//! Reconfiguration: services and standby servers, and the transactions that add and retire them.

use std::collections::BTreeSet;

use millpond_model::{ClientId, error};

use super::{
    Root,
    requests::{Served, Waiting},
};
use crate::{
    catalog::{Command, Service, ServiceChange, TxKey},
    deal::{Deed, Endpoint},
    message::{Answer, ServiceCall, ServiceState},
};

impl Root {
    pub(super) fn provide(
        &mut self,
        position: usize,
        endpoint: &Endpoint,
        ready: bool,
        call: ServiceCall,
    ) -> Served {
        let Waiting { client, .. } = self.waiting[position];
        let service = |root: &Self| root.catalog().services.get(endpoint).cloned().unwrap_or_default();
        let change = |change| Command::Service(endpoint.clone(), change);
        let known = service(self);
        if call == ServiceCall::Withdraw || self.catalog().roster.clients[&client].closed {
            if known.provider == Some(client) {
                self.propose(change(ServiceChange::Withdraw))?;
            }
            return Some(Ok(Answer::Service(ServiceState::Retired)));
        }
        if let Some(rival) = self.provider_of(&known).filter(|&provider| provider != client) {
            let pid = self.catalog().roster.clients[&rival].pid;
            return Some(Err(error!(
                Conflict,
                "process {pid} provides {endpoint} already; give another address"
            )));
        }
        if known.provider != Some(client) || (ready && !known.ready) {
            self.propose(change(ServiceChange::Provide { client, ready }))?;
        }
        if call == ServiceCall::Emptied && known.retirer.is_some_and(|retirer| !retirer.1) {
            self.propose(change(ServiceChange::Emptied))?;
        }
        let Service { retired, retirer, .. } = service(self);
        let state = match (call, retirer) {
            _ if retired => ServiceState::Retired,
            (ServiceCall::AwaitStop { emptied: false }, _)
            | (ServiceCall::AwaitStop { .. }, Some((_, true))) => {
                return None;
            }
            (_, Some(_)) => ServiceState::Retiring,
            (_, None) => ServiceState::Serving,
        };
        Some(Ok(Answer::Service(state)))
    }

    /// `None` if it is dead or silent.
    fn provider_of(&self, service: &Service) -> Option<ClientId> {
        service.provider.filter(|provider| !self.guests.silent.contains(provider))
    }

    fn is_serving(&self, service: &Service) -> bool {
        service.ready && self.provider_of(service).is_some()
    }

    pub(super) fn lookup(&self, name: &str) -> Answer {
        let serving =
            self.catalog().services.named(name).filter(|(_, own)| own.listed && self.is_serving(own));
        Answer::Addresses(serving.map(|(endpoint, _)| endpoint.address.clone()).collect())
    }

    /// What the deeds still wait for. The old are asked to empty their queues only once the new are ready.
    pub(super) fn await_resources(
        &mut self,
        tx: &TxKey,
        deeds: &BTreeSet<Deed>,
    ) -> Result<Option<String>, String> {
        let mut hindrance = None;
        for deed in deeds {
            hindrance = hindrance.or(self.await_newcomer(tx, deed)?);
        }
        self.check_servers_left(deeds)?;
        if hindrance.is_none() {
            for deed in deeds {
                hindrance = hindrance.or(self.await_retiree(tx, deed)?);
            }
        }
        let voted_at = self.transaction(tx).and_then(|own| own.voted_at).unwrap_or(self.now);
        match hindrance {
            Some(hindrance) if self.now - voted_at > self.config.timeout || self.is_stopping() => {
                Err(format!("it waited in vain for {hindrance}"))
            }
            hindrance => Ok(hindrance),
        }
    }

    fn await_newcomer(&mut self, tx: &TxKey, deed: &Deed) -> Result<Option<String>, String> {
        let (subject, is_there, is_ready) = match deed {
            Deed::AddService(endpoint) => {
                let service =
                    self.catalog().services.get(endpoint).filter(|service| service.provider.is_some());
                (
                    endpoint.to_string(),
                    service.is_some(),
                    service.is_some_and(|service| self.is_serving(service)),
                )
            }
            Deed::AddServer(server, name) => {
                let line = self.lines.all.get(server).filter(|_| !self.is_suspect(*server));
                (format!("the server on node {name}"), line.is_some(), line.is_some_and(|line| line.synced))
            }
            _ => return Ok(None),
        };
        let met = &mut self.transaction_mut(tx).expect("it has votes").met;
        if !is_there && met.contains(deed) {
            return Err(format!("{subject} has died"));
        }
        met.extend(is_there.then(|| deed.clone()));
        Ok((!is_ready).then(|| format!("{subject} to be ready")))
    }

    fn await_retiree(&mut self, tx: &TxKey, deed: &Deed) -> Result<Option<String>, String> {
        let Deed::RetireService(endpoint) = deed else { return Ok(None) };
        let Some(service) = self.catalog().services.get(endpoint).filter(|service| service.listed) else {
            return Err(format!(
                "{endpoint} cannot be retired, since it has not been added or is retired already"
            ));
        };
        match &service.retirer {
            _ if self.provider_of(service).is_none() => return Ok(None),
            Some((retirer, true)) if retirer == tx => return Ok(None),
            Some((retirer, _)) if retirer != tx => {
                return Err(format!("another transaction is retiring {endpoint}"));
            }
            Some(_) => {}
            None => {
                self.chores.push_back(Command::Service(endpoint.clone(), ServiceChange::Retire(tx.clone())));
                self.stirred = true;
            }
        }
        Ok(Some(format!("{endpoint} to empty its queue")))
    }

    fn check_servers_left(&self, deeds: &BTreeSet<Deed>) -> Result<(), String> {
        let (members, mut retirees) = (&self.catalog().members, BTreeSet::new());
        for deed in deeds {
            let Deed::RetireServer(server, name) = deed else { continue };
            if self.lines.all.get(server).is_some_and(|line| line.entrant.card.embedded) {
                return Err(format!("the server on node {name} is embedded, and stops with its writers"));
            }
            retirees.insert(server);
        }
        let added =
            deeds.iter().filter_map(|deed| if let Deed::AddServer(own, _) = deed { Some(own) } else { None });
        let mut all = members.all.keys().chain(added);
        match retirees.is_empty() || all.any(|own| !retirees.contains(own) && !members.retiring.contains(own))
        {
            true => Ok(()),
            false => Err("it would retire the last server; add another, or use `millpond down`".to_owned()),
        }
    }
}
