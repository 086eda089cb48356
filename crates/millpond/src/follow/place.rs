//! Where a follower is in its stream, and how it finds the next step in an answer or in the directory.

use std::time::Instant;

use millpond_client::Asked;
use millpond_model::{Result, StepKey};
use millpond_protocol::{
    journal::{Flow, Waiter},
    message::{Answer, Following, Opened, Role},
};
use millpond_server::Watch;

use crate::access::{Access, unexpected};

pub(super) struct Place {
    /// Its position is past the step last given, which the server learns with the next request.
    pub following: Following,
    /// It has left word in the directory for the next server.
    pub waiting: bool,
    pub was_live: bool,
    pub released: bool,
    watch: Watch,
    /// The next step, asked for when the last was given.
    pub ahead: Option<Asked>,
    pub given_at: Option<Instant>,
}

pub(super) enum Found {
    Step(Opened, Option<Asked>),
    End,
    Nothing,
}

impl Place {
    pub fn new(following: Following) -> Self {
        Self {
            following,
            waiting: false,
            was_live: false,
            released: false,
            watch: Watch::default(),
            ahead: None,
            given_at: None,
        }
    }

    pub fn take(&mut self, answer: Answer, hold: Option<Asked>) -> Result<Found> {
        match answer {
            Answer::Step(Some(opened)) => Ok(Found::Step(opened, hold)),
            Answer::Step(None) => Ok(Found::End),
            Answer::Missed { error, cursor } => {
                self.following.cursor = cursor;
                Err(error)
            }
            other => Err(unexpected(&other)),
        }
    }

    pub fn leave_word(&mut self, access: &Access) {
        let Following { id, stream, cursor, .. } = &self.following;
        if !std::mem::replace(&mut self.waiting, true)
            && !cursor.skip
            && access.writer().is_ok()
            && let Some(directory) = access.host.seen_directory()
        {
            // In a directory that cannot be written, a missed step is still reported.
            let _ = directory.leave_waiter(&Waiter { id: *id, stream: stream.clone(), cursor: *cursor });
        }
    }

    pub fn poll_directory(&mut self, access: &Access, until_finish: bool) -> Result<Found> {
        // Committed steps come before the news that their writer died.
        if access.host.has_leftover()?
            && access.writer().is_ok_and(|client| client.attach(Role::Keeper).is_ok())
        {
            return Ok(Found::Nothing);
        }
        self.leave_word(access);
        // The servers are looked at first: once they are dead, the journal is final.
        let site = &access.host.site;
        let local = site.local_roll().is_ok_and(|roll| roll.has_local_server() || roll.has_keeper());
        let (dead, epoch) = (!local && self.watch.look(site)? == Some(false), site.directory.newest_epoch()?);
        let Following { stream: name, cursor, .. } = &mut self.following;
        let (next, state, marked) = access.contents(|contents| {
            let stream = contents.streams.get(name);
            let steps = stream.into_iter().flat_map(|stream| &stream.steps);
            let next = steps
                .map(|(&number, entry)| (entry.serial, number))
                .filter(|&(serial, number)| cursor.wants(number, serial))
                .min();
            (next, stream.map(|stream| stream.state.clone()).unwrap_or_default(), contents.mark.is_some())
        })?;
        if let Some(missed) = cursor.take_miss(name, &state) {
            return Err(missed);
        }
        if let Some((serial, number)) = next {
            let key = StepKey { stream: name.clone(), number, serial };
            return Ok(Found::Step(Opened::stored(key), None));
        }
        let cut_short =
            state.flow == Flow::Open || (state.flow == Flow::Unwritten && self.was_live && marked);
        let lost = cut_short
            && dead
            && site.directory.newest_epoch()? == epoch
            && !site.local_roll()?.has_local_server();
        let flow = if lost { Flow::Lost } else { state.flow };
        flow.ending(name, until_finish).map_or(Ok(Found::Nothing), |ending| ending.map(|()| Found::End))
    }
}
