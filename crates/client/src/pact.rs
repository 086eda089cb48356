//! General transactions and sub-transactions.

use std::time::Duration;

use millpond_model::{Result, StoreId, bail};
use millpond_protocol::{
    deal::{Deed, Partners},
    message::{Answer, Claiming, Opened, Request},
    session::{Origin, Pact},
    table::call::Owner,
    vote::Party,
};

use crate::{Asked, Client, Reply, Transaction, shared::State, unexpected};

/// A step that a transaction has claimed. It stays readable while `hold` lives.
pub struct Claimed {
    pub step: Opened,
    pub hold: Asked,
    pub claiming: Claiming,
}

impl Client {
    pub fn begin_pact(&self, pact: Pact) -> Result<Transaction> {
        self.open_draft(|| "a transaction".to_owned(), |session, _| session.begin_pact(pact))?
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
    /// `store` is this one.
    pub fn origin(&self, store: StoreId) -> Result<Origin> {
        Ok(self.client.shared.enter()?.session.origin(self.id, store))
    }

    /// Why it is not open.
    pub fn check_open(&self) -> Result<()> {
        self.client.shared.enter()?.session.check_open(self.id)
    }

    pub fn allow_partial(&self) -> Result<()> {
        self.client.shared.enter().map(|mut state| state.session.allow_partial(self.id))
    }

    pub fn write(&self, stream: &str, number: u64) -> Result<Self> {
        let subject = || format!("step {number} of {stream:?}");
        self.client
            .open_draft(subject, |session, ticket| session.begin_in(self.id, stream, number, ticket))?
    }

    pub fn sub(&self, name: &str, party: Party, optional: bool) -> Result<Self> {
        let id = self.client.shared.enter()?.session.begin_sub(self.id, name, party, optional)?;
        Ok(self.part(id))
    }

    pub fn add_deed(&self, deed: Deed) -> Result<()> {
        self.client.shared.enter()?.session.add_deed(self.id, deed)
    }

    pub fn owner(&self) -> Result<Owner> {
        self.client.shared.enter()?.session.owner(self.id)
    }

    /// After its commit, for [`Client::settle_tables`].
    pub fn note_tables(&self) -> Result<()> {
        self.client.shared.enter().map(|mut state| state.tabled.push(self.id))
    }

    pub fn set_partners(&self, partners: Partners) -> Result<()> {
        self.client.shared.enter()?.session.set_partners(self.id, partners)
    }

    /// `None` once the stream has ended.
    pub fn claim(
        &self,
        stream: &str,
        name: &str,
        until_finish: bool,
        limit: Option<Duration>,
    ) -> Result<Option<Claimed>> {
        let shared = &self.client.shared;
        let claiming = shared.enter()?.session.claim(self.id, stream, name, until_finish)?;
        let answer = self.ask_claim(&claiming, limit);
        match &answer {
            Ok(Some((step, _))) => shared.enter()?.session.claimed(self.id, &claiming, step.key.clone())?,
            Ok(None) => {}
            Err(_) => shared.enter()?.session.unclaim(self.id, &claiming),
        }
        Ok(answer?.map(|(step, hold)| Claimed { step, hold, claiming }))
    }

    /// An error if the servers have taken the claim back.
    pub fn check_claim(&self, claiming: &Claiming) -> Result<()> {
        self.ask_claim(claiming, Some(self.client.shared.timeout)).map(drop)
    }

    fn ask_claim(&self, claiming: &Claiming, limit: Option<Duration>) -> Result<Option<(Opened, Asked)>> {
        let (mut asked, stream) = (self.client.ask(Request::Claim(claiming.clone()))?, &claiming.stream);
        match asked.as_mut().map(|asked| asked.wait(limit)).transpose()? {
            Some(Reply::Answer(Answer::Step(step))) => Ok(step.zip(asked)),
            Some(Reply::Answer(other)) => Err(unexpected(&other)),
            Some(Reply::NotYet) => {
                bail!(Timeout, "no step of {stream:?} came free within {:?}", limit.unwrap_or_default())
            }
            Some(Reply::NoServer) | None => {
                bail!(Unavailable, "the server stopped during a claim on {stream:?}")
            }
        }
    }
}
