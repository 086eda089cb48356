//! Reconfiguration: an operator who replaces services and servers, and a program that looks the services up.

use std::{cell::Cell, rc::Rc, time::Duration};

use millpond_model::{ErrorKind, Result};
use millpond_protocol::{
    deal::{Deed, Endpoint},
    message::{Answer, Request, Role, ServiceCall, ServiceState},
};

use super::THINK_TIME_MAX;
use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    check::Invariant::Reconfigured,
    client::{Client, Transaction},
    server::Kind,
};

const NAME: &str = "analysis";
const PROVIDERS: usize = 3;

/// What the checkers know of one provider.
#[derive(Default)]
struct Provider {
    ready: Cell<bool>,
    emptied: Cell<bool>,
    /// A transaction that adds it, or that retires it, may have committed.
    added: Cell<bool>,
    retired: Cell<bool>,
    /// When the operator heard that it was retired.
    retired_at: Cell<Option<Duration>>,
}

#[derive(Default)]
struct Services {
    providers: [Provider; PROVIDERS],
    /// The operator has ended.
    over: Cell<bool>,
    /// Since when some provider has been listed.
    served_since: Cell<Option<Duration>>,
}

fn endpoint(position: usize) -> Endpoint {
    Endpoint { name: NAME.to_owned(), address: position.to_string() }
}

/// `None` if the outcome is not known.
async fn carry_out(client: &Rc<Client>, deeds: Vec<Deed>, committing: impl FnOnce()) -> Option<bool> {
    let mut transaction = Transaction::begin(client, None, true, false).await.ok()?;
    for deed in deeds {
        transaction.add_deed(client, deed).await.ok()?;
    }
    let outcome = if client.world().rng.one_in(6) {
        transaction.abort();
        Some(false)
    } else {
        committing();
        let outcome = async { transaction.commit().await.and(transaction.outcome().await) }.await;
        outcome.map_or_else(|error| (error.kind() == ErrorKind::Aborted).then_some(false), |()| Some(true))
    };
    transaction.forget();
    outcome
}

/// Returns the processes to wait for.
pub(super) fn launch_services(world: &Rc<World>) -> Vec<Rc<Process>> {
    let services = Rc::new(Services::default());
    let [operator, looker] = ["replacer", "looker"].map(|name| world.process(name));
    operator.vital.set(true);
    world.launch(&operator, services.clone().operate(operator.clone()));
    world.launch(&looker, services.clone().look_up(looker.clone()));
    let (own, watched) = (world.clone(), operator.clone());
    world.spawn(None, async move {
        own.until(|| watched.is_dead()).await;
        services.over.set(true);
    });
    vec![operator, looker]
}

impl Services {
    async fn operate(self: Rc<Self>, process: Rc<Process>) {
        let (world, mut serving) = (&process.world, None::<usize>);
        let Ok(client) = Client::open(&process, None).await else { return };
        for (position, new) in self.providers.iter().enumerate() {
            world.dawdle(2 * FAILURE_TIMEOUT).await;
            let (provider, services) = (world.process(format!("service{position}")), self.clone());
            provider.vital.set(true);
            world.launch(&provider.clone(), async move {
                let Ok(client) = Client::open(&provider, None).await else { return };
                let _ = services.provide(&client, position).await;
                let _ = client.close().await;
            });
            let old = serving.map(|old| &self.providers[old]);
            let mark = |may_commit| {
                old.iter().map(|old| &old.retired).chain([&new.added]).for_each(|own| own.set(may_commit))
            };
            let deeds = serving
                .map(endpoint)
                .map(Deed::RetireService)
                .into_iter()
                .chain([Deed::AddService(endpoint(position))]);
            match carry_out(&client, deeds.collect(), || mark(true)).await {
                Some(true) => {
                    let calm = world.weather.is_calm_since(Duration::ZERO);
                    world.check(Reconfigured.demands(new.ready.get() && old.is_none_or(|old| old.emptied.get() || !calm), || {
                        format!("provider {position} took over before it was ready, or before the last had emptied its queue")
                    }));
                    world.probe_if(old.is_some(), Probe::ServiceReplaced);
                    old.iter().for_each(|old| old.retired_at.set(Some(world.now())));
                    self.served_since.update(|since| since.or(Some(world.now())));
                    serving = Some(position);
                }
                Some(false) => mark(false),
                None => break,
            }
        }
        self.over.set(true);
        let _ = client.close().await;
    }

    async fn provide(&self, client: &Client, position: usize) -> Result<()> {
        let (world, own) = (client.world(), &self.providers[position]);
        let call = async |call| match client
            .call(Request::Provide { endpoint: endpoint(position), ready: own.ready.get(), call })
            .await?
        {
            Answer::Service(state) => Result::Ok(state),
            other => panic!("{other:?} is no answer to a service"),
        };
        client.attach(Role::Writer).await?;
        call(ServiceCall::Look).await?;
        world.dawdle(FAILURE_TIMEOUT).await;
        own.ready.set(true);
        while !self.over.get() {
            let mut state = call(ServiceCall::Look).await?;
            world.sleep(THINK_TIME_MAX).await;
            if state == ServiceState::Retiring {
                // A slow one may see the transaction end without it.
                world.dawdle(FAILURE_TIMEOUT).await;
                own.emptied.set(true);
                call(ServiceCall::Emptied).await?;
                state = call(ServiceCall::AwaitStop { emptied: true }).await?;
            }
            if state == ServiceState::Retired {
                world.check(
                    Reconfigured
                        .demands(own.retired.get(), || format!("provider {position} is told to stop")),
                );
                break;
            }
        }
        Ok(())
    }

    async fn look_up(self: Rc<Self>, process: Rc<Process>) {
        let world = &process.world;
        let Ok(client) = Client::open(&process, None).await else { return };
        while !self.over.get() {
            world.sleep(THINK_TIME_MAX).await;
            let since = world.now();
            let asked = async {
                client.attach(Role::Reader).await.and(client.call(Request::Lookup(NAME.into())).await)
            };
            let Ok(Answer::Addresses(found)) = asked.await else { continue };
            let regressed = world.history().regressed;
            let is_right = |address: &String| {
                let own = &self.providers[address.parse::<usize>().expect("it is a position")];
                own.added.get()
                    && own.ready.get()
                    && (regressed || own.retired_at.get().is_none_or(|at| at >= since))
            };
            let is_served = self.served_since.get().is_some_and(|at| at < since)
                && !self.over.get()
                && world.weather.is_calm_since(Duration::ZERO);
            let counts = if is_served { 1..=1 } else { 0..=1 };
            world.check(
                Reconfigured.demands(found.iter().all(is_right) && counts.contains(&found.len()), || {
                    format!("lookup gives {found:?}")
                }),
            );
        }
        let _ = client.close().await;
    }
}

impl World {
    /// Retires a node's server, and then adds a standby there.
    pub(crate) async fn replace_a_server(self: &Rc<Self>) {
        let node = &self.machines[self.any_node()];
        let Some(old) = node.server().filter(|own| self.setup.dedicated && !own.card.embedded) else {
            return;
        };
        self.expect_outage(6 * FAILURE_TIMEOUT, true);
        let deadline = self.now() + 4 * FAILURE_TIMEOUT;
        if self.reconfigure(Deed::RetireServer(old.log.id, old.card.name()), || {}).await != Some(true) {
            return;
        }
        self.until(|| old.process.is_dead() || self.now() > deadline).await;
        if node.log().is_some() || node.seat.get().is_some() {
            return;
        }
        self.probe(Probe::ServerRetired);
        let process = self.start_server(node.index, Kind::Standby);
        self.until(|| node.server().is_some() || process.is_dead()).await;
        let Some(new) = node.server().filter(|own| own.card.standby) else { return };
        self.dawdle(FAILURE_TIMEOUT).await;
        let log = new.log.clone();
        let added = self
            .reconfigure(Deed::AddServer(log.id, new.card.name()), move || log.uninvited.set(false))
            .await;
        // An ordinary server may have adopted its log meanwhile.
        new.log.uninvited.update(|was| was || (added == Some(false) && !process.is_dead()));
        let deadline = self.now() + FAILURE_TIMEOUT;
        self.until(|| !new.is_standby() || self.now() > deadline).await;
        self.probe_if(!new.is_standby(), Probe::StandbyAdded);
        let is_due = added == Some(true) && !process.is_dead() && self.weather.is_calm_since(Duration::ZERO);
        self.check(
            Reconfigured
                .demands(!(is_due && new.is_standby()), || "a standby was added, and stays one".into()),
        );
        if new.is_standby() {
            new.node.borrow_mut().handle_leave();
        }
    }

    async fn reconfigure(self: &Rc<Self>, deed: Deed, committing: impl FnOnce() + 'static) -> Option<bool> {
        let (process, outcome) = (self.process("operator"), Rc::new(Cell::new(None)));
        let (own, own_outcome) = (process.clone(), outcome.clone());
        self.launch(&process, async move {
            let Ok(client) = Client::open(&own, None).await else { return };
            own_outcome.set(carry_out(&client, vec![deed], committing).await);
            let _ = client.close().await;
        });
        self.until(|| process.is_dead()).await;
        outcome.get()
    }
}
