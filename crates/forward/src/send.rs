//! The sending end: follows streams, offers their steps, and sends the parts that are wanted.

use std::{
    collections::BTreeSet,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use millpond::{
    ArrayViewMut, Follower, Keep, Step, Store, Stream,
    admin::{
        Flow,
        copying::{self, Bookmark},
    },
};
use millpond_model::{ErrorKind, Result, bail, error};
use millpond_protocol::codec;
use parking_lot::Mutex;

use crate::{
    Peer, Site,
    link::{LOOK_PERIOD, Link, LinkState},
    message::{Call, Ending, Label, Offer, Reply, Role},
    outbox::{Outbox, Outgoing},
    parts,
    wire::Wire,
};

/// How often a stream whose writers have died is looked at, for a job that is started again.
const REVIVAL_PERIOD: Duration = Duration::from_millis(200);

pub struct Forwarding {
    pub streams: Vec<String>,
    /// Lets `keep` displace steps that a receiver has not had.
    pub skip: bool,
    /// Goes on past the writers' close or death, until the streams are finished.
    pub until_finish: bool,
}

fn follower_name(peer: &Peer) -> String {
    format!("forward-{:.16}", peer.key.to_string())
}

/// Stops holding back `keep` for these receivers.
pub fn forget(store: &Store, streams: &[String], peers: &[Peer]) -> Result<()> {
    let forget =
        |name: &String| peers.iter().try_for_each(|peer| store.stream(name)?.unfollow(&follower_name(peer)));
    streams.iter().try_for_each(forget)
}

/// Returns when the streams have ended and every receiver has all their steps, or when it is stopped.
pub fn forward(store: &Store, site: &Site, what: &Forwarding) -> Result<()> {
    site.check()?;
    let (names, patience) = (BTreeSet::from_iter(&what.streams), copying::failure_timeout(store));
    let streams = names.iter().map(|name| store.stream(name)).collect::<Result<Vec<_>>>()?;
    let known = store.streams()?;
    for name in names.iter().filter(|name| !known.contains(name)) {
        (site.note)(&format!("there is no stream {name:?} yet"));
    }
    // From here on, steps wait even for a receiver that has never been reached.
    let mark = |peer| streams.iter().map(|stream| bookmark(stream, peer, what.skip, patience)).collect();
    let bookmarks: Vec<Vec<_>> = site.peers.iter().map(mark).collect::<Result<_>>()?;
    site.run(Role::Sender, patience, |peer, link| {
        let state = link.state.clone();
        let sender =
            Sender { streams: &streams, bookmarks: &bookmarks[peer], what, note: site.note, link: &state };
        sender.serve(store, link).unwrap_or_else(|error| state.cut(Err(error)));
    })
}

/// A predecessor that was killed keeps the name until the servers take it for dead.
fn bookmark(stream: &Stream, peer: &Peer, skip: bool, patience: Duration) -> Result<Bookmark> {
    let began = Instant::now();
    loop {
        match Bookmark::new(stream, &follower_name(peer), skip) {
            Err(error) if error.kind() == ErrorKind::Conflict && began.elapsed() / 2 < patience => {
                thread::sleep(LOOK_PERIOD)
            }
            Err(error) if error.kind() == ErrorKind::Conflict => {
                bail!(Conflict, "another `millpond forward` is sending {:?} to that receiver", stream.name())
            }
            made => return made,
        }
    }
}

struct Sender<'a> {
    streams: &'a [Stream],
    bookmarks: &'a [Bookmark],
    what: &'a Forwarding,
    note: fn(&str),
    link: &'a LinkState,
}

impl Sender<'_> {
    fn serve(&self, store: &Store, Link { mut calls, mut replies, parts, .. }: Link) -> Result<()> {
        let options = self.streams.iter().map(Stream::options).collect::<Result<Vec<_>>>()?;
        let outbox = &Outbox::new(options.iter().map(|options| options.priority));
        let ((call, queued), lost) = (mpsc::channel(), &Mutex::new(None));
        let streams = self.streams.iter().map(|stream| stream.name().to_owned()).collect();
        calls.send(&Call::Hello { store: copying::store_id(store), streams })?;
        let mut followers = Vec::new();
        thread::scope(|scope| {
            self.link.spawn(scope, move || self.link.pump(&mut calls, queued));
            for mut wire in parts {
                self.link.spawn(scope, move || self.send_parts(&mut wire, outbox));
            }
            match replies.receive() {
                Ok(Reply::Places(places)) if places.len() == self.streams.len() => {
                    let marks = self.bookmarks.iter().zip(places);
                    followers
                        .extend(marks.map(|(mark, place)| mark.follow_from(place, self.what.until_finish)));
                }
                Ok(Reply::Refused(error)) | Err(error) => return self.link.cut(Err(error)),
                Ok(_) => return self.link.cut(Err(error!(Invalid, "it does not answer as a receiver does"))),
            }
            let (followers, call) = (&followers, &call);
            for (stream, follower) in followers.iter().enumerate() {
                self.link.spawn(scope, move || {
                    let ending = self.offer_all(stream, follower, outbox, call)?;
                    if ending == Ending::WriterLost {
                        *lost.lock() = Some(self.streams[stream].name());
                    }
                    // A follower that was closed ends as if its stream had.
                    if !self.link.is_cut() {
                        let _ = call.send(Call::End(stream, ending));
                    }
                    Ok(())
                });
            }
            self.link.cut(self.hear(&mut replies, outbox).and_then(|()| match *lost.lock() {
                Some(name) => bail!(WriterLost, "it has all steps of {name:?}, whose writer died; `--until finish` waits for the job's next run"),
                None => Ok(()),
            }));
            followers.iter().for_each(Follower::close);
        });
        Ok(())
    }

    /// Until every stream has ended.
    fn hear(&self, replies: &mut Wire, outbox: &Outbox) -> Result<()> {
        let mut open = BTreeSet::from_iter(0..self.streams.len());
        while !open.is_empty() {
            match replies.receive()? {
                Reply::Want(stream, serial, parts) if open.contains(&stream) => {
                    outbox.want(stream, serial, parts)?
                }
                Reply::Committed(stream, serial) if open.contains(&stream) => outbox.release(stream, serial),
                Reply::Kept(stream, serial) if open.contains(&stream) => {
                    self.bookmarks[stream].move_to(serial)?
                }
                Reply::Ended(stream) if open.remove(&stream) => {}
                Reply::Refused(error) => return Err(error),
                _ => bail!(Invalid, "it does not answer as a receiver does"),
            }
        }
        Ok(())
    }

    fn offer_all(
        &self,
        stream: usize,
        follower: &Follower,
        outbox: &Outbox,
        call: &mpsc::Sender<Call>,
    ) -> Result<Ending> {
        let (own, mut highest) = (&self.streams[stream], None);
        let mut ascending = false;
        while !self.link.is_cut() {
            if !outbox.await_room(stream, LOOK_PERIOD) {
                continue;
            }
            match follower.next_step() {
                Ok(Some(step)) => {
                    // It matters only for a step that is below another, as this link's first may be.
                    if highest.replace(step.number()).is_none_or(|last| step.number() <= last) {
                        ascending = own.options()?.keep != Keep::All;
                    }
                    let (serial, meta) = copying::describe(&step);
                    outbox.offer(stream, outgoing(&step)?);
                    let _ = call
                        .send(Call::Offer(stream, Offer { number: step.number(), serial, meta, ascending }));
                }
                Ok(None) if copying::flow(own)? == Flow::Finished => return Ok(Ending::Finished),
                Ok(None) => break,
                Err(error) if error.kind() == ErrorKind::NotFound && error.step().is_some() => {
                    (self.note)(&format!("warning: a step cannot be forwarded: {error}"))
                }
                Err(error) if error.kind() != ErrorKind::WriterLost => return Err(error),
                Err(_) if self.what.until_finish => thread::sleep(REVIVAL_PERIOD),
                Err(_) => return Ok(Ending::WriterLost),
            }
        }
        Ok(Ending::Closed)
    }

    fn send_parts(&self, wire: &mut Wire, outbox: &Outbox) -> Result<()> {
        let (mut buffer, mut sent_at) = (Vec::new(), Instant::now());
        while !self.link.is_cut() {
            match outbox.take(LOOK_PERIOD.min(self.link.beat)) {
                Some((stream, step, part)) => {
                    let parts::Part { variable, region } = &step.parts[part as usize];
                    let variable = &step.variables[*variable];
                    let len = region.elements() as usize * variable.dtype().size();
                    buffer.resize(buffer.len().max(len), 0);
                    let mut out =
                        ArrayViewMut::from_bytes(&mut buffer[..len], variable.dtype(), &region.count)?;
                    variable.read(&mut out, &region.start)?;
                    wire.send_frames(&[
                        &codec::encode(&Label { stream, serial: step.serial, part }),
                        &buffer[..len],
                    ])?;
                }
                None if sent_at.elapsed() < self.link.beat => continue,
                None => wire.send_frames(&[&[]])?,
            }
            sent_at = Instant::now();
        }
        Ok(())
    }
}

fn outgoing(step: &Step) -> Result<Outgoing> {
    let (serial, meta) = copying::describe(step);
    let variables = step.keys().map(|name| step.variable(name)).collect::<Result<_>>()?;
    Ok(Outgoing { serial, bytes: meta.bytes(), variables, parts: parts::cut(&meta) })
}
