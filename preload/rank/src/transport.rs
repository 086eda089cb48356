//! The MPI's own transport as a [`Medium`], through the calls that the layer gives to `replay_offer_transport`.

use std::{
    io,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use millpond_carrier::{Addressee, Board, Delivery, Fabric, MESSAGE_BYTES_MAX, Mapping, Medium};
use millpond_model::{Result, bail};

use crate::state;

/// The first slots. All others are for sending.
const RECEIVES: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Ended {
    slot: u32,
    /// Negative for a failure.
    bytes: i32,
}

/// `replay_transport` of `engine.h`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Calls {
    send: unsafe extern "C" fn(u32, u32, *const u8, u32) -> i32,
    receive: unsafe extern "C" fn(u32, *mut u8, u32) -> i32,
    test: unsafe extern "C" fn(*mut Ended) -> i32,
}

static INSTALLED: OnceLock<Fabric> = OnceLock::new();

/// `rank` and `size` are the real MPI's.
pub fn offer(calls: Calls, rank: u32, size: u32) -> Result<()> {
    let (site, me) = state::find_site()?;
    if (rank, size) != (me, site.plan.size()) {
        bail!(
            Invalid,
            "its MPI has not found the other ranks; --mpi-transport needs the launcher of the program's own MPI"
        );
    }
    let transport = Transport::new(calls, rank, size, site.board_of(me)?);
    INSTALLED.get_or_init(|| Fabric::install(Box::new(transport)));
    Ok(())
}

/// The sending thread must not be in the MPI when the process exits, and that library's destructors run.
pub fn retire() {
    if let Some(fabric) = INSTALLED.get() {
        fabric.retire();
    }
}

/// It is never dropped, since the MPI may keep a buffer for ever.
struct Transport {
    calls: Calls,
    name: [u8; 4],
    size: u32,
    board: Arc<Mapping<Board>>,
    /// By slot. A send to a dead rank may never end, so there are as many as it takes: flows limit their own.
    buffers: Vec<Box<[u8]>>,
    labels: Vec<Option<usize>>,
    ended: Vec<Ended>,
    unposted: Vec<usize>,
    /// The labels of sends that failed at once.
    failures: Vec<usize>,
}

impl Transport {
    fn new(calls: Calls, rank: u32, size: u32, board: Arc<Mapping<Board>>) -> Self {
        let (buffers, labels, ended, failures) = Default::default();
        let mut transport = Self {
            calls,
            name: rank.to_le_bytes(),
            size,
            board,
            buffers,
            labels,
            ended,
            unposted: Vec::new(),
            failures,
        };
        transport.unposted = (0..RECEIVES).map(|_| transport.add_slot()).collect();
        transport
    }

    fn add_slot(&mut self) -> usize {
        self.buffers.push(vec![0; MESSAGE_BYTES_MAX].into());
        self.labels.push(None);
        self.ended.push(Ended::default());
        self.buffers.len() - 1
    }
}

fn failure() -> io::Error {
    io::Error::other("the MPI's transport has failed")
}

impl Medium for Transport {
    fn provider(&self) -> &str {
        "the MPI"
    }

    fn name(&self) -> &[u8] {
        &self.name
    }

    fn meet(&mut self, name: &[u8]) -> io::Result<Addressee> {
        let rank = name.try_into().ok().map(u32::from_le_bytes).filter(|&rank| rank < self.size);
        rank.map(|rank| Addressee(rank.into())).ok_or_else(failure)
    }

    fn is_worn_out(&self) -> bool {
        false
    }

    fn under_way(&self, is_counted: &dyn Fn(usize) -> bool) -> usize {
        self.labels.iter().flatten().filter(|&&label| is_counted(label)).count()
    }

    fn send(&mut self, to: Addressee, label: usize, [header, body]: [&[u8]; 2]) -> bool {
        let free = (RECEIVES..self.labels.len()).find(|&slot| self.labels[slot].is_none());
        let slot = free.unwrap_or_else(|| self.add_slot());
        let message = &mut self.buffers[slot][..header.len() + body.len()];
        message[..header.len()].copy_from_slice(header);
        message[header.len()..].copy_from_slice(body);
        // SAFETY: nothing touches the buffer until the slot has ended.
        match unsafe { (self.calls.send)(slot as u32, to.0 as u32, message.as_ptr(), message.len() as u32) } {
            0 => self.labels[slot] = Some(label),
            _ => self.failures.push(label),
        }
        true
    }

    fn receive(&mut self, take: &mut dyn FnMut(Delivery)) -> io::Result<()> {
        self.failures.drain(..).for_each(|label| take(Delivery::Failure(label)));
        while let Some(slot) = self.unposted.pop() {
            let buffer = &mut self.buffers[slot];
            // SAFETY: nothing touches the buffer until the slot has ended.
            if unsafe { (self.calls.receive)(slot as u32, buffer.as_mut_ptr(), buffer.len() as u32) } != 0 {
                return Err(failure());
            }
        }
        // SAFETY: there is room for every slot.
        let count = unsafe { (self.calls.test)(self.ended.as_mut_ptr()) };
        for &Ended { slot, bytes } in &self.ended[..count.try_into().map_err(|_| failure())?] {
            let slot = slot as usize;
            if slot < RECEIVES {
                // Nobody knows which flow a failed receive has left a hole in.
                let bytes: usize = bytes.try_into().map_err(|_| failure())?;
                self.board.mpi_bytes.fetch_add(bytes as u64, Relaxed);
                take(Delivery::Message(&self.buffers[slot][..bytes]));
                self.unposted.push(slot);
            } else if let Some(label) = self.labels[slot].take().filter(|_| bytes < 0) {
                take(Delivery::Failure(label));
            }
        }
        Ok(())
    }
}
