//! General transactions, or *pacts*: any steps of any streams, and deeds.

use std::task::Poll;

use millpond_model::{Result, StepKey, StoreId, bail, error, names};

use super::{DraftId, Session, Ticket, drafts::Draft, lanes::UNDECIDED_MAX};
use crate::{
    catalog::{Seats, TxKey},
    deal::{Deed, Partners},
    message::{Claiming, Lane},
    table::call::Owner,
    vote::{Seq, Terms, Vote},
};

/// A process has so many undecided transactions without a label, each in a lane of its own, before it waits.
const UNLABELLED_MAX: usize = 64;

/// Where a group's transaction began that also uses this store.
#[derive(Clone, Debug)]
pub struct Origin {
    store: StoreId,
    lane: String,
    seq: Seq,
}

/// How a transaction begins in one store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pact<'a> {
    pub label: Option<&'a str>,
    pub alone: bool,
    pub partial: bool,
    /// The library makes it for itself.
    pub inner: bool,
    /// If it began in another.
    pub origin: Option<&'a Origin>,
}

impl Session {
    /// It takes no message, and raises no earlier failure. A client's first waits for a server.
    pub fn begin_pact(&mut self, pact: Pact) -> Poll<Result<DraftId>> {
        self.check_writable("begin a transaction")?;
        std::task::ready!(self.poll_first_write());
        let origin = pact.origin.filter(|_| !pact.alone);
        let lane = match (origin, pact.label) {
            (Some(origin), _) => self.lane_from(origin),
            (None, Some(label)) => Lane::labelled(label, pact.alone)?,
            (None, None) if pact.inner => std::task::ready!(self.free_lane(Lane::inner)),
            (None, None) if pact.alone && self.hello.life.is_some() => self.unopened_lane(),
            (None, None) if pact.alone => std::task::ready!(self.free_lane(|at| Lane::unlabelled(at, true))),
            (None, None) => Lane::unlabelled(0, false),
        };
        self.forfeit_skipped_beside(&lane);
        let state = self.lane(&lane);
        if state.undecided >= UNDECIDED_MAX {
            return Poll::Pending;
        }
        // A member may have aborted an earlier one before it came to this store. So all count as the first store does.
        let since = origin.map(|origin| std::mem::replace(&mut state.next, origin.seq));
        let vote =
            Vote { terms: Terms { partial: pact.partial, since, ..Terms::default() }, ..Vote::default() };
        let (seq, is_branch) = (self.next_seq(&lane), pact.origin.is_some());
        Poll::Ready(Ok(self.add_draft(Draft { lane, seq, vote, is_branch, ..Draft::default() })))
    }

    fn lane_from(&mut self, Origin { store, lane, seq }: &Origin) -> Lane {
        let mut lane = Lane::joined(*store, lane);
        // That store has been opened again, and counts from the start.
        while self.lane(&lane).next > *seq {
            lane.stream.insert(2, '+');
        }
        lane
    }

    /// The same in every life, whenever outcomes arrive.
    fn unopened_lane(&self) -> Lane {
        let is_open =
            |lane: &Lane| self.drafts.iter().any(|(&id, own)| own.lane == *lane && self.is_open(id));
        (0..).map(|at| Lane::unlabelled(at, true)).find(|lane| !is_open(lane)).expect("only some are open")
    }

    fn free_lane(&self, lane_at: impl Fn(usize) -> Lane) -> Poll<Lane> {
        let is_open = |id, draft: &Draft| draft.step.is_none() && self.is_open(id);
        let limit = UNLABELLED_MAX + self.drafts.iter().filter(|(id, draft)| is_open(**id, draft)).count();
        let mut lanes = (0..limit).map(lane_at);
        lanes.find(|lane| !self.has_undecided(lane)).map_or(Poll::Pending, Poll::Ready)
    }

    pub fn origin(&self, pact: DraftId, store: StoreId) -> Origin {
        Origin { store, lane: self.drafts[&pact].lane.stream.clone(), seq: self.drafts[&pact].seq }
    }

    /// This member of an open transaction, as tables know it.
    pub fn owner(&self, pact: DraftId) -> Result<Owner> {
        self.check_open(pact)?;
        let welcome = self.welcome.as_ref().ok_or_else(|| error!(Unavailable, "the server has stopped"))?;
        let Draft { lane, seq, .. } = &*self.drafts[&pact];
        let group = welcome.group.map(|group| (group, self.rank(lane)));
        let (lane, rank) = Seats { group, alone: welcome.tenure, lasting: welcome.lasting }.in_lane(lane);
        Ok(Owner { tx: TxKey::new(lane, *seq), rank })
    }

    /// Whether it is this process's alone, has ended here, and has no outcome yet. It may have been forgotten.
    pub fn is_due_alone(&self, pact: DraftId) -> bool {
        self.drafts.get(&pact).is_some_and(|draft| draft.lane.alone)
            && !self.is_open(pact)
            && !self.is_decided(pact)
    }

    pub fn check_open(&self, id: DraftId) -> Result<()> {
        self.drafts[&id].check_open()
    }

    /// Raises a failure from the background. The program may make the same call again.
    fn check_pact(&mut self, pact: DraftId) -> Result<()> {
        self.check_open(pact)?;
        let failure = self.take_failure().or_else(|| self.take_trouble());
        self.get(pact).consequent = failure.is_some();
        failure.map_or(Ok(()), Err)
    }

    /// Begins a step inside it. A caller that stops waiting releases the ticket if it has one.
    pub fn begin_in(
        &mut self,
        pact: DraftId,
        stream: &str,
        number: u64,
        ticket: &mut Option<Ticket>,
    ) -> Poll<Result<DraftId>> {
        let lane = Lane { stream: stream.to_owned(), alone: self.drafts[&pact].lane.alone };
        self.check_open(pact)?;
        std::task::ready!(self.ask_leave(&lane, number, ticket))?;
        self.check_pact(pact)?;
        self.lane(&lane).undecided += 1;
        Poll::Ready(Ok(self.add_step(&lane, number, Some(pact))))
    }

    /// Asks for a step. The answer goes to [`Self::claimed`], or else the request to [`Self::unclaim`].
    pub fn claim(&mut self, pact: DraftId, stream: &str, name: &str, until_finish: bool) -> Result<Claiming> {
        names::check_label("claimant", name)?;
        self.check_pact(pact)?;
        let (draft, stream, name) = (self.get(pact), stream.to_owned(), name.to_owned());
        draft.claims_made += 1;
        Ok(Claiming {
            lane: draft.lane.clone(),
            seq: draft.seq,
            count: draft.claims_made,
            stream,
            name,
            until_finish,
        })
    }

    pub fn claimed(&mut self, pact: DraftId, claiming: &Claiming, step: StepKey) -> Result<()> {
        self.add_deed(pact, Deed::Have(step, claiming.name.clone()))
    }

    /// The next claim is the same one, which the other members may have made.
    pub fn unclaim(&mut self, pact: DraftId, claiming: &Claiming) {
        let draft = self.get(pact);
        draft.claims_made -= u32::from(draft.claims_made == claiming.count);
    }

    pub fn add_deed(&mut self, pact: DraftId, deed: Deed) -> Result<()> {
        self.check_open(pact)?;
        let deeds = &mut self.get(pact).vote.terms.deeds;
        if deeds.len() >= UNDECIDED_MAX {
            bail!(
                Full,
                "a transaction may claim, remove, add and retire {UNDECIDED_MAX} things; use several"
            );
        }
        deeds.push(deed);
        Ok(())
    }

    /// Just before its commit.
    pub fn set_partners(&mut self, pact: DraftId, partners: Partners) -> Result<()> {
        self.check_open(pact)?;
        self.get(pact).vote.terms.partners = Some(Box::new(partners));
        Ok(())
    }

    /// Lets the whole commit without members that have gone.
    pub fn allow_partial(&mut self, id: DraftId) {
        self.get(id).vote.terms.partial = true;
    }
}
