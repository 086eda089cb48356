//! The two ways to a store's data: its server while one runs, and else its directory.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use millpond_archive::{Directory, Journal};
pub(crate) use millpond_client::unexpected;
use millpond_client::{Client, Interrupt, Reply};
use millpond_log::{fork_generation, lock, warn};
use millpond_model::{Result, bail, error};
use millpond_protocol::{
    journal::{Contents, StreamContents},
    message::{Answer, Join, Request, Role, StreamListing},
};
use millpond_server::Site;

use crate::{file::Desk, host::Host, pacing::Pacing, replay};

/// Dropping it closes the store.
pub(crate) struct Access {
    pub host: Host,
    pub read_only: bool,
    pub interrupt: Interrupt,
    /// Its rank in its group, and the size of that.
    pub seat: Option<(u32, u32)>,
    /// In a rank that is started again when it dies.
    pub lineage: Option<u64>,
    pub pacing: Pacing,
    client: Client,
    closed: AtomicBool,
    /// Serves the handles that go on reading after `close`.
    late_reader: OnceLock<Client>,
    journal: Mutex<Option<Journal>>,
    desk: OnceLock<Arc<Desk>>,
    generation: u64,
}

impl Access {
    pub fn new(site: Site, join: Option<Join>, read_only: bool, interrupt: Interrupt) -> Self {
        Self::at(Host::new(site, join.as_ref().map(|join| join.rank)), join, read_only, interrupt)
    }

    pub fn at(host: Host, join: Option<Join>, read_only: bool, interrupt: Interrupt) -> Self {
        let seat = join.as_ref().map(|join| (join.rank, join.size));
        let client = Client::new(Box::new(host.clone()), join, &host.site.settings, interrupt);
        let (closed, late_reader, journal, desk) = Default::default();
        Self {
            host,
            read_only,
            interrupt,
            seat,
            lineage: None,
            pacing: Pacing::new(),
            client,
            closed,
            late_reader,
            journal,
            desk,
            generation: fork_generation(),
        }
    }

    pub fn directory(&self) -> &Directory {
        &self.host.site.directory
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != fork_generation()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// The client to read with.
    pub fn client(&self) -> Result<&Client> {
        if self.is_inherited() {
            self.client.check_process()?;
        }
        let late =
            || Client::new(Box::new(self.host.clone()), None, &self.host.site.settings, self.interrupt);
        Ok(if self.is_closed() { self.late_reader.get_or_init(late) } else { &self.client })
    }

    pub fn check_open(&self) -> Result<()> {
        self.client()?;
        if self.is_closed() {
            bail!(Invalid, "the store {} is closed", self.directory().root().display());
        }
        Ok(())
    }

    #[inline]
    pub fn desk(&self) -> Result<&Arc<Desk>> {
        self.check_open()?;
        Ok(self.desk.get_or_init(|| Desk::new(self.client.clone(), self.directory().clone())))
    }

    /// The client to change the store with.
    pub fn writer(&self) -> Result<&Client> {
        self.check_open()?;
        if self.read_only {
            bail!(
                Denied,
                "the store {} was opened read-only; open it with mode \"a\" to change it",
                self.directory().root().display()
            );
        }
        Ok(&self.client)
    }

    pub fn close(&self, clean: bool) -> Result<()> {
        if self.is_inherited() || self.closed.swap(true, Ordering::AcqRel) {
            return Ok(());
        }
        match self.lineage.and_then(|_| replay::enter_if_first(format_args!("close()"))) {
            Some(call) => replay::seat::close(&call, (self, &self.client), clean, |clean| self.shut(clean)),
            None => self.shut(clean),
        }
    }

    fn shut(&self, clean: bool) -> Result<()> {
        let files_closed = self.desk.get().map_or(Ok(()), |desk| desk.shut(clean));
        self.host.dismiss();
        let closed = self.client.close(clean);
        self.host.reap(closed.is_ok());
        files_closed.and(closed)
    }

    /// Looks at what the directory holds now.
    pub fn contents<T>(&self, look: impl FnOnce(&Contents) -> T) -> Result<T> {
        self.journal(|journal| look(journal.contents()))
    }

    /// Whether a server died amid a drain's renames, and one started here would cut off nobody's buffer.
    fn can_roll_forward(&self) -> Result<bool> {
        Ok(self.host.site.roll()?.foreign.is_empty() && self.journal(Journal::has_unfinished)??)
    }

    /// Whether transactions with other stores wait for a server of this one, and none may be running elsewhere.
    pub fn has_doubts(&self) -> bool {
        self.contents(|contents| !contents.joints.is_empty()).unwrap_or(false)
            && self.host.site.roll().is_ok_and(|roll| roll.foreign.is_empty() && !roll.has_local_server())
    }

    /// With no `limit`, a drain takes as long as it takes.
    pub fn await_drain(&self, step: Option<(String, u64)>, limit: Option<Duration>) -> Result<()> {
        let client = self.client()?;
        loop {
            let is_needed =
                || Result::Ok(self.host.has_leftover()? || (!self.is_closed() && self.has_doubts()));
            if !client.attach(Role::Reader)? && is_needed()? {
                self.writer()?.attach(Role::Keeper)?;
            }
            let Some(mut asked) = client.ask(Request::Drain { step: step.clone() })? else {
                self.check_directory()?;
                if self.is_closed() || !self.can_roll_forward()? {
                    return Ok(());
                }
                self.writer()?.attach(Role::Keeper)?;
                continue;
            };
            let reply = asked.wait(limit);
            client.dismiss_trouble();
            match reply? {
                Reply::Answer(_) => return Ok(()),
                Reply::NoServer => {}
                Reply::NotYet => {
                    bail!(Timeout, "the drain is still going on after {:?}", limit.unwrap_or_default())
                }
            }
        }
    }

    /// With only a contact, what needs the directory fails for want of a server.
    fn check_directory(&self) -> Result<()> {
        let client = self.client()?;
        if self.host.seen_directory().is_some() {
            return Ok(());
        }
        let unseen = || {
            error!(
                Unavailable,
                "this needs the directory {}, which this node cannot see",
                self.directory().root().display()
            )
        };
        Err(client.search_failure().unwrap_or_else(unseen))
    }

    fn journal<T>(&self, look: impl FnOnce(&Journal) -> T) -> Result<T> {
        self.check_directory()?;
        let mut slot = lock(&self.journal);
        let journal = match slot.take() {
            Some(mut journal) => journal.refresh().map(|()| journal)?,
            None => self.directory().journal()?,
        };
        Ok(look(slot.insert(journal)))
    }

    pub fn list(&self, only: Option<&str>, with_steps: bool) -> Result<Vec<StreamListing>> {
        if let Some((answer, _)) =
            self.client()?.request(Request::List { stream: only.map(str::to_owned), steps: with_steps })?
        {
            let Answer::Listing(streams) = answer else { return Err(unexpected(&answer)) };
            return Ok(streams);
        }
        let listing = |(name, stream): (&String, &StreamContents)| {
            StreamListing::new(name, &stream.state, stream.steps.iter().take_while(|_| with_steps), |_, _| {
                (false, true)
            })
        };
        self.contents(|contents| {
            contents
                .streams
                .iter()
                .filter(|(name, _)| only.is_none_or(|only| only == *name))
                .map(listing)
                .collect()
        })
    }
}

impl Drop for Access {
    fn drop(&mut self) {
        self.close(!std::thread::panicking()).unwrap_or_else(warn);
        if let Some(reader) = self.late_reader.get() {
            let _aside = replay::aside();
            reader.close(true).unwrap_or_else(warn);
        }
    }
}
