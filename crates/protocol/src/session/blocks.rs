//! Fills a transaction with blocks and attributes.
//!
//! A block is written in three moves, so that no lock is held during a copy: [`Session::declare`] it,
//! [`Session::allocate`] and fill slots until all its bytes are in, and [`Session::conclude`] it.

use std::task::Poll;

use millpond_model::{
    DType, Extent, Json, Region, Result, bail, byte_count, error, names, units::format_bytes,
};

use super::{DraftId, Layout, Session, Ticket, drafts::Draft, lease, patches};
use crate::{
    keeper::ALIGN_BYTES,
    message::{Batch, Handed},
    vote::{Contribution, Declared, Form, Likeness, Piece, Pieces, VotedBlock, VotedVariable},
};

/// Records are checksummed in parallel and moved whole, so none but a reserved array is larger.
const RECORD_BYTES_MAX: u64 = 64 << 20;
/// Those that go over the network are smaller, and leave while the next is written. So are a patch's, since
/// closing a file waits for their checksums.
const TRAVELLING_RECORD_BYTES_MAX: u64 = 8 << 20;
/// What one rank's names, boxes and attributes in one step may come to. It keeps a vote within a frame.
const DESCRIPTION_BYTES_MAX: usize = 128 << 20;

/// A block that is being written.
#[derive(Debug)]
pub struct Block {
    draft: DraftId,
    variable: usize,
    position: usize,
    bytes: u64,
    placed_bytes: u64,
    /// The run that holds its last slot, until that is filled.
    filling: Option<usize>,
    reserved: bool,
}

/// Bytes `from_byte..from_byte + to.len` of the block go to `to`.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub to: Extent,
    pub from_byte: u64,
}

/// A part of the lease that will be a record.
pub(super) struct Run {
    pub record: Handed,
    filling: u32,
    handed: bool,
}

impl Draft {
    fn describe(&mut self, bytes: usize) -> Result<()> {
        if self.description_bytes + bytes > DESCRIPTION_BYTES_MAX {
            let limit = format_bytes(DESCRIPTION_BYTES_MAX as u64);
            bail!(
                Full,
                "one rank's names, boxes and attributes in a step may take {limit}; put fewer, larger blocks"
            );
        }
        self.description_bytes += bytes;
        Ok(())
    }

    fn add_block(&mut self, name: &str, declared: Declared, region: Region) -> Result<(usize, usize)> {
        self.describe(48 + 18 * region.count.len())?;
        let variable = match self.positions.get(name) {
            Some(&known) => {
                let merged = self.contribution.variables[known].declared.merge(&declared);
                merged.map_err(|(first, this)| {
                    error!(Invalid, "an earlier block gave {first}, and this one gives {this}")
                })?;
                known
            }
            None => {
                names::check_variable(name)?;
                let holder = names::groups_of(name).find(|group| self.positions.contains_key(*group));
                let member =
                    self.groups.get(name).map(|&member| self.contribution.variables[member].name.as_str());
                if let Some(other) = holder.or(member) {
                    bail!(Invalid, "it collides with {other:?}, since a variable cannot also be a group");
                }
                self.describe(
                    64 + name.len() + declared.dims.iter().flatten().map(|dim| dim.len() + 2).sum::<usize>(),
                )?;
                self.positions.insert(name.into(), self.contribution.variables.len());
                for group in names::groups_of(name) {
                    if !self.groups.contains_key(group) {
                        self.groups.insert(group.into(), self.contribution.variables.len());
                    }
                }
                self.contribution.variables.push(VotedVariable {
                    name: name.to_owned(),
                    declared,
                    blocks: Vec::with_capacity(1),
                });
                self.contribution.variables.len() - 1
            }
        };
        let blocks = &mut self.contribution.variables[variable].blocks;
        blocks.push(VotedBlock { region, pieces: Pieces::new() });
        Ok((variable, blocks.len() - 1))
    }

    /// Records that the block's next bytes go to `extent`, in a run that is extended if it can be.
    fn place(
        &mut self,
        block: &mut Block,
        extent: Extent,
        viewed: bool,
        records_made: &mut u64,
        bytes_max: u64,
    ) -> Slot {
        let extends = |run: &Run| {
            let Handed { extent: last, viewed: last_viewed, .. } = run.record;
            !(run.handed || viewed || last_viewed)
                && last.end() == extent.offset
                && last.len + extent.len <= bytes_max
        };
        if !self.runs.last().is_some_and(extends) {
            *records_made += 1;
            let record = Handed { number: *records_made, extent: Extent { len: 0, ..extent }, viewed };
            self.runs.push(Run { record, filling: 0, handed: false });
        }
        block.filling = Some(self.runs.len() - 1);
        let run = self.runs.last_mut().expect("there is one");
        let len = extent.len.min(block.bytes - block.placed_bytes);
        let piece = Piece { record: run.record.number, offset: run.record.extent.len, len };
        self.contribution.variables[block.variable].blocks[block.position].pieces.push(piece);
        run.record.extent.len += extent.len;
        run.filling += 1;
        self.written_bytes += extent.len;
        self.unhanded_bytes += extent.len;
        block.placed_bytes += len;
        Slot { to: Extent { offset: extent.offset, len }, from_byte: block.placed_bytes - len }
    }

    fn filled(&mut self, block: &mut Block) {
        if let Some(run) = block.filling.take() {
            self.runs[run].filling -= 1;
        }
    }

    pub(super) fn take_written(&mut self) -> Batch {
        let written = self.runs.iter_mut().filter(|run| run.filling == 0 && !run.handed).map(|run| {
            run.handed = true;
            self.unhanded_bytes -= run.record.extent.len;
            run.record
        });
        Batch { records: written.collect(), lane: self.lane.clone(), seq: self.seq, part: self.part() }
    }
}

impl Session {
    pub fn declare(
        &mut self,
        id: DraftId,
        name: &str,
        dtype: DType,
        count: &[u64],
        layout: Layout,
    ) -> Result<Block> {
        let draft = self.get(id);
        draft.check_open()?;
        let added = byte_count(dtype, count).and_then(|bytes| {
            let (declared, region) = layout.resolve(dtype, count)?;
            Ok((bytes, draft.add_block(name, declared, region)?))
        });
        let (bytes, (variable, position)) = added.map_err(|error| {
            draft.about(error.context(format_args!(
                "cannot put {:?} in {}",
                names::shorten(name),
                draft.title()
            )))
        })?;
        draft.writing += 1;
        draft.copying += 1;
        Ok(Block { draft: id, variable, position, bytes, placed_bytes: 0, filling: None, reserved: false })
    }

    /// The block's next slot, or `None` when it has had all or needs none. The slot before has been filled.
    pub fn allocate(&mut self, block: &mut Block, ticket: &mut Option<Ticket>) -> Poll<Result<Option<Slot>>> {
        if self.is_decided_before(block.draft) {
            return Poll::Ready(Ok(None));
        }
        self.get(block.draft).filled(block);
        std::task::ready!(self.poll_lease(ticket))?;
        let left = block.bytes - block.placed_bytes;
        let (own, bytes_max) = (self.writes_own_pool(), self.record_bytes_max(block.draft));
        if bytes_max < RECORD_BYTES_MAX && self.drafts[&block.draft].unhanded_bytes >= bytes_max {
            self.hand_over_written();
        }
        let draft = self.drafts.get_mut(&block.draft).expect("it is being written");
        if let Some(error) = draft.doom() {
            return Poll::Ready(Err(error));
        }
        if left == 0 {
            return Poll::Ready(Ok(None));
        }
        let after = draft.runs.last().map(|run| run.record.extent.end());
        let free = if own { &mut self.retention.own_free } else { &mut self.lease.free };
        if let Some(extent) = lease::take_some(free, left.min(bytes_max), after) {
            return Poll::Ready(Ok(Some(draft.place(
                block,
                extent,
                false,
                &mut self.records_made,
                bytes_max,
            ))));
        }
        let written_bytes = draft.written_bytes;
        if own {
            self.hand_over_written()
        } else {
            self.ask_lease(left, false, written_bytes, ticket)
        }
        Poll::Pending
    }

    pub fn writes_own_pool(&self) -> bool {
        !self.is_resident() || self.lease.elsewhere
    }

    pub(super) fn record_bytes_max(&self, id: DraftId) -> u64 {
        if self.is_resident() && !self.has_company() && !self.drafts[&id].is_patch() {
            return RECORD_BYTES_MAX;
        }
        let pool = self.capacity().min(self.retention.own_capacity);
        TRAVELLING_RECORD_BYTES_MAX.min(pool / 8).next_multiple_of(ALIGN_BYTES)
    }

    /// Whole pages for all of a block that is not empty, and the number of their record. The block is
    /// concluded once they are write-protected. They are not reused before [`Self::unview`].
    pub fn reserve(
        &mut self,
        block: &mut Block,
        page_bytes: u64,
        ticket: &mut Option<Ticket>,
    ) -> Poll<Result<(Extent, u64)>> {
        std::task::ready!(self.poll_lease(ticket))?;
        let viewed_bytes = self.views.values().sum::<u64>();
        let own = !self.is_resident() || self.is_decided_before(block.draft);
        let (capacity, setting) =
            if own { (self.retention.own_capacity, "pool") } else { (self.capacity(), "memory") };
        let draft = self.drafts.get_mut(&block.draft).expect("it is being written");
        if let Some(error) = draft.doom() {
            return Poll::Ready(Err(error));
        }
        let free = if own { &mut self.retention.own_free } else { &mut self.lease.free };
        let Some(extent) = lease::take_pages(free, block.bytes, page_bytes) else {
            let bytes = block.bytes.next_multiple_of(page_bytes) + page_bytes;
            if (own || viewed_bytes > 0) && viewed_bytes + bytes > capacity {
                let [bytes, viewed, capacity] = [bytes, viewed_bytes, capacity].map(format_bytes);
                return Poll::Ready(Err(error!(
                    Full,
                    "{bytes} can never fit the buffer of {capacity} while this process holds {viewed} of reserved \
                     arrays; drop those of earlier steps, or raise the {setting} setting"
                )));
            }
            if own {
                self.hand_over_written()
            } else {
                self.ask_lease(bytes, true, 0, ticket)
            }
            return Poll::Pending;
        };
        draft.place(block, extent, true, &mut self.records_made, 0);
        draft.reserved = Some(page_bytes);
        draft.copying -= 1;
        block.reserved = true;
        self.views.insert(self.records_made, extent.len);
        Poll::Ready(Ok((extent, self.records_made)))
    }

    /// The program has dropped a reserved array, whose block has been concluded.
    pub fn unview(&mut self, record: u64) {
        self.views.remove(&record);
        let mut runs = self.drafts.values_mut().flat_map(|draft| &mut draft.runs);
        match runs.find(|run| run.record.number == record && !run.handed) {
            Some(run) => run.record.viewed = false,
            None if self.retention.has(record) => self.let_go([record]),
            None => self.tell_unviewed(vec![record]),
        }
    }

    /// Ends a block. One that did not get all its slots filled is left out of the step.
    pub fn conclude(&mut self, mut block: Block) {
        let id = block.draft;
        let draft = self.get(id);
        draft.filled(&mut block);
        draft.writing -= 1;
        draft.copying -= u32::from(!block.reserved);
        if self.lease.recalled {
            self.hand_over_written();
        }
        self.move_on(id);
    }

    pub fn set_likeness(&mut self, id: DraftId, likeness: Likeness) {
        let step = self.get(id).step.as_mut().expect("only a step can be a copy");
        step.likeness = Some(likeness.into());
    }

    /// Sets or, with `None`, removes an attribute.
    pub fn set_attr(&mut self, id: DraftId, name: &str, value: Option<Json>) -> Result<()> {
        let draft = self.get(id);
        draft.check_open()?;
        names::check_label("attribute", name)?;
        let size = |value: &Json| 8 + name.len() + value.as_str().len();
        draft.describe(value.as_ref().map_or(0, size))?;
        let attrs = &mut draft.contribution.attrs;
        let old = match value {
            Some(value) => attrs.insert(name.to_owned(), value),
            None => attrs.remove(name),
        };
        draft.description_bytes -= old.as_ref().map_or(0, size);
        Ok(())
    }

    pub(super) fn hand_over_written(&mut self) {
        let batches: Vec<_> = self
            .drafts
            .values_mut()
            .filter(|draft| draft.unhanded_bytes > 0)
            .map(|draft| draft.take_written())
            .collect();
        if self.broken.is_none() {
            batches.into_iter().for_each(|batch| self.hand_over(batch));
        }
    }
}

/// Leaves out the blocks whose `put` failed.
pub(super) fn complete(mut contribution: Contribution) -> Contribution {
    contribution.variables.retain_mut(|variable| {
        let size = variable.declared.dtype.size() as u64;
        variable.blocks.retain(|block| {
            block.pieces.iter().map(|piece| piece.len).sum::<u64>() == block.region.elements() * size
        });
        if variable.declared.form == Form::Ranges {
            variable.blocks.dedup_by(|next, range| patches::join(range, next));
        }
        !variable.blocks.is_empty()
    });
    // The vote is kept until its outcome.
    contribution.variables.shrink_to_fit();
    contribution
}
