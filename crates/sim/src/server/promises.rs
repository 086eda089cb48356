//! Pairs a server's answers with their requests, to hold it to what each answer means.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use millpond_model::{ClientId, StepKey};
use millpond_protocol::{
    journal::Change,
    message::{Answer, Request, ToClient, ToServer, Turn},
    node::{Job, Output},
};

use super::Shared;
use crate::{Probe, check::Fate};

pub(super) struct Promises {
    shared: Rc<Shared>,
    /// The requests that have no answer yet.
    open: BTreeMap<(ClientId, u64), Asked>,
}

struct Asked {
    request: Arc<Request>,
    at: Duration,
    /// The steps that one to drain is about.
    owed: Vec<StepKey>,
}

impl Promises {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, open: BTreeMap::new() }
    }

    pub fn asked(&mut self, client: ClientId, message: &ToServer) {
        let ToServer::Request { id, request } = message else { return };
        let history = self.shared.process.world.history();
        let owed = match &**request {
            Request::Drain { step: None } => history.listed.iter().cloned().collect(),
            Request::Drain { step: Some((stream, number)) } => {
                let mut steps = history.commits.values().map(|commit| &commit.step);
                steps
                    .rfind(|step| step.stream == *stream && step.number == *number)
                    .cloned()
                    .into_iter()
                    .collect()
            }
            Request::Vote { vote, .. } => {
                let tag =
                    vote.steps.first().and_then(|step| step.body.contribution.attrs.get("tag")?.as_i64());
                let decided = tag.is_some_and(|tag| history.commit_of(tag as usize).is_some());
                self.shared.process.world.probe_if(decided, Probe::VoteAnsweredBySuccessor);
                Vec::new()
            }
            _ => Vec::new(),
        };
        self.open.insert((client, *id), Asked { request: request.clone(), at: history.now, owed });
    }

    pub fn forget(&mut self, client: ClientId) {
        self.open.retain(|&(asker, _), _| asker != client);
    }

    pub fn given(&mut self, output: &Output) {
        let world = &self.shared.process.world;
        match output {
            Output::Send(client, ToClient::Reply { id, result }) => {
                if let (Some(asked), Ok(answer)) = (self.open.remove(&(*client, *id)), result) {
                    self.answered(*client, *id, &asked, answer);
                }
            }
            Output::Send(_, ToClient::Adrift(Some(_))) => world.probe(Probe::Adrift),
            Output::Send(_, ToClient::Recall) => world.probe(Probe::Recall),
            Output::Send(_, ToClient::Stalled(_)) => world.probe(Probe::Stalled),
            Output::Run(_, Job::Drain { changes, .. }) => {
                let lazy = |change: &Change| matches!(change, Change::Publish { step, .. } if step.stream.starts_with("lazy"));
                let is = |kind: fn(&Request) -> bool| self.open.values().any(|asked| kind(&asked.request));
                let for_room = is(|request| matches!(request, Request::Lease(need) if !need.ahead))
                    && !is(|request| matches!(request, Request::Drain { .. } | Request::Close { .. }));
                world.probe_if(for_room && changes.iter().any(lazy), Probe::EarlyDrain);
            }
            _ => {}
        }
    }

    fn answered(&self, client: ClientId, id: u64, Asked { request, at, owed }: &Asked, answer: &Answer) {
        let (world, log) = (&self.shared.process.world, &self.shared.log);
        let cluster = log.shadow.borrow().cluster();
        match (&**request, answer) {
            (_, Answer::Leased(extents)) if self.shared.process.machine.is_present(client) => {
                for &extent in extents {
                    world.check(log.pool.borrow_mut().uses.lease(client, id, extent));
                }
            }
            (_, Answer::Elsewhere) => world.probe(Probe::SentElsewhere),
            (Request::Drain { step }, _) => {
                if step.is_none() {
                    world.check(world.watch_drained_tables(cluster, *at));
                }
                world.check_durable(cluster, |history, durable| history.drained(owed, durable))
            }
            // Through another home the answer takes so long that a later rewind may be under way.
            (Request::Turn { lane, turn: Turn::Rewind(kept), .. }, _)
                if world.history().commits.values().any(|commit| commit.fate == Fate::Removed)
                    && self.shared.node.borrow_mut().status().root =>
            {
                world
                    .check_durable(cluster, |history, durable| history.rewound(&lane.stream, *kept, durable));
            }
            _ => {}
        }
    }
}
