//! A checkpoint that other ranks have yet to vote on. It has one rank's blocks, and any other read waits for the whole.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use millpond_client::{Asked, Reply};
use millpond_log::ArrayViewMut;
use millpond_model::{ErrorKind, Region, Result, bail, error};
use millpond_protocol::{
    life::Saved,
    message::{Answer, Lane, Request},
    vote::Seq,
};

use crate::{
    Step, Variable,
    access::{Access, unexpected},
};

pub(crate) struct OwnPart {
    lane: Lane,
    seq: Seq,
    rank: u32,
    appended: Vec<String>,
    /// The program has asked where its own rows are, and so does not take them for all.
    knows_place: AtomicBool,
    whole: OnceLock<Step>,
}

pub(super) fn ask(access: &Arc<Access>, lane: &Lane, exactly: Option<Seq>) -> Result<Option<(Saved, Asked)>> {
    let request = Request::Checkpoint { lane: lane.clone(), exactly };
    let (Some(mut asked), limit) = (access.client()?.ask(request)?, access.host.site.settings.timeout())
    else {
        return Ok(None);
    };
    match asked.wait(Some(limit))? {
        Reply::Answer(Answer::Checkpoint(saved)) => Ok(saved.map(|saved| (*saved, asked))),
        Reply::Answer(other) => Err(unexpected(&other)),
        Reply::NoServer => bail!(Unavailable, "the server stopped before it answered"),
        Reply::NotYet => bail!(Timeout, "a checkpoint of {:?} is not whole after {limit:?}", lane.stream),
    }
}

impl OwnPart {
    pub(super) fn new(lane: &Lane, seq: Seq, rank: u32, appended: Vec<String>) -> Self {
        Self { lane: lane.clone(), seq, rank, appended, knows_place: false.into(), whole: OnceLock::new() }
    }

    /// Waits for the other ranks.
    pub fn whole(&self, part: &Step) -> Result<&Step> {
        if let Some(whole) = self.whole.get() {
            return Ok(whole);
        }
        let _aside = super::aside();
        let aborted =
            || error!(Aborted, "{} aborted, and this restarted rank has only its own part of it", part.key());
        let (saved, hold) = ask(part.access(), &self.lane, Some(self.seq))?.ok_or_else(aborted)?;
        Step::open(part.access(), saved.step, Some(hold)).map(|whole| self.whole.get_or_init(|| whole))
    }

    pub fn note_place(&self) {
        self.knows_place.store(true, Relaxed);
    }

    pub fn check_rank(&self, part: &Step, rank: u32) -> Result<()> {
        if rank != self.rank {
            bail!(
                Invalid,
                "{} is not whole yet, so restarted rank {} cannot tell what rank {rank} wrote",
                part.key(),
                self.rank
            );
        }
        self.note_place();
        Ok(())
    }

    /// `read_own` reads the part's own records.
    pub fn read(
        &self,
        (part, variable): (&Step, &Variable),
        out: &mut ArrayViewMut,
        start: &[u64],
        read_own: impl FnOnce(&mut ArrayViewMut) -> Result<()>,
    ) -> Result<()> {
        let (name, region) = (variable.name(), Region::new(start, out.shape()));
        let is_appended = self.appended.iter().any(|own| own == name);
        if is_appended && !self.knows_place.load(Relaxed) {
            bail!(
                Invalid,
                "{} is not whole yet, so a restarted rank has only its own rows of {name:?}; read them with of_rank",
                part.key()
            );
        }
        let shared = || variable.own_blocks().iter().filter_map(|block| block.region.intersect(&region));
        if !region.fits(variable.shape())
            || shared().map(|own| own.elements()).sum::<u64>() == region.elements()
        {
            match read_own(out) {
                // It has been decided meanwhile.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                read => return read,
            }
        }
        let (whole, mut start) = (self.whole(part)?.variable(name)?, region.start.clone());
        if is_appended {
            start[0] += whole.region_of_rank(self.rank)?.start[0];
        }
        whole.read(out, &start)
    }
}
