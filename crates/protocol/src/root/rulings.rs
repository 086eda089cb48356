//! Answers a group's questions with the first ruling that a member offers.

use millpond_model::{ClientId, error};

use super::{
    Root,
    requests::{Served, or_answer},
};
use crate::{
    catalog::Command,
    message::{Answer, Lane},
    ruling::{Question, Ruling},
};

impl Root {
    pub(super) fn rule(&mut self, client: ClientId, question: &Question, call: u64, offer: Ruling) -> Served {
        let group = or_answer!(self.seat_in(client, &Lane::default())).0.group;
        let find = |root: &Self| root.catalog().roster.groups.get(&group)?.rulings.get(question)?.find(call);
        if find(self).is_none() && offer.until > call {
            self.propose(Command::Rule { group, question: question.clone(), call, offer })?;
        }
        Some(
            find(self).unwrap_or_else(|| Err(error!(Invalid, "the offer covers no call"))).map(Answer::Ruled),
        )
    }
}
