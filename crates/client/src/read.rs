//! Reading a box out of the buffer: straight from this node's pool, and over the network from other nodes'.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_log::{ArrayViewMut, Records};
use millpond_model::{ErrorKind, RecordId, Region, Result, StepKey, bail};
use millpond_net::Blocking;
use millpond_protocol::{
    bulk::Errand,
    manifest::Manifest,
    message::{Answer, Request, Role},
    node::Located,
    peer::Peer,
};
use millpond_transfer::{Origin, Reader};

use crate::{Asked, Client, shared::Attachment};

/// The program may interrupt a read after each this many bytes.
const INTERRUPT_BYTES: u64 = 16 << 20;
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(50);
/// Each try finds a damaged copy, which the servers then drop.
pub(crate) const DAMAGED_TRIES_MAX: u32 = 3;

/// Where some records of a step can be read while this lives.
pub(crate) struct Found {
    pub origins: Vec<Origin>,
    attachment: Option<Arc<Attachment>>,
    _holds: [Option<Asked>; 2],
}

impl Found {
    /// Gives its records their holders, but for its home if they can be read there.
    fn with(mut self, located: Vec<Located>) -> Self {
        let home = self.attachment.as_ref().map(|own| own.buffer);
        for (origin, mut located) in self.origins.iter_mut().zip(located) {
            located.holders.retain(|holder| origin.here.is_none() || Some(holder.buffer) != home);
            origin.located = located;
        }
        self
    }
}

impl Client {
    /// False if the buffer does not have the step. Every byte is verified.
    pub fn read(
        &self,
        step: &StepKey,
        manifest: &Manifest,
        variable: usize,
        region: &Region,
        out: &mut ArrayViewMut,
    ) -> Result<bool> {
        let wanted = manifest.records_in(variable, region);
        let records: Vec<_> = wanted.iter().map(|&position| manifest.records[position]).collect();
        let (mut interrupt, mut failed_at, mut damaged) = (self.shared.interrupt, None::<Instant>, 0);
        loop {
            let Some(found) = self.find(step, &records, failed_at.is_some())? else { return Ok(false) };
            let (mut reader, mut unchecked_bytes) = (self.reader(&found)?, 0);
            let read = reader.read((manifest, variable, region), (&wanted, &found.origins), out, |bytes| {
                unchecked_bytes = (unchecked_bytes + bytes).min(INTERRUPT_BYTES) % INTERRUPT_BYTES;
                if unchecked_bytes == 0 { interrupt.check() } else { Ok(()) }
            });
            if reader.found_damage {
                self.request(Request::Doubt { step: step.clone() })?;
                damaged += 1;
            }
            // A server that cannot be reached is soon declared dead, and the next answer leaves it out.
            let is_early =
                failed_at.get_or_insert_with(Instant::now).elapsed() / 3 < self.shared.failure_timeout;
            match read {
                Err(error) if error.kind() == ErrorKind::Corrupt && damaged < DAMAGED_TRIES_MAX => {}
                Err(error) if error.kind() == ErrorKind::Unavailable && is_early => {
                    std::thread::sleep(RETRY_DELAY)
                }
                read => return read.map(|()| true),
            }
            interrupt.check()?;
        }
    }

    /// Has the first of these servers that answers carry out an errand.
    pub fn run_errand<T>(
        &self,
        servers: impl Iterator<Item = Peer>,
        errand: &Errand,
        take: impl Fn(&[u8], &mut Blocking) -> Result<T>,
    ) -> Result<T> {
        let (dialler, mut failures) = (self.shared.dialler()?, Vec::new());
        for server in servers {
            let failure = match dialler.ask(server, errand, &self.shared.closed) {
                Ok((mut wire, answer)) => match take(&answer, &mut wire.stream) {
                    Err(error) if error.kind() == ErrorKind::Unavailable => error.to_string(),
                    taken => return taken.inspect(|_| dialler.keep(wire)),
                },
                Err(cause) => cause.to_string(),
            };
            failures.extend(server.address.map(|address| format!("{address}: {failure}")));
        }
        bail!(Unavailable, "no server of {} answers: {}", self.shared.locator.describe(), failures.join("; "))
    }

    /// Reads every copy of a step in the buffer through. False if there is none.
    pub fn verify(&self, step: &StepKey, manifest: &Manifest) -> Result<bool> {
        let Some(found) = self.find(step, &manifest.records, true)? else { return Ok(false) };
        let mut reader = self.reader(&found)?;
        let verified = found.origins.iter().try_for_each(|Origin { here, located }| {
            let alone = |holders| Located { holders, ..located.clone() };
            let local = here.clone().map(|here| Origin { here: Some(here), located: alone(Vec::new()) });
            let mut copies = local.into_iter().chain(
                located.holders.iter().map(|&holder| Origin { here: None, located: alone(vec![holder]) }),
            );
            copies.try_for_each(|copy| reader.visit_afresh(&copy))
        });
        if reader.found_damage {
            self.request(Request::Doubt { step: step.clone() })?;
        }
        verified.map(|()| true)
    }

    pub(crate) fn reader<'a>(&'a self, found: &'a Found) -> Result<Reader<'a>> {
        let local =
            found.attachment.as_ref().map(|attachment| Records::new(&attachment.pool, &attachment.files));
        let is_remote = found.origins.iter().any(|origin| !origin.located.holders.is_empty());
        Ok(Reader::new(
            local,
            is_remote.then(|| self.shared.dialler()).transpose()?,
            self.shared.closed.clone(),
        ))
    }

    /// Unless it is to look `everywhere`, it asks the root only for what its home lacks.
    fn find(&self, step: &StepKey, records: &[RecordId], everywhere: bool) -> Result<Option<Found>> {
        if !self.attach(Role::Reader)? {
            return Ok(None);
        }
        let nowhere = |&id: &RecordId| Located { id, len: 0, holders: Vec::new() };
        let near = (!everywhere).then(|| self.pin(records.iter().map(nowhere).collect())).transpose()?;
        if near.as_ref().is_some_and(|near| near.origins.iter().all(|origin| origin.here.is_some())) {
            return Ok(near);
        }
        let Some((Answer::Located(Some(located)), hold)) =
            self.request(Request::Locate { step: step.clone(), records: records.to_vec() })?
        else {
            return Ok(None);
        };
        let mut found = match near {
            Some(near) => near.with(located),
            None => self.pin(located)?,
        };
        found._holds[1] = Some(hold);
        Ok(Some(found))
    }

    /// Has its home keep those of the records that it has where they are.
    pub(crate) fn pin(&self, located: Vec<Located>) -> Result<Found> {
        let state = self.shared.enter()?;
        let attachment = state.attachment.clone().filter(|_| state.session.is_resident());
        drop(state);
        let pin = || self.request(Request::Pin(located.iter().map(|record| record.id).collect()));
        let (places, pinned) = match attachment.as_ref().map(|_| pin()).transpose()? {
            // Were its home another by now, the places would be in another pool.
            Some(Some((Answer::Pinned(places), pin))) if self.is_at(attachment.as_ref()) => {
                (places, Some(pin))
            }
            _ => (vec![None; located.len()], None),
        };
        let origin = |(here, located): (_, &Located)| Origin { here, located: located.clone() };
        let origins = places.into_iter().zip(&located).map(origin).collect();
        Ok(Found { origins, attachment, _holds: [pinned, None] }.with(located))
    }

    fn is_at(&self, attachment: Option<&Arc<Attachment>>) -> bool {
        self.shared
            .state()
            .attachment
            .as_ref()
            .zip(attachment)
            .is_some_and(|(now, then)| Arc::ptr_eq(now, then))
    }
}
