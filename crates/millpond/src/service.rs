//! The resources that transactions add and retire: services, and servers.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use millpond_client::Reply;
use millpond_model::{Result, bail, error, names};
use millpond_protocol::{
    deal::Endpoint,
    journal::Card,
    message::{Answer, Request, ServiceCall, ServiceState},
};

use crate::{Store, access::unexpected, admin, replay};

/// This process as one provider of a service. Dropping it withdraws it.
pub struct Service {
    store: Store,
    endpoint: Endpoint,
    ready: AtomicBool,
    emptied: AtomicBool,
    closed: AtomicBool,
}

/// One of a store's servers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerInfo {
    pub id: String,
    pub node: String,
    pub pid: u32,
    /// `up`, `joining`, `standby`, `adrift`, `stopping` or `unreachable`.
    pub state: String,
}

pub(crate) fn endpoint(name: &str, address: &str) -> Result<Endpoint> {
    names::check_label("service", name)?;
    names::check_label("address", address)?;
    Ok(Endpoint { name: name.to_owned(), address: address.to_owned() })
}

impl Store {
    /// Makes this process the provider of `name` at `address`, which is any text that its users understand.
    /// Nobody is directed to it until it is [`Service::ready`] and a transaction has added it.
    pub fn service(&self, name: &str, address: &str) -> Result<Service> {
        let endpoint = endpoint(name, address)?;
        let _call = replay::unrepeatable(format_args!("service({name:?})"));
        self.change(Request::Provide { endpoint: endpoint.clone(), ready: false, call: ServiceCall::Look })?;
        let (ready, emptied, closed) = Default::default();
        Ok(Service { store: self.clone(), endpoint, ready, emptied, closed })
    }

    /// The addresses, sorted, of the providers that have been added, are ready and live.
    pub fn lookup(&self, name: &str) -> Result<Vec<String>> {
        self.check_open()?;
        names::check_label("service", name)?;
        replay::logged(format_args!("lookup({name:?})"), || {
            match self.access.client()?.request(Request::Lookup(name.to_owned()))? {
                Some((Answer::Addresses(addresses), _)) => Ok(addresses),
                Some((other, _)) => Err(unexpected(&other)),
                None => Ok(Vec::new()),
            }
        })
    }

    /// The servers that run or may run, standbys included.
    pub fn servers(&self) -> Result<Vec<ServerInfo>> {
        self.check_open()?;
        let all = replay::logged(format_args!("servers()"), || admin::statuses(&self.access.host.site))?
            .into_iter();
        Ok(all.map(|own| ServerInfo { id: own.id, node: own.node, pid: own.pid, state: own.state }).collect())
    }

    pub(crate) fn card_of(&self, id: &str) -> Result<Card> {
        self.access.host.cards()?.into_iter().find(|card| card.server.to_string() == id).ok_or_else(|| {
            let (id, path) = (names::shorten(id), self.path().display());
            error!(NotFound, "{path} has no server with the id {id:?}; `millpond status` lists them")
        })
    }
}

impl Service {
    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn name(&self) -> &str {
        &self.endpoint.name
    }

    pub fn address(&self) -> &str {
        &self.endpoint.address
    }

    /// It can take requests, so a transaction that adds it may commit.
    pub fn ready(&self) -> Result<()> {
        self.ready.store(true, Ordering::Release);
        self.call(ServiceCall::Look, None).map(drop)
    }

    /// Whether a transaction waits for it to empty its queue, or has retired it.
    pub fn retiring(&self) -> Result<bool> {
        Ok(self.call(ServiceCall::Look, None)? != ServiceState::Serving)
    }

    /// Its queue is empty, so the transaction that retires it may commit. Requests may still come until then.
    pub fn emptied(&self) -> Result<()> {
        self.call(ServiceCall::Emptied, None)?;
        self.emptied.store(true, Ordering::Release);
        Ok(())
    }

    /// True once it has been retired. After [`Self::emptied`], false if the transaction aborts: it then serves on.
    pub fn wait_stop(&self, timeout: Option<Duration>) -> Result<bool> {
        let state =
            self.call(ServiceCall::AwaitStop { emptied: self.emptied.load(Ordering::Acquire) }, timeout)?;
        self.emptied.store(false, Ordering::Release);
        Ok(state == ServiceState::Retired)
    }

    /// `lookup` no longer names it. A second call does nothing.
    pub fn close(&self) -> Result<()> {
        if self.closed.swap(true, Ordering::AcqRel) || self.store.writer().is_err() {
            return Ok(());
        }
        let _aside = replay::aside();
        self.store.writer()?.request(self.request(ServiceCall::Withdraw)).map(drop)
    }

    fn request(&self, call: ServiceCall) -> Request {
        Request::Provide { endpoint: self.endpoint.clone(), ready: self.ready.load(Ordering::Acquire), call }
    }

    fn call(&self, call: ServiceCall, limit: Option<Duration>) -> Result<ServiceState> {
        if self.closed.load(Ordering::Acquire) {
            bail!(Invalid, "{} has been closed", self.endpoint);
        }
        let _call = replay::unrepeatable(format_args!("a call on {}", self.endpoint));
        let asked = self.store.writer()?.ask(self.request(call))?;
        match asked.map(|mut asked| asked.wait(limit)).transpose()? {
            Some(Reply::Answer(Answer::Service(state))) => Ok(state),
            Some(Reply::Answer(other)) => Err(unexpected(&other)),
            Some(Reply::NotYet) => {
                bail!(Timeout, "{} was not retired within {:?}", self.endpoint, limit.unwrap_or_default())
            }
            Some(Reply::NoServer) | None => Err(self.store.stopped()),
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
