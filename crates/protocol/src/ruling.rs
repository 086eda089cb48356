//! Questions that every member of a group asks equally often, and that all must hear answered alike.
//!
//! Each member counts its calls. The first to come to a call that has no ruling offers one, and the catalog keeps it for
//! the others. So nobody waits for another member, and a ruling that covers many calls spares all of them a message.

use std::collections::BTreeMap;

use millpond_model::{Result, bail};
use serde::{Deserialize, Serialize};

/// How many runs of yes are remembered for members that are behind.
const HISTORY_MAX: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Question {
    /// Whether to write a checkpoint in this stream.
    Due(String),
    Stop,
}

/// The answer to a call, and to those after it and before `until`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ruling {
    pub yes: bool,
    pub until: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rulings {
    /// Every call before this has its answer.
    until: u64,
    /// From the first call of each run to just after its last.
    yeses: BTreeMap<u64, u64>,
    forgotten: u64,
}

impl Rulings {
    pub(crate) fn find(&self, call: u64) -> Option<Result<Ruling>> {
        let ruling = || match self.yeses.range(..=call).next_back() {
            _ if call < self.forgotten => {
                bail!(
                    Invalid,
                    "this rank is over {HISTORY_MAX} checkpoints behind another; every member must call due() equally often"
                )
            }
            Some((_, &until)) if call < until => Ok(Ruling { yes: true, until }),
            _ => {
                let next = self.yeses.range(call..).next();
                Ok(Ruling { yes: false, until: next.map_or(self.until, |(&first, _)| first) })
            }
        };
        (call < self.until).then(ruling)
    }

    /// Changes nothing if the call has an answer.
    pub(crate) fn offer(&mut self, call: u64, Ruling { yes, until }: Ruling) {
        if call < self.until || until <= call {
            return;
        }
        self.until = until;
        match self.yeses.values_mut().next_back() {
            _ if !yes => {}
            Some(end) if *end == call => *end = until,
            _ => _ = self.yeses.insert(call, until),
        }
        if self.yeses.len() > HISTORY_MAX {
            self.forgotten = self.yeses.pop_first().map_or(0, |(_, end)| end);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn members_hear_the_same_in_any_order_of_calls(
            turns in prop::collection::vec((0..3usize, any::<bool>(), 1..6u64), 0..300),
        ) {
            let (mut rulings, mut members) = (Rulings::default(), <[(Ruling, Vec<bool>); 3]>::default());
            for (member, yes, calls) in turns {
                let (ruling, heard) = &mut members[member];
                let call = heard.len() as u64;
                if call >= ruling.until {
                    rulings.offer(call, Ruling { yes, until: call + calls });
                    *ruling = rulings.find(call).unwrap().unwrap();
                }
                heard.push(ruling.yes);
            }
            let longest = &members.iter().max_by_key(|(_, heard)| heard.len()).unwrap().1;
            prop_assert!(members.iter().all(|(_, heard)| longest.starts_with(heard)));
        }
    }

    #[test]
    fn a_forgotten_yes_is_never_called_a_no() {
        let mut rulings = Rulings::default();
        (0..1000).for_each(|call| rulings.offer(call, Ruling { yes: call % 2 == 0, until: call + 1 }));
        assert!(rulings.find(0).unwrap().is_err() && rulings.find(1000).is_none());
        let known = (0..1000).filter_map(|call| Some((call, rulings.find(call)?.ok()?)));
        assert_eq!(known.filter(|(call, ruling)| ruling.yes == (call % 2 == 0)).count(), 2 * HISTORY_MAX + 1);
    }
}
