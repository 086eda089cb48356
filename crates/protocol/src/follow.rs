//! What a follower is owed. The catalog and a follower that polls the directory use the same rules.

use millpond_model::{Error, Serial, error};

use crate::journal::{Cursor, Flow, StreamState};

impl Cursor {
    /// Where a follower begins in a stream as it is now. A known `name` goes on where it was.
    pub fn begin(state: &StreamState, name: Option<&str>, after: Option<u64>, skip: bool) -> Self {
        match name.and_then(|name| state.followers.get(name)) {
            Some(stored) => Self { after: after.or(stored.after), skip, ..*stored },
            None => {
                let gone = state.displaced.filter(|_| after.is_none());
                Self {
                    position: Serial::default(),
                    after,
                    skip,
                    excused: gone.map(|gone| gone.serial).unwrap_or_default(),
                }
            }
        }
    }

    pub fn wants(&self, number: u64, serial: Serial) -> bool {
        serial > self.position && Some(number) > self.after
    }

    /// If `keep` displaced a step that the follower was owed, says so once and lets it go on.
    pub fn take_miss(&mut self, stream: &str, state: &StreamState) -> Option<Error> {
        let gone = state.displaced?;
        if self.skip || gone.serial <= self.excused || !self.wants(gone.number, gone.serial) {
            return None;
        }
        self.excused = gone.serial;
        let error = error!(
            NotFound,
            "keep displaced step {} of {stream:?} before this follower had it; follow with skip to pass over such steps",
            gone.number
        );
        Some(error.at_step(gone.number))
    }
}

impl Flow {
    /// How a follower that has had every step ends. `None` means that it waits.
    pub fn ending(self, stream: &str, until_finish: bool) -> Option<Result<(), Error>> {
        match self {
            Self::Finished => Some(Ok(())),
            Self::Closed if !until_finish => Some(Ok(())),
            Self::Lost => Some(Err(error!(
                WriterLost,
                "a writer of {stream:?} died, so no more steps are coming; follow again once the job has restarted"
            ))),
            Self::Unwritten | Self::Open | Self::Closed => None,
        }
    }
}
