//! The order in which a server that stops gives up its threads, its log, its epoch and its seat.

use std::sync::atomic::Ordering;

use millpond_archive::NoSteps;
use millpond_log::{lock, warn};
use millpond_model::Result;
use millpond_protocol::{journal::Change, node::Ending};

use super::EventLoop;
use crate::jobs::Storage;

impl EventLoop {
    /// Clients hear that the server has stopped only when nothing of it is left.
    pub(super) fn end(self, ending: Ending) -> Result<()> {
        let Self {
            calls,
            workers,
            bulk,
            tables,
            storage,
            ledger,
            local,
            network,
            seat,
            mut sockets,
            node,
            signs,
            scribe,
            meter,
            mut chronicle,
            ..
        } = self;
        signs.ending.store(true, Ordering::Release);
        drop((calls, local, network, workers, bulk, tables, ledger));
        let Storage { site, card, logbook, bytes_written, .. } = &*storage;
        // The log goes before the mark, so that a kill in between leaves no buffer that nobody may adopt.
        let is_needless = !matches!(ending, Ending::Keep(_)) || !node.is_enrolled();
        let retired = is_needless && seat.discard_log().inspect_err(|error| logbook.warn(error)).is_ok();
        if let Some(epoch) = lock(&storage.epoch).as_mut().filter(|_| retired && ending == Ending::Dissolve) {
            if let Ok(journal) = site.directory.journal() {
                site.directory.sweep_joints(journal.contents());
            }
            site.directory
                .remove_members_but(card)
                .and(epoch.commit(&[Change::Mark(None)], &mut NoSteps))
                .unwrap_or_else(|error| logbook.warn(error));
        }
        let _ = storage.resign();
        chronicle.end(&ending, meter.read(bytes_written));
        drop(scribe);
        if retired {
            let _ = site.directory.remove_member(card);
            seat.remove_folder().unwrap_or_else(warn);
        } else {
            drop(seat);
        }
        sockets.unflushed.extend(sockets.all.keys());
        sockets.flush();
        if let Ending::Keep(result) = ending { result } else { Ok(()) }
    }
}
