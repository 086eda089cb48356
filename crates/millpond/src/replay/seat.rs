//! Opening and closing a store, whose seats pass from one life of the rank to the next.

use millpond_client::Client;
use millpond_model::{Result, bail};
use millpond_protocol::life::{JOB_VARIABLE, Life};

use super::Call;
use crate::{Store, access::Access};

pub(crate) fn open(call: &Call, open: impl FnOnce(Life) -> Result<Store>) -> Result<Store> {
    // The next recall makes it stable, so no life joins under another.
    let lineage = call.once(millpond_log::random_id);
    let earlier = call.recall::<Result<bool>>().transpose()?;
    let job = std::env::var(JOB_VARIABLE).ok().and_then(|job| job.parse().ok()).unwrap_or_default();
    let life = Life { lineage, job, number: call.rank.life, has_joined: earlier == Some(true) };
    let opened = open(life).and_then(|store| Ok((store.access.client()?.take_standing()?, store)));
    match (&opened, earlier) {
        (_, None) => call.answer(&opened.as_ref().map(|(has_joined, _)| has_joined)),
        (Err(error), Some(_)) => call.stop(error.message()),
        (Ok(_), Some(_)) => {}
    }
    opened.map(|(_, store)| store).inspect(|store| call.progress().note_open(&store.access))
}

/// The client to write with, and the store's lineage.
pub(super) fn writer(store: &Store) -> Result<(&Client, u64)> {
    let client = store.writer()?;
    let Some(lineage) = store.access.lineage else {
        bail!(
            Invalid,
            "writes to {} cannot be replayed, since it was opened before MPI_Init; open it after that",
            store.path().display()
        );
    };
    Ok((client, lineage))
}

/// For a call that no earlier life has made.
pub(super) fn check_seated(call: &Call, client: &Client) {
    if client.is_over() {
        call.stop("the store has given this rank up, since it did not come back within `timeout` or before the servers stopped");
    }
}

/// All outcomes are in the log before the seats are given up, so a later life can do without those.
pub(crate) fn close(
    call: &Call,
    (access, client): (&Access, &Client),
    clean: bool,
    close: impl FnOnce(bool) -> Result<()>,
) -> Result<()> {
    if !call.progress().note_close(access) {
        return close(clean);
    }
    let mut is_repeated = true;
    let (settled, reported) = call.once(|| {
        is_repeated = false;
        check_seated(call, client);
        let settled = client.abort_open().and_then(|()| if clean { client.settle(false) } else { Ok(()) });
        (settled, client.report())
    });
    if let (Err(error), true) = (&reported, is_repeated) {
        client.note_told(error);
    }
    let earlier = call.recall();
    let closed = close(clean && settled.is_ok());
    let closed = earlier.unwrap_or_else(|| {
        call.answer(&closed);
        closed
    });
    settled.and(reported).and(closed)
}
