//! Reading a box straight out of the buffer.

use millpond_log::{ArrayViewMut, Records};
use millpond_model::{ErrorKind, RecordId, Region, Result, StepKey, StoredRecord};
use millpond_protocol::{
    manifest::Manifest,
    message::{Answer, Request, Role},
};

use crate::Client;

/// The program may interrupt a read after each this many bytes.
const INTERRUPT_BYTES: u64 = 16 << 20;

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
        self.pinned(
            step,
            wanted.iter().map(|&position| manifest.records[position]).collect(),
            |reader, places| {
                if let Some(fill) = manifest.fill_for(variable, region) {
                    out.fill(fill);
                }
                let (mut interrupt, mut unchecked_bytes) = (self.shared.interrupt, 0);
                manifest.plan(variable, region, |fetch| {
                    unchecked_bytes += fetch.len;
                    if unchecked_bytes >= INTERRUPT_BYTES {
                        unchecked_bytes = 0;
                        interrupt.check()?;
                    }
                    let place = &places[wanted.binary_search(&fetch.record).expect("it was asked for")];
                    reader.copy(place, fetch.from_byte, fetch.len, out, fetch.to_byte)
                })
            },
        )
    }

    /// Reads the buffer's copy of a step through. False if there is none.
    pub fn verify(&self, step: &StepKey, manifest: &Manifest) -> Result<bool> {
        self.pinned(step, manifest.records.clone(), |reader, places| {
            places.iter().try_for_each(|place| reader.visit(place, 0, place.len, &mut |_| {}))
        })
    }

    fn pinned(
        &self,
        step: &StepKey,
        records: Vec<RecordId>,
        read: impl FnOnce(&mut Records, &[StoredRecord]) -> Result<()>,
    ) -> Result<bool> {
        // A step is only ever in one buffer, so places come for this attachment or not at all.
        self.attach(Role::Reader)?;
        let Some(attachment) = self.shared.enter()?.attachment.clone() else { return Ok(false) };
        let Some((Answer::Pinned(Some(places)), _pin)) =
            self.request(Request::Pin { step: step.clone(), records })?
        else {
            return Ok(false);
        };
        let done = read(&mut Records::new(&attachment.pool, &attachment.overflow_dir), &places);
        if done.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corrupt) {
            self.request(Request::Doubt { step: step.clone() })?;
        }
        done.map(|()| true)
    }
}
