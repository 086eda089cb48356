//! What is small and must be agreed. Applying the same commands in the same order gives the same catalog,
//! and a command that has been overtaken changes nothing.

pub mod consensus;
mod lane;
mod members;
mod raft_log;
pub mod replica;
mod roster;
mod stream;
pub mod wire;

use std::collections::BTreeMap;

pub use lane::{LaneKey, LaneState, Outcome, Turned, TxKey};
pub use members::{Members, VOTERS_MAX};
use millpond_model::{BufferId, ClientId, GroupId, Result, Serial, StepKey, StreamChange, error};
pub use roster::{Arrival, Fate, Roster, Seats};
use serde::{Deserialize, Serialize};
pub use stream::{Reader, Stream};

use crate::{
    journal::{Contents, Cursor, Flow, Mark, StepEntry, StreamContents},
    message::{Role, Turn},
    peer::Entrant,
    vote::{Failure, Seq},
};

const LOSSES_MAX: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// The newest commit's.
    pub serial: Serial,
    pub members: Members,
    pub roster: Roster,
    pub streams: BTreeMap<String, Stream>,
    /// The steps, listed or not, whose records the servers keep.
    pub buffered: BTreeMap<Serial, Buffered>,
    pub lanes: BTreeMap<LaneKey, LaneState>,
    /// Removals that the directory does not show yet.
    pub cuts: BTreeMap<u64, Cut>,
    cuts_made: u64,
    /// Committed steps that were lost, for the next `resume` to name.
    pub losses: Vec<Loss>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Buffered {
    pub key: StepKey,
    pub tx: TxKey,
    pub bytes: u64,
}

/// Removes a stream's steps with numbers in `first..=last` that were committed by then, wherever they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub stream: String,
    pub first: u64,
    pub last: u64,
    committed_by: Serial,
    pub damaged: bool,
}

impl Cut {
    pub fn covers(&self, stream: &str, number: u64, serial: Serial) -> bool {
        self.stream == stream && (self.first..=self.last).contains(&number) && serial <= self.committed_by
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The stream, if a step of it is known to have been committed and damaged.
    pub damaged: Option<String>,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Epoch(u64),
    Enlist(Box<Entrant>),
    /// Makes a member a voter.
    Seat(BufferId),
    Dismiss {
        member: BufferId,
        dead: bool,
    },

    /// Clients arrive, or move to new homes. One whose group refuses it is left out.
    Admit(Vec<Arrival>),
    Become(ClientId, Role),
    Close {
        client: ClientId,
        clean: bool,
    },
    Gone(Vec<ClientId>),
    Disband(GroupId),
    /// Whether `millpond run` will start writers that join from now on again if they die.
    Retrying(bool),

    Configure {
        stream: String,
        change: StreamChange,
    },
    /// Makes the group the stream's owner, and aborts what the earlier owner left undecided.
    Fence(LaneKey),
    /// Fences a group that came too late: a newer one owns the stream.
    Yield(LaneKey),
    /// The group has begun a step in this round.
    Open {
        lane: LaneKey,
        round: u64,
    },
    Commit {
        lane: LaneKey,
        seq: Seq,
        number: u64,
        bytes: u64,
    },
    /// Also aborts the lane's undecided transactions before `seq`.
    Abort {
        lane: LaneKey,
        seq: Seq,
        failure: Failure,
    },
    Resume {
        lane: LaneKey,
        round: u64,
        step: Result<Option<StepKey>>,
    },
    Rewind {
        lane: LaneKey,
        round: u64,
        keep_up_to: Option<u64>,
    },
    Finish {
        stream: String,
    },
    /// The group writes no more. `ending` is `Closed`, `Lost`, or `Open` if it will be started again.
    Leave {
        lane: LaneKey,
        ending: Flow,
        forget: bool,
    },
    /// Nobody will restart the writers that died.
    GiveUp,
    Follow {
        stream: String,
        id: u64,
        name: Option<String>,
        client: Option<ClientId>,
        cursor: Cursor,
    },
    Unfollow {
        stream: String,
        id: u64,
    },
    ForgetFollower {
        stream: String,
        name: String,
    },
    Remove {
        stream: String,
        number: Option<u64>,
    },
    Lose {
        step: StepKey,
        cause: String,
    },
    /// Lists a displaced step that is still in the directory again, since what displaced it is gone.
    Restore {
        step: StepKey,
        bytes: u64,
    },
    /// The directory shows these cuts.
    Journaled {
        cuts: Vec<u64>,
    },
    /// The servers need no longer keep these steps.
    Drop(Vec<Serial>),
}

/// What a command did, for those who keep the steps' data.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Committed(StepKey, TxKey),
    Removed(StepKey),
    Dropped(TxKey),
    /// A member has left this group.
    Ailing(GroupId),
    /// The directory may have to change for this stream.
    Changed(String),
    /// A follower moved, which the directory may learn at leisure.
    Moved(String),
}

impl Catalog {
    pub fn apply(&mut self, command: Command, effects: &mut Vec<Effect>) {
        match command {
            Command::Epoch(epoch) => {
                self.serial = self.serial.max(Serial { epoch, count: 0 });
                self.roster.begin_epoch(epoch);
            }
            Command::Enlist(entrant) => self.members.enlist(&entrant),
            Command::Seat(member) => self.members.seat(member),
            Command::Dismiss { member, dead } => self.members.dismiss(member, dead),
            Command::Admit(arrivals) => arrivals.into_iter().for_each(|arrival| self.roster.admit(arrival)),
            Command::Become(client, role) => self.roster.promote(client, role),
            Command::Close { client, clean } => {
                self.roster.depart(client, if clean { Fate::Closed } else { Fate::Died }, effects)
            }
            Command::Gone(clients) => clients.into_iter().for_each(|client| self.see_off(client, effects)),
            Command::Disband(group) => drop(self.roster.groups.remove(&group)),
            Command::Retrying(retrying) => self.roster.retrying = retrying,
            Command::Drop(serials) => {
                let dropped = serials.iter().filter_map(|serial| self.buffered.remove(serial));
                effects.extend(dropped.map(|step| Effect::Dropped(step.tx)));
            }
            Command::Configure { stream, change } => self.change(&stream, effects, |stream| {
                stream.state.options = change.applied_to(stream.state.options);
            }),
            Command::Fence(lane) => self.fence(lane, effects),
            Command::Yield(lane) => self.lanes.entry(lane).or_default().fence(),
            Command::Open { lane, round } => {
                self.lanes.entry(lane.clone()).or_default().opened_round = Some(round);
                self.change(&lane.stream, effects, |stream| stream.add_writer(lane.group));
            }
            Command::Commit { lane, seq, number, bytes } => self.commit(lane, seq, number, bytes, effects),
            Command::Abort { lane, seq, failure } => self.lanes.entry(lane).or_default().abort(seq, failure),
            Command::Resume { lane, round, step } => {
                let state = self.lanes.entry(lane).or_default();
                if state.may_turn(round) {
                    let warnings = self.losses.drain(..).map(|loss| loss.text).collect();
                    state.turn(round, Turned { turn: Turn::Resume, step, warnings });
                }
            }
            Command::Rewind { lane, round, keep_up_to } => {
                let state = self.lanes.entry(lane.clone()).or_default();
                if state.may_turn(round) {
                    state.turn(
                        round,
                        Turned { turn: Turn::Rewind(keep_up_to), step: Ok(None), warnings: vec![] },
                    );
                    self.cut(
                        &lane.stream,
                        keep_up_to.map_or(0, |kept| kept.saturating_add(1)),
                        u64::MAX,
                        false,
                        effects,
                    );
                    self.change(&lane.stream, effects, |stream| stream.forget_displaced_above(keep_up_to));
                }
            }
            Command::Finish { stream } => {
                self.change(&stream, effects, |stream| stream.state.flow = Flow::Finished)
            }
            Command::Leave { lane, ending, forget } => {
                if forget {
                    self.lanes.remove(&lane);
                }
                self.change(&lane.stream, effects, |stream| {
                    stream.remove_writer(lane.group, ending);
                    stream.owner.take_if(|owner| forget && *owner == lane.group);
                });
            }
            Command::GiveUp => {
                for name in self.deserted_streams().cloned().collect::<Vec<_>>() {
                    self.change(&name, effects, |stream| stream.state.flow = Flow::Lost);
                }
            }
            Command::Follow { stream, id, name, client, cursor } => {
                self.update(&stream, effects, |stream| stream.follow(id, Reader { name, client, cursor }));
                effects.push(Effect::Moved(stream));
            }
            Command::Unfollow { stream, id } => self.change(&stream, effects, |stream| {
                stream.readers.remove(&id);
            }),
            Command::ForgetFollower { stream, name } => self.change(&stream, effects, |stream| {
                stream.state.followers.remove(&name);
            }),
            Command::Remove { stream, number: Some(number) } => {
                self.cut(&stream, number, number, false, effects)
            }
            Command::Remove { stream, number: None } => {
                self.cut(&stream, 0, u64::MAX, false, effects);
                self.change(&stream, effects, |stream| stream.state = Default::default());
            }
            Command::Lose { step, cause } => {
                if self.lists(&step) {
                    self.cut(&step.stream, step.number, step.number, true, effects);
                    self.note_loss(
                        Some(step.stream.clone()),
                        format!("{step} was committed, and is lost: {cause}"),
                    );
                }
            }
            Command::Restore { step, bytes } => self.change(&step.stream, effects, |stream| {
                stream.restore(step.number, StepEntry { serial: step.serial, bytes });
            }),
            Command::Journaled { cuts } => self.cuts.retain(|id, _| !cuts.contains(id)),
        }
    }

    pub fn outcome(&self, tx: &TxKey) -> Outcome<'_> {
        match self.lanes.get(&tx.lane) {
            Some(state) => state.outcome(tx.seq),
            None if self.roster.groups.contains_key(&tx.lane.group) => Outcome::Undecided,
            None => Outcome::Forgotten,
        }
    }

    pub fn lanes_of(&self, group: GroupId) -> impl Iterator<Item = &LaneKey> {
        let lanes = self.lanes.range(LaneKey { group, stream: String::new() }..).map(|(lane, _)| lane);
        lanes.take_while(move |lane| lane.group == group)
    }

    /// Whether this very commit of the step is one of its stream's steps.
    pub fn lists(&self, step: &StepKey) -> bool {
        self.find(&step.stream, Some(step.number)).is_some_and(|listed| listed.serial == step.serial)
    }

    /// A step by number, or the highest.
    pub fn find(&self, stream: &str, number: Option<u64>) -> Option<StepKey> {
        let steps = &self.streams.get(stream)?.steps;
        let (&number, entry) =
            number.map_or_else(|| steps.last_key_value(), |number| steps.get_key_value(&number))?;
        Some(StepKey { stream: stream.to_owned(), number, serial: entry.serial })
    }

    pub fn cut_of(&self, stream: &str, number: u64, serial: Serial) -> Option<&Cut> {
        self.cuts.values().find(|cut| cut.covers(stream, number, serial))
    }

    /// Streams whose writers died and were to be started again.
    pub fn deserted_streams(&self) -> impl Iterator<Item = &String> {
        let deserted = |stream: &Stream| stream.state.flow == Flow::Open && stream.writers.is_empty();
        self.streams.iter().filter(move |(_, stream)| deserted(stream)).map(|(name, _)| name)
    }

    /// A new cluster starts from what the directory holds.
    fn load(&mut self, contents: &Contents) {
        for (name, stored) in &contents.streams {
            self.streams.insert(name.clone(), Stream::from(stored.clone()));
            if let Some(Mark { card, .. }) =
                contents.mark.as_ref().filter(|_| stored.state.flow == Flow::Open)
            {
                let cause =
                    format!("their buffer, {} on node {}, is not here", card.folder.display(), card.name());
                self.note_unknown_losses(name, &cause);
            }
        }
    }

    /// Goes on with the `survivors`, of which `leader` is the only voter.
    fn recover(&mut self, leader: BufferId, survivors: &[BufferId], contents: &Contents) {
        let newest = self.serial;
        let is_ahead = |stored: &StreamContents| stored.steps.values().any(|step| step.serial > newest);
        let outdated = self.members.go_on_with(leader, survivors) || contents.streams.values().any(is_ahead);
        if !outdated {
            return;
        }
        // Outcomes may have been reported that this catalog lacks, so no writer can go on from where it is.
        for client in self.roster.clients.keys().copied().collect::<Vec<_>>() {
            self.see_off(client, &mut Vec::new());
        }
        self.lanes.values_mut().for_each(LaneState::fence);
        for (name, stored) in &contents.streams {
            if is_ahead(stored) || !self.streams.contains_key(name) {
                self.streams.insert(name.clone(), Stream::from(stored.clone()));
            }
            if stored.state.flow == Flow::Open || self.streams[name].state.flow == Flow::Open {
                self.note_unknown_losses(name, "more nodes were lost than there were copies");
            }
        }
    }

    fn note_unknown_losses(&mut self, name: &str, cause: &str) {
        let steps = self.streams[name].highest().map_or(String::new(), |last| format!(" after step {last}"));
        self.note_loss(
            None,
            format!("any steps of {name:?}{steps} that were committed and not drained are lost: {cause}"),
        );
    }

    fn see_off(&mut self, client: ClientId, effects: &mut Vec<Effect>) {
        self.roster.depart(client, Fate::Died, effects);
        let Some(alone) = self.roster.clients.remove(&client).map(|gone| gone.seats.alone) else { return };
        if self.lanes_of(alone).next().is_none() {
            self.roster.groups.remove(&alone);
        }
        effects.push(Effect::Ailing(alone));
    }

    fn note_loss(&mut self, damaged: Option<String>, text: String) {
        if self.losses.len() < LOSSES_MAX {
            self.losses.push(Loss { damaged, text });
        }
    }

    fn fence(&mut self, lane: LaneKey, effects: &mut Vec<Effect>) {
        if self.lanes.entry(lane.clone()).or_default().fenced {
            return;
        }
        let earlier = self.streams.entry(lane.stream.clone()).or_default().owner.replace(lane.group);
        if let Some(group) = earlier.filter(|&earlier| earlier != lane.group) {
            self.lanes.entry(LaneKey { group, stream: lane.stream.clone() }).or_default().fence();
            self.change(&lane.stream, effects, |stream| {
                // The newcomer stands in for the earlier writers, so followers wait for it.
                if stream.writers.remove(&group) {
                    stream.writers.insert(lane.group);
                }
            });
        }
    }

    fn commit(&mut self, lane: LaneKey, seq: Seq, number: u64, bytes: u64, effects: &mut Vec<Effect>) {
        let state = self.lanes.entry(lane.clone()).or_default();
        if state.fenced || state.next != seq {
            return;
        }
        let name = &lane.stream;
        let stream = self.streams.entry(name.clone()).or_default();
        let refusal = stream.refusal(name, number).or_else(|| {
            let finished =
                error!(Invalid, "step {number} of {name:?} came after finish(); resume or rewind to go on");
            (stream.state.flow == Flow::Finished).then(|| finished.at_step(number))
        });
        if let Some(error) = refusal {
            return state.abort(seq, error.into());
        }
        state.commit(seq);
        self.serial.count += 1;
        let serial = self.serial;
        let step = StepKey { stream: name.clone(), number, serial };
        let tx = TxKey { lane: lane.clone(), seq };
        self.buffered.insert(serial, Buffered { key: step.clone(), tx: tx.clone(), bytes });
        effects.push(Effect::Committed(step, tx));
        self.change(name, effects, |stream| stream.insert(number, StepEntry { serial, bytes }));
    }

    fn cut(&mut self, name: &str, first: u64, last: u64, damaged: bool, effects: &mut Vec<Effect>) {
        self.cuts_made += 1;
        self.cuts.insert(
            self.cuts_made,
            Cut { stream: name.to_owned(), first, last, committed_by: self.serial, damaged },
        );
        if let Some(stream) = self.streams.get_mut(name) {
            for number in stream.steps.range(first..=last).map(|(&number, _)| number).collect::<Vec<_>>() {
                effects.push(Effect::Removed(stream.remove(name, number)));
            }
        }
        effects.push(Effect::Changed(name.to_owned()));
    }

    fn change(&mut self, name: &str, effects: &mut Vec<Effect>, change: impl FnOnce(&mut Stream)) {
        self.update(name, effects, change);
        effects.push(Effect::Changed(name.to_owned()));
    }

    /// Every change to a stream ends here, so retention always holds and nothing empty is kept.
    fn update(&mut self, name: &str, effects: &mut Vec<Effect>, change: impl FnOnce(&mut Stream)) {
        let stream = self.streams.entry(name.to_owned()).or_default();
        change(stream);
        effects.extend(stream.trim(name).into_iter().map(Effect::Removed));
        if stream.is_unused() {
            self.streams.remove(name);
        }
    }
}
