//! What forwarding needs of the two stores, beyond the public interface.

use std::{sync::Arc, time::Duration};

use millpond_model::{Result, STEP_NUMBER_MAX, Serial, StepMeta, StoreId};
pub use millpond_protocol::vote::Delivery;
use millpond_protocol::{
    journal::Flow,
    message::{Lane, Request},
    vote::Likeness,
};

use crate::{Follow, Follower, Step, Store, Stream, Writer};

pub fn store_id(store: &Store) -> StoreId {
    store.access.directory().id()
}

pub fn failure_timeout(store: &Store) -> Duration {
    store.access.host.site.settings.failure_timeout()
}

pub fn describe(step: &Step) -> Result<(Serial, Arc<StepMeta>)> {
    Ok((step.key().serial, step.meta()?.clone()))
}

/// The store that it is a copy from.
pub fn source(step: &Step) -> Option<StoreId> {
    step.description().0.original.as_ref().map(|original| original.store)
}

pub fn flow(stream: &Stream) -> Result<Flow> {
    Ok(stream
        .store()
        .access
        .list(Some(stream.name()), false)?
        .first()
        .map_or(Flow::Unwritten, |own| own.flow))
}

/// A named follower that reads nothing, and only holds back `keep` from the place that it is given.
pub struct Bookmark(Follower);

impl Bookmark {
    pub fn new(stream: &Stream, name: &str, skip: bool) -> Result<Self> {
        stream.follow(&Follow::new().name(name).skip(skip)).map(Self)
    }

    pub fn move_to(&self, position: Serial) -> Result<()> {
        self.0.move_to(position)
    }

    pub fn follow_from(&self, position: Serial, until_finish: bool) -> Follower {
        self.0.branch(position, until_finish)
    }
}

/// The serial in `source` of the last of its steps that has committed here.
pub fn received(stream: &Stream, source: StoreId) -> Result<Serial> {
    let listing = stream.store().access.list(Some(stream.name()), false)?;
    Ok(listing.first().and_then(|own| own.received.get(&source).copied()).unwrap_or_default())
}

/// The same for the last that has drained.
pub fn drained(stream: &Stream, source: StoreId) -> Result<Serial> {
    stream.store().access.contents(|contents| {
        let stored = contents.streams.get(stream.name());
        stored.and_then(|stored| stored.state.received.get(&source).copied()).unwrap_or_default()
    })
}

/// Makes this process one of the stream's writers before it has a step to write, so that followers wait for it.
pub fn enter(stream: &Stream) -> Result<()> {
    let lane = Lane { stream: stream.name().to_owned(), alone: true };
    stream.store().change(Request::Begin { lane, round: 0, step: STEP_NUMBER_MAX }).map(drop)
}

/// Begins a copy of a step that has passed [`StepMeta::check`]. The caller puts its arrays, in any blocks.
pub fn begin(stream: &Stream, number: u64, meta: &StepMeta, delivery: Delivery) -> Result<Writer> {
    let blocks = (0..meta.variables.len()).map(|variable| meta.written_blocks(variable).to_vec()).collect();
    let writer = stream.write(number)?;
    writer.set_likeness(Likeness { delivery, ranks: meta.ranks, missing: meta.missing.clone(), blocks })?;
    meta.attrs.iter().try_for_each(|(name, value)| writer.set_attr(name, value.clone()))?;
    Ok(writer)
}

pub fn remove(stream: &Stream, number: u64) -> Result<()> {
    stream
        .store()
        .change(Request::Remove { stream: stream.name().to_owned(), number: Some(number) })
        .map(drop)
}
