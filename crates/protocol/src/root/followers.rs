//! Serves followers, and keeps their places in the catalog so that `keep` waits for them.

use millpond_model::{ClientId, Result, error};

use super::{
    Root,
    requests::{Served, Waiting, or_answer},
};
use crate::{
    catalog::{Command, Reader},
    journal::{Cursor, Waiter},
    message::{Answer, Following},
};

impl Root {
    pub(super) fn admit_waiters(&mut self, waiters: Vec<Waiter>) {
        for Waiter { id, stream, cursor } in waiters {
            if self.catalog().streams.get(&stream).is_none_or(|known| !known.readers.contains_key(&id)) {
                self.chores.push_back(Command::Follow { stream, id, name: None, client: None, cursor });
            }
        }
    }

    /// Registers the follower at its place, and returns that.
    pub(super) fn follow(&mut self, position: usize, following: &Following) -> Option<Result<Cursor>> {
        let client = self.waiting[position].client;
        let Following { id, stream: name, name: follower, cursor, fresh } = following.clone();
        let mut readers = self.catalog().streams.get(&name).into_iter().flat_map(|stream| &stream.readers);
        let is_rival = |reader: &Reader| {
            follower.is_some() && reader.name == follower && self.is_following(reader.client)
        };
        if let Some((_, rival)) = readers.find(|(other, reader)| **other != id && is_rival(reader)) {
            // The newcomer may be its replacement, so it hears nothing while that may be dead.
            rival.client.filter(|&own| !self.may_be_dead(own))?;
            self.has_rolled(self.waiting[position].roll).then_some(())?;
            let follower = follower.unwrap_or_default();
            return Some(Err(error!(
                Conflict,
                "{follower:?} is following {name:?} already; close it, or use another name"
            )));
        }
        let stream = self.catalog().streams.get(&name);
        let known = stream.and_then(|stream| stream.readers.get(&id));
        let cursor = match known {
            Some(known) if fresh => known.cursor,
            None if fresh => {
                let state = stream.map(|stream| stream.state.clone()).unwrap_or_default();
                Cursor::begin(&state, follower.as_deref(), cursor.after, cursor.skip)
            }
            _ => cursor,
        };
        if known.is_none_or(|known| (known.client, known.cursor) != (Some(client), cursor)) {
            self.propose_once(
                position,
                Command::Follow { stream: name, id, name: follower, client: Some(client), cursor },
            )?;
        }
        Some(Ok(cursor))
    }

    pub(super) fn next_step(&mut self, position: usize, following: &Following, until_finish: bool) -> Served {
        let Waiting { client, id, .. } = self.waiting[position];
        let mut cursor = or_answer!(self.follow(position, following)?);
        let name = &following.stream;
        let stream = self.catalog().streams.get(name)?;
        if let Some(error) = cursor.take_miss(name, &stream.state) {
            return Some(Ok(Answer::Missed { error, cursor }));
        }
        match stream.next_for(&cursor) {
            Some(number) => self.open(client, id, name, Some(number)),
            None => Some(stream.state.flow.ending(name, until_finish)?.map(|()| Answer::Step(None))),
        }
    }

    pub(super) fn unfollow(&mut self, position: usize, following: &Following) -> Served {
        if following.name.is_some() {
            or_answer!(self.follow(position, following)?);
        }
        if self
            .catalog()
            .streams
            .get(&following.stream)
            .is_some_and(|stream| stream.readers.contains_key(&following.id))
        {
            self.propose(Command::Unfollow { stream: following.stream.clone(), id: following.id })?;
        }
        Some(Ok(Answer::Done))
    }

    /// One that left word in the directory has `failure_timeout` to connect.
    fn is_following(&self, client: Option<ClientId>) -> bool {
        match client {
            Some(client) => self.catalog().roster.clients.get(&client).is_some_and(|client| !client.closed),
            None => self.now - self.began_at < self.config.failure_timeout,
        }
    }

    /// It will be given up soon, unless it is heard from.
    fn may_be_dead(&self, client: ClientId) -> bool {
        self.guests.home_of(client).is_none()
            || (self.guests.silent.contains(&client) && self.catalog().roster.is_remote(client))
    }

    pub(super) fn drop_absent_followers(&mut self) -> Option<()> {
        let all = self
            .catalog()
            .streams
            .iter()
            .flat_map(|(name, stream)| stream.readers.iter().map(move |reader| (name, reader)));
        let absent = all.filter(|(_, (_, reader))| !self.is_following(reader.client));
        let commands: Vec<_> =
            absent.map(|(name, (&id, _))| Command::Unfollow { stream: name.clone(), id }).collect();
        commands.into_iter().try_for_each(|command| self.propose(command))
    }
}
