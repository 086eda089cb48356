//! A program's calls for a general transaction, in one store or two.

use std::{rc::Rc, time::Duration};

use millpond_model::{ErrorKind, Result};
use millpond_protocol::{
    deal::{Deed, Partners},
    message::{Answer, Request, Role},
    session::{DraftId, Pact},
};

use super::{Client, Step, Writer};
use crate::workload::Plan;

pub struct Transaction {
    /// The store that it began in comes first.
    branches: Vec<(Rc<Client>, DraftId)>,
    writers: Vec<Writer>,
    alone: bool,
    partial: bool,
}

impl Client {
    async fn begin_pact(&self, pact: Pact<'_>) -> Result<DraftId> {
        self.tell(self.attach(Role::Writer).await)?;
        self.tell(self.wait("a transaction to begin", |session| session.begin_pact(pact)).await)
    }
}

impl Transaction {
    pub async fn begin(client: &Rc<Client>, label: Option<&str>, alone: bool, partial: bool) -> Result<Self> {
        trace!(client.process, "begins a transaction");
        let draft = client.begin_pact(Pact { label, alone, partial, ..Pact::default() }).await?;
        Ok(Self { branches: vec![(client.clone(), draft)], writers: Vec::new(), alone, partial })
    }

    pub(crate) async fn draft_in(&mut self, client: &Rc<Client>) -> Result<DraftId> {
        if let Some((_, draft)) = self.branches.iter().find(|branch| branch.0.id == client.id) {
            return Ok(*draft);
        }
        let (first, draft) = &self.branches[0];
        let origin = first.session().origin(*draft, first.directory.id());
        let pact =
            Pact { alone: self.alone, partial: self.partial, origin: Some(&origin), ..Pact::default() };
        let draft = client.begin_pact(pact).await?;
        self.branches.push((client.clone(), draft));
        Ok(draft)
    }

    /// Writes all of this rank's part of a step.
    pub async fn write(&mut self, client: &Rc<Client>, plan: &Rc<Plan>, number: u64) -> Result<()> {
        trace!(client.process, "writes step {number} of {:?} in it, tag {}", plan.stream, plan.tag);
        let (pact, mut ticket) = (self.draft_in(client).await?, None);
        let begun = client
            .wait("a step to begin", |session| session.begin_in(pact, &plan.stream, number, &mut ticket));
        let begun = begun.await;
        client.release(ticket);
        self.writers.push(Writer::new(client, client.tell(begun)?, plan, number));
        self.writers.last().expect("it was just added").put_all().await
    }

    /// `None` also if no step comes free within `limit`.
    pub async fn claim(
        &mut self,
        client: &Rc<Client>,
        stream: &str,
        name: &str,
        limit: Duration,
    ) -> Result<Option<Step>> {
        let pact = self.draft_in(client).await?;
        let claiming = client.tell(client.with(|session| session.claim(pact, stream, name, false)))?;
        let (ticket, tenure) =
            (client.with(|session| session.call(Request::Claim(claiming.clone()))), client.tenure.get());
        let answer = client.wait_for("a claim", limit, |session| session.poll_answer(ticket)).await;
        if let Ok(Answer::Step(Some(opened))) = answer {
            let step = Step::held(client, opened, ticket, tenure);
            return match client
                .tell(client.with(|session| session.claimed(pact, &claiming, step.key.clone())))
            {
                Ok(()) => Ok(Some(step)),
                Err(error) => (step.close(), Err(error)).1,
            };
        }
        client.release(Some(ticket));
        match answer {
            Err(error) if !matches!(error.kind(), ErrorKind::Timeout | ErrorKind::WriterLost) => {
                client.tell(Err(error))
            }
            _ => Ok(None),
        }
    }

    pub async fn add_deed(&mut self, client: &Rc<Client>, deed: Deed) -> Result<()> {
        let pact = self.draft_in(client).await?;
        client.tell(client.with(|session| session.add_deed(pact, deed)))
    }

    /// It aborts if this fails.
    pub async fn commit(&self) -> Result<()> {
        if let Err(error) = self.introduce().await {
            self.abort();
            return Err(error);
        }
        self.writers.iter().for_each(Writer::prepare);
        let mut result = Ok(());
        for (client, draft) in &self.branches {
            trace!(client.process, "commits its transaction");
            result = result.and(client.tell(client.with(|session| session.commit(*draft))));
            client.world().dawdle(Duration::from_millis(20)).await;
        }
        self.writers.iter().for_each(Writer::conclude_reserved);
        result
    }

    async fn introduce(&self) -> Result<()> {
        let [(first, _), _, ..] = &self.branches[..] else { return Ok(()) };
        self.branches.iter().try_for_each(|(client, draft)| client.session().check_open(*draft))?;
        let store = |(client, _): &(Rc<Client>, _)| (client.directory.id(), client.directory.root().into());
        let (id, stores) = (first.world().id(), self.branches.iter().map(store).collect::<Vec<_>>());
        if first.rank == 0 {
            first.process.io(|| first.directory.open_joint(id)).await?;
        }
        self.branches.iter().enumerate().try_for_each(|(position, (client, draft))| {
            client.with(|session| {
                session.set_partners(*draft, Partners { id, stores: stores.clone(), position })
            })
        })
    }

    pub fn abort(&self) {
        for (client, draft) in &self.branches {
            trace!(client.process, "aborts its transaction");
            client.with(|session| session.abort(*draft, "as planned")).expect("it is not committed");
        }
        self.writers.iter().for_each(Writer::conclude_reserved);
    }

    /// Waits until it is committed in all its stores.
    pub async fn outcome(&self) -> Result<()> {
        for (client, draft) in &self.branches {
            let outcome = client.wait("an outcome", |session| session.poll_outcome(*draft)).await;
            // An abort in one store is one in all.
            for writer in
                self.writers.iter().filter(|writer| writer.client.id == client.id || outcome.is_err())
            {
                let heard = writer.client.world().history().heard(writer.plan.tag, client.rank, &outcome);
                client.world().check(heard);
            }
            client.tell(outcome)?;
        }
        Ok(())
    }

    /// Drops the handle, once it has been committed or aborted.
    pub fn forget(self) {
        self.writers.into_iter().for_each(Writer::forget);
        self.branches.into_iter().for_each(|(client, draft)| client.with(|session| session.forget(draft)));
    }
}
