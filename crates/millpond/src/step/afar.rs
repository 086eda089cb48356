//! Drained steps for a client that cannot see the directory. A server reads them for it.

use std::sync::Arc;

use millpond_log::{ArrayViewMut, crc32c};
use millpond_model::{Region, Result, StepKey, StepMeta, bail, error};
use millpond_net::Blocking;
use millpond_protocol::{
    bulk::{Errand, STORED_BOX_BYTES_MAX},
    codec,
    peer::Peer,
};

use crate::access::Access;

fn ask<T>(access: &Access, errand: &Errand, take: impl Fn(&[u8], &mut Blocking) -> Result<T>) -> Result<T> {
    let site = &access.host.site;
    let mut cards = site.roll()?.foreign;
    cards.sort_by_key(|card| access.host.is_shunned(card.server));
    let servers = cards.iter().map(|card| Peer { address: site.address_of(card), ..card.peer() });
    access.client()?.run_errand(servers, errand, take)
}

pub(super) fn describe(access: &Access, step: &StepKey) -> Result<Arc<StepMeta>> {
    ask(access, &Errand::Describe(step.clone()), |answer, _| codec::decode("a step's description", answer)?)
}

pub(super) fn read(
    access: &Access,
    step: &StepKey,
    variable: usize,
    region: &Region,
    out: &mut ArrayViewMut,
) -> Result<()> {
    let (size, mut to_byte, mut interrupt) = (out.dtype().size() as u64, 0, access.interrupt);
    for region in region.slabs(STORED_BOX_BYTES_MAX / size) {
        interrupt.check()?;
        let len = region.elements() * size;
        let take = |answer: &[u8], stream: &mut Blocking| {
            let checksum = codec::decode::<Result<u32>>("a server's answer", answer)??;
            let bytes = stream.receive().map_err(|cause| error!(Unavailable, "{cause}"))?;
            if bytes.len() as u64 != len || crc32c(&bytes) != checksum {
                bail!(Unavailable, "its bytes were damaged on their way");
            }
            Ok(bytes)
        };
        out.store(to_byte, &ask(access, &Errand::ReadStored { step: step.clone(), variable, region }, take)?);
        to_byte += len;
    }
    Ok(())
}
