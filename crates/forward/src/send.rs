//! The sending end: follows streams, offers their steps and the chosen files, and sends the parts that are wanted.

use std::{
    collections::BTreeSet,
    sync::{
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use millpond::{
    ArrayViewMut, Follower, Keep, Store, Stream, Variable,
    admin::{
        Flow,
        copying::{self, Bookmark},
    },
};
use millpond_model::{ErrorKind, Result, bail, error};
use millpond_protocol::codec;
use parking_lot::Mutex;

use crate::{
    Forwarding, Peer, Site,
    files::Dispatch,
    link::{LOOK_PERIOD, Link, LinkState},
    message::{Call, Ending, Label, Offer, Reply, Role},
    outbox::{Cargo, Outbox, Outgoing},
    parts,
    wire::Wire,
};

/// How often a stream whose writers have died is looked at, for a job that is started again.
const REVIVAL_PERIOD: Duration = Duration::from_millis(200);
const FILE_PRIORITY: i64 = 0;
static ZEROS: [u8; 4096] = [0; 4096];

fn follower_name(peer: &Peer) -> String {
    format!("forward-{:.16}", peer.key.to_string())
}

/// Stops holding back `keep` for these receivers.
pub fn forget(store: &Store, what: &Forwarding, peers: &[Peer]) -> Result<()> {
    let forget =
        |name: &String| peers.iter().try_for_each(|peer| store.stream(name)?.unfollow(&follower_name(peer)));
    what.streams.iter().try_for_each(forget)
}

/// Returns when the streams have ended and every receiver has all their steps and the files, or when it is stopped.
pub fn forward(store: &Store, site: &Site, what: &Forwarding) -> Result<()> {
    site.check()?;
    what.check_files(store, site.note)?;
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
        let outbox = &Outbox::new(options.iter().map(|options| options.priority).chain([FILE_PRIORITY]));
        let ((call, queued), lost) = (mpsc::channel(), &Mutex::new(None));
        let streams = self.streams.iter().map(|stream| stream.name().to_owned()).collect();
        let (lane, has_files) = (self.streams.len(), !self.what.files.is_empty());
        calls.send(&Call::Hello { store: copying::store_id(store), streams, has_files })?;
        let (choices, link, note, state) = (&self.what.files, self.link, self.note, Mutex::default());
        let files = &Dispatch { store, choices, outbox, lane, call: &call, link, note, state };
        let flowing = &AtomicUsize::new(self.streams.len());
        let mut followers = Vec::new();
        thread::scope(|scope| {
            self.link.spawn(scope, move || self.link.pump(&mut calls, queued));
            for mut wire in parts {
                self.link.spawn(scope, move || self.send_parts(&mut wire, outbox, files));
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
                    flowing.fetch_sub(1, Ordering::AcqRel);
                    Ok(())
                });
            }
            if has_files {
                let is_endless = self.streams.is_empty() && self.what.until_finish;
                let may_end = move || !is_endless && flowing.load(Ordering::Acquire) == 0;
                self.link.spawn(scope, move || files.offer_all(may_end));
            }
            self.link.cut(self.hear(&mut replies, outbox, files).and_then(|()| match *lost.lock() {
                Some(name) => bail!(WriterLost, "it has all steps of {name:?}, whose writer died; `--until finish` waits for the job's next run"),
                None => files.outcome(),
            }));
            followers.iter().for_each(Follower::close);
        });
        Ok(())
    }

    /// Until every stream has ended, and the files have.
    fn hear(&self, replies: &mut Wire, outbox: &Outbox, files: &Dispatch) -> Result<()> {
        let (mut open, mut has_files) = (BTreeSet::from_iter(0..files.lane), !self.what.files.is_empty());
        while has_files || !open.is_empty() {
            match replies.receive()? {
                Reply::Want(stream, serial, parts) if open.contains(&stream) => {
                    outbox.want(stream, serial, parts)?
                }
                Reply::Committed(stream, serial) if open.contains(&stream) => outbox.release(stream, serial),
                Reply::Kept(stream, serial) if open.contains(&stream) => {
                    self.bookmarks[stream].move_to(serial)?
                }
                Reply::Ended(stream) if open.remove(&stream) => {}
                Reply::WantFile(serial, parts) => outbox.want(files.lane, serial, parts)?,
                Reply::FileKept(serial) => files.settle(serial, None),
                Reply::FileLost(serial) => files.forget(serial),
                Reply::FileDeclined(serial, error) => files.settle(serial, Some(error)),
                Reply::Ended(lane) if lane == files.lane => has_files = false,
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
            let described = |step| Ok((copying::describe(&step)?, step));
            match follower.next_step().and_then(|step| step.map(described).transpose()) {
                Ok(Some(((serial, meta), step))) => {
                    // It matters only for a step that is below another, as this link's first may be.
                    if highest.replace(step.number()).is_none_or(|last| step.number() <= last) {
                        ascending = own.options()?.keep != Keep::All;
                    }
                    let variables = step.keys().map(|name| step.variable(name)).collect::<Result<_>>()?;
                    let cargo = Cargo::Step(variables, parts::cut(&meta)?);
                    outbox.offer(stream, Outgoing { serial, bytes: meta.bytes(), cargo });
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

    fn send_parts(&self, wire: &mut Wire, outbox: &Outbox, files: &Dispatch) -> Result<()> {
        let (mut buffer, mut sent_at) = (Vec::new(), Instant::now());
        while !self.link.is_cut() {
            match outbox.take(LOOK_PERIOD.min(self.link.beat)) {
                Some((stream, outgoing, part)) => {
                    let serial = outgoing.serial;
                    let (label, bytes) = match &outgoing.cargo {
                        Cargo::Step(variables, parts) => {
                            let bytes = read_part(variables, &parts[part as usize], &mut buffer)?;
                            (Label::Step { stream, serial, part }, Some(bytes))
                        }
                        Cargo::File(original, _) => {
                            let Some(bytes) = files.read(serial, original, part, &mut buffer)? else {
                                continue;
                            };
                            let is_zeros = bytes.chunks(ZEROS.len()).all(|chunk| ZEROS.starts_with(chunk));
                            (Label::File { serial, part, is_zeros }, (!is_zeros).then_some(bytes))
                        }
                    };
                    let label = codec::encode(&label);
                    wire.send_frames(&Vec::from_iter([&label[..]].into_iter().chain(bytes)))?;
                }
                None if sent_at.elapsed() < self.link.beat => continue,
                None => wire.send_frames(&[&[]])?,
            }
            sent_at = Instant::now();
        }
        Ok(())
    }
}

fn read_part<'a>(variables: &[Variable], part: &parts::Part, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    let (variable, region) = (&variables[part.variable], &part.region);
    let len = region.elements() as usize * variable.dtype().size();
    buffer.resize(buffer.len().max(len), 0);
    let mut out = ArrayViewMut::from_bytes(&mut buffer[..len], variable.dtype(), &region.count)?;
    variable.read(&mut out, &region.start)?;
    Ok(&buffer[..len])
}
