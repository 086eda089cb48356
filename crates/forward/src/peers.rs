//! Keeps up a link with each of the other sites, whichever end dials.

use std::{
    collections::BTreeSet,
    str::FromStr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use millpond_model::{Error, ErrorKind, Result, bail, error, names};
use parking_lot::Mutex;

use crate::{
    Identity, PublicKey,
    gate::Gate,
    link::{LOOK_PERIOD, Link, LinkState},
    message::Role,
    tls::Tls,
};

const PAUSE_MAX: Duration = Duration::from_secs(2);

/// Another site: `KEY@HOST:PORT` to dial it, or `KEY` if it dials.
#[derive(Clone)]
pub struct Peer {
    pub key: PublicKey,
    pub host: Option<String>,
}

impl FromStr for Peer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, host) = text.split_once('@').map_or((text, None), |(key, host)| (key, Some(host.trim())));
        let has_port = |host: &str| {
            host.rsplit_once(':').is_some_and(|(name, port)| !name.is_empty() && port.parse::<u16>().is_ok())
        };
        if host.is_some_and(|host| !has_port(host)) || (host.is_none() && text.contains(':')) {
            bail!(Invalid, "{:?} is not KEY@HOST:PORT, or a KEY alone", names::shorten(text));
        }
        Ok(Self { key: key.parse()?, host: host.map(str::to_owned) })
    }
}

impl Peer {
    fn name(&self) -> String {
        self.host.clone().unwrap_or_else(|| format!("the site {:.16}", self.key.to_string()))
    }
}

/// This end.
pub struct Site {
    pub identity: Identity,
    pub peers: Vec<Peer>,
    /// The address on which it takes connections.
    pub accept: Option<String>,
    /// For the parts of each link that it dials.
    pub connections: usize,
    /// Set it to end the work.
    pub stop: Arc<AtomicBool>,
    /// Tells the user.
    pub note: fn(&str),
}

/// Whether a new link would end in the same way.
pub(crate) fn is_final(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Denied
            | ErrorKind::Invalid
            | ErrorKind::Exists
            | ErrorKind::Corrupt
            | ErrorKind::WriterLost
    )
}

impl Site {
    pub(crate) fn check(&self) -> Result<()> {
        if BTreeSet::from_iter(self.peers.iter().map(|peer| peer.key)).len() < self.peers.len() {
            bail!(Invalid, "a key is given twice; each site needs an identity of its own");
        }
        match (&self.accept, self.peers.iter().find(|peer| peer.host.is_none())) {
            (None, Some(peer)) => bail!(
                Invalid,
                "{} has no address; give KEY@HOST:PORT, or --accept for it to dial",
                peer.name()
            ),
            (Some(_), None) => {
                bail!(Invalid, "--accept is for sites that are given by their KEY alone, and there is none")
            }
            _ => Ok(()),
        }
    }

    /// Has `serve` work on each link until it is cut, with the position of its peer. For a sender, that peer is then
    /// dealt with unless another link may do better. Returns when all are, or when it is stopped.
    pub(crate) fn run(
        &self,
        role: Role,
        patience: Duration,
        serve: impl Fn(usize, Link) + Sync,
    ) -> Result<()> {
        let waiting = self.peers.iter().filter(|peer| peer.host.is_none()).map(|peer| peer.key);
        let open =
            |address| Gate::open(address, Tls::new(&self.identity, waiting.collect())?, role, patience);
        let gate = self.accept.as_deref().map(open).transpose()?;
        gate.iter().for_each(|gate| (self.note)(&format!("accepting connections on {}", gate.address)));
        let contacts = self.peers.iter().map(|_| Contact::default()).collect();
        let run = &Run { site: self, role, patience, serve, contacts, last_refusal: Mutex::default() };
        thread::scope(|scope| {
            for (position, peer) in self.peers.iter().enumerate() {
                let start =
                    |host| thread::Builder::new().spawn_scoped(scope, move || run.dial(position, host));
                if let Some(Err(cause)) = peer.host.as_deref().map(start) {
                    run.conclude(position, Err(error!(Unavailable, "cannot start a thread: {cause}")));
                }
            }
            while !run.is_over() {
                match gate.as_ref().map(|gate| (gate, gate.accept())) {
                    Some((gate, Some((socket, from)))) => {
                        drop(
                            thread::Builder::new().spawn_scoped(scope, move || {
                                run.welcome(gate.admit(socket, from), from.ip())
                            }),
                        );
                    }
                    Some(_) => {}
                    None => thread::sleep(LOOK_PERIOD),
                }
            }
            gate.iter().for_each(|gate| gate.dismiss_strangers(0));
            run.contacts.iter().for_each(Contact::cut_links);
        });
        let outcomes = run.contacts.iter().filter_map(|contact| contact.outcome.lock().take());
        outcomes.fold(Ok(()), Result::and)
    }
}

struct Run<'a, F> {
    site: &'a Site,
    role: Role,
    patience: Duration,
    serve: F,
    contacts: Vec<Contact>,
    last_refusal: Mutex<String>,
}

#[derive(Default)]
struct Contact {
    links: Mutex<Vec<Weak<LinkState>>>,
    /// A sender has one link at a time.
    turn: Mutex<()>,
    last_note: Mutex<String>,
    /// Once it is dealt with.
    outcome: Mutex<Option<Result<()>>>,
}

impl Contact {
    fn cut_links(&self) {
        let links = self.links.lock();
        links
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|link| link.cut(Err(error!(Interrupted, "the link was given up"))));
    }
}

impl<F: Fn(usize, Link)> Run<'_, F> {
    fn is_done_with(&self, position: usize) -> bool {
        self.site.stop.load(Ordering::Relaxed) || self.contacts[position].outcome.lock().is_some()
    }

    fn is_over(&self) -> bool {
        (0..self.contacts.len()).all(|position| self.is_done_with(position))
    }

    /// Says nothing twice in a row.
    fn note(&self, last: &Mutex<String>, text: String) {
        if std::mem::replace(&mut *last.lock(), text.clone()) != text {
            (self.site.note)(&text);
        }
    }

    fn conclude(&self, position: usize, outcome: Result<()>) {
        let outcome = outcome.map_err(|error| error.context(self.site.peers[position].name()));
        if let Some(error) = outcome.as_ref().err().filter(|_| self.contacts.len() > 1) {
            (self.site.note)(&format!("giving up on {error}"));
        }
        *self.contacts[position].outcome.lock() = Some(outcome);
    }

    fn note_setback(&self, position: usize, error: &Error) {
        if error.kind() != ErrorKind::Interrupted {
            let name = self.site.peers[position].name();
            self.note(&self.contacts[position].last_note, format!("waiting for {name}: {error}"));
        }
    }

    fn dial(&self, position: usize, host: &str) {
        let mut pause = LOOK_PERIOD;
        while !self.is_done_with(position) {
            let began = Instant::now();
            let link = Tls::new(&self.site.identity, vec![self.site.peers[position].key])
                .and_then(|tls| Link::dial(host, &tls, self.role, self.site.connections, self.patience));
            match link {
                Ok(link) => self.attend(position, link),
                Err(error) if is_final(&error) => self.conclude(position, Err(error)),
                Err(error) => self.note_setback(position, &error),
            }
            pause = if began.elapsed() > PAUSE_MAX { LOOK_PERIOD } else { (pause * 3 / 2).min(PAUSE_MAX) };
            let ended = Instant::now();
            while ended.elapsed() < pause && !self.is_done_with(position) {
                thread::sleep(LOOK_PERIOD / 2);
            }
        }
    }

    fn welcome(&self, admitted: Result<Option<(PublicKey, Link)>>, from: std::net::IpAddr) {
        match admitted {
            Ok(Some((key, link))) => self
                .attend(self.site.peers.iter().position(|peer| peer.key == key).expect("it is pinned"), link),
            Err(error) if !self.is_over() => {
                self.note(&self.last_refusal, format!("refused {from}: {error}"))
            }
            _ => {}
        }
    }

    fn attend(&self, position: usize, link: Link) {
        let (contact, state, is_sender) =
            (&self.contacts[position], link.state.clone(), self.role == Role::Sender);
        if is_sender {
            contact.cut_links();
        }
        contact.links.lock().retain(|link| link.strong_count() > 0);
        contact.links.lock().push(Arc::downgrade(&state));
        let _turn = is_sender.then(|| contact.turn.lock());
        if self.is_done_with(position) {
            return;
        }
        self.note(&contact.last_note, format!("linked with {}", self.site.peers[position].name()));
        (self.serve)(position, link);
        match state.outcome().cloned().unwrap_or(Ok(())) {
            outcome if is_sender && outcome.as_ref().err().is_none_or(is_final) => {
                self.conclude(position, outcome)
            }
            Err(error) => self.note_setback(position, &error),
            Ok(()) => {}
        }
    }
}
