//! Sub-transactions: parts of a step that some ranks write, and that may fail and be written again.

use millpond_model::{Error, Result, bail, error, names};

use super::{DraftId, Session, Taker, drafts::Draft};
use crate::{
    message::Request,
    vote::{Body, Party, StepVote, SubVote},
};

impl Session {
    /// A name that this rank has used in the step begins its next try, which replaces the last.
    pub fn begin_sub(
        &mut self,
        id: DraftId,
        name: &str,
        mut party: Party,
        optional: bool,
    ) -> Result<DraftId> {
        let draft = &self.drafts[&id];
        draft.check_open()?;
        let step = draft.step.as_ref().filter(|_| draft.sub.is_none());
        let step =
            step.ok_or_else(|| error!(Invalid, "only a step has sub-transactions, not {}", draft.title()))?;
        let is_open = |(child, own): (DraftId, &Draft)| {
            own.sub.as_ref().is_some_and(|sub| sub.name == name) && self.is_open(child)
        };
        let checked = names::check_label("sub-transaction", name).and_then(|()| {
            if self.children_of(id).any(is_open) {
                bail!(Exists, "it is open in this process; commit or abort it before writing it again");
            }
            settle(&mut party, self.rank(&draft.lane), self.size(&draft.lane))
        });
        let context =
            || format!("cannot begin the sub-transaction {:?} of {}", names::shorten(name), draft.title());
        checked.map_err(|error| draft.about(error.context(context())))?;

        let attempt = step.subs.iter().find(|sub| sub.name == name).map_or(0, |sub| sub.attempt + 1);
        let sub = SubVote { name: name.to_owned(), attempt, party, optional, body: Err(String::new()) };
        let own = StepVote { stream: step.stream.clone(), number: step.number, ..StepVote::default() };
        let subs = &mut self.get(id).step.as_mut().expect("it is a step").subs;
        subs.retain(|earlier| earlier.name != name);
        subs.push(sub.clone());
        Ok(self.add_draft(Draft { step: Some(own), sub: Some(sub), parent: Some(id), ..Draft::default() }))
    }

    pub(super) fn pledge(&mut self, id: DraftId, body: Result<Body>) {
        let (refusal, body) = (body.as_ref().err().cloned(), body.map_err(|error| error.to_string()));
        self.leave_in_step(id, body.clone());
        self.send(self.pledge_of(id, body), Taker::Draft(id));
        if let Some(error) = refusal {
            self.get(id).stage = super::drafts::Stage::Decided(Err(error));
        }
    }

    fn pledge_of(&self, id: DraftId, body: Result<Body, String>) -> Request {
        let draft = &self.drafts[&id];
        let sub = SubVote { body, ..draft.sub.clone().expect("it is one") }.into();
        Request::Pledge { lane: draft.lane.clone(), seq: draft.seq, part: draft.part(), sub }
    }

    /// False if the step has voted.
    fn leave_in_step(&mut self, id: DraftId, body: Result<Body, String>) -> bool {
        let Draft { parent: Some(parent), sub: Some(sub), .. } = &*self.drafts[&id] else { return false };
        let (parent, name, attempt) = (*parent, sub.name.clone(), sub.attempt);
        let step =
            self.drafts.get_mut(&parent).filter(|step| !step.is_voted()).and_then(|step| step.step.as_mut());
        let Some(step) = step else { return false };
        if let Some(sub) = step.subs.iter_mut().find(|sub| (&sub.name, sub.attempt) == (&name, attempt)) {
            sub.body = body;
        }
        true
    }

    /// A failure that the program hears of must hold. So it goes into the vote, or else the whole's outcome is awaited.
    pub(super) fn judged(&mut self, request: u64, result: Result<(), String>) {
        let Some(&(_, Taker::Draft(id))) = self.open.get(&request) else { return };
        let Some(draft) = self.drafts.get(&id).filter(|_| !self.is_decided(id)) else {
            return result.err().into_iter().for_each(|reason| self.forgo_tries(request, reason));
        };
        let failed =
            |reason: String| -> Error { draft.about(error!(Aborted, "{} failed: {reason}", draft.title())) };
        let outcome = result.clone().map_err(failed);
        if let Err(reason) = result {
            if !self.leave_in_step(id, Err(reason.clone())) {
                return;
            }
            // Or else a later root might tell the other members that it stands.
            self.send(self.pledge_of(id, Err(reason)), Taker::Nobody);
        }
        self.conclude_draft(id, outcome);
    }

    /// A try that stood has been lost since. The program has gone on, so members that try again must not wait for it.
    fn forgo_tries(&mut self, request: u64, reason: String) {
        let mut pledges = self.open.range(request..).filter_map(|(_, (request, _))| match &**request {
            Request::Pledge { lane, seq, part, sub } => Some(((lane, *seq, *part, &sub.name), sub)),
            _ => None,
        });
        let Some((key @ (lane, seq, part, _), sub)) = pledges.next() else { return };
        if sub.body.is_ok() && pledges.all(|later| later.0 != key) {
            let sub = SubVote { attempt: SubVote::NO_MORE, body: Err(reason), ..SubVote::clone(sub) }.into();
            self.send(Request::Pledge { lane: lane.clone(), seq, part, sub }, Taker::Nobody);
        }
    }
}

/// Checks who takes part, and sorts a list.
fn settle(party: &mut Party, rank: u32, size: u32) -> Result<()> {
    match party {
        &mut Party::Count(count) if count == 0 || count > size => {
            bail!(Invalid, "its count is {count}, and must be from 1 to the group's size, {size}")
        }
        Party::Count(_) => {}
        Party::Ranks(ranks) => {
            ranks.sort_unstable();
            ranks.dedup();
            if let Some(highest) = ranks.last().filter(|&&highest| highest >= size) {
                bail!(Invalid, "its list has rank {highest}, which is not in a group of size {size}");
            }
            if ranks.binary_search(&rank).is_err() {
                bail!(Denied, "rank {rank} is not on its list; only those that are declare it");
            }
        }
    }
    Ok(())
}
