//! Arrays inside the buffer, which a program computes into.
#![allow(unsafe_code)]

use std::{
    ptr::NonNull,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond_log::lock;
use millpond_model::{DType, Element, Extent, Result, bail, byte_count};
use millpond_protocol::session::Layout;

use crate::{
    Transaction,
    shared::{Attachment, Shared, State},
    transaction::wait_for_room,
};

/// An array inside the buffer. Its memory stays mapped, and is not reused, while this lives.
/// It is write-protected soon after its step is committed or aborted.
pub struct Reserved {
    /// `None` for an array with no elements.
    pages: Option<Arc<Pages>>,
    dtype: DType,
    byte_count: u64,
}

pub(crate) struct Pages {
    shared: Arc<Shared>,
    attachment: Option<Arc<Attachment>>,
    extent: Extent,
    record: u64,
    sealed: AtomicBool,
    /// Held while the program has a slice, and to protect the pages.
    lent: Mutex<()>,
}

impl Transaction {
    pub fn reserve(&self, name: &str, dtype: DType, count: &[u64], layout: Layout) -> Result<Reserved> {
        let shared = &self.client.shared;
        self.client.check_process()?;
        shared.pager.start()?;
        let mut block = shared.enter()?.session.declare(self.id, name, dtype, count, layout)?;
        let byte_count = byte_count(dtype, count).expect("the block was declared");
        let page_bytes = millpond_log::page_bytes();
        let taken = (byte_count > 0).then(|| {
            wait_for_room(shared, shared.interrupt, |session, ticket| {
                session.reserve(&mut block, page_bytes, ticket)
            })
        });
        let pages = taken.map(|taken| {
            taken.and_then(|(extent, record)| {
                let (pool, place) = shared.resolve(self.attachment.as_deref(), extent)?;
                pool.warm(place);
                let (shared, attachment) = (shared.clone(), self.attachment.clone());
                Ok(Arc::new(Pages {
                    shared,
                    attachment,
                    extent,
                    record,
                    sealed: AtomicBool::new(false),
                    lent: Mutex::new(()),
                }))
            })
        });
        let pages = pages.transpose();
        let mut state = shared.enter()?;
        match &pages {
            Ok(Some(pages)) => state.reserved.entry(self.id).or_default().push((block, pages.clone())),
            _ => state.session.conclude(block),
        }
        seal(shared, &mut state);
        shared.publish(&mut state);
        let pages = pages.map_err(|error| error.context(format_args!("cannot reserve {name:?}")))?;
        Ok(Reserved { pages, dtype, byte_count })
    }
}

/// Write-protects the arrays of steps that are no longer open. Only then do those steps vote, so that
/// nothing changes after its checksum.
pub(crate) fn seal(shared: &Shared, state: &mut State) {
    let State { reserved, session, .. } = state;
    for (block, pages) in
        reserved.extract_if(.., |&id, _| !session.is_open(id)).flat_map(|(_, blocks)| blocks)
    {
        pages.sealed.store(true, Ordering::Release);
        shared.pager.run(move || {
            let lent = pages.lent.lock();
            // Unprotected pages are still covered by their checksum.
            let _ = protect(&pages.shared, pages.attachment.as_deref(), pages.extent, false);
            drop(lent);
            let mut state = pages.shared.state();
            state.session.conclude(block);
            pages.shared.publish(&mut state);
        });
    }
}

fn protect(shared: &Shared, attachment: Option<&Attachment>, extent: Extent, writable: bool) -> Result<()> {
    shared.resolve(attachment, extent).and_then(|(pool, extent)| pool.protect(extent, writable))
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.shared.is_inherited() {
            return;
        }
        let (shared, attachment, extent, record) =
            (self.shared.clone(), self.attachment.clone(), self.extent, self.record);
        self.shared.pager.run(move || {
            // Pages that stay read-only must never be leased to this process again.
            if protect(&shared, attachment.as_deref(), extent, true).is_ok() {
                let mut state = shared.state();
                state.session.unview(record);
                shared.publish(&mut state);
            }
        });
    }
}

impl Reserved {
    /// The first element, in C order. It is aligned for any element type.
    pub fn as_ptr(&self) -> *mut u8 {
        let empty = NonNull::<u128>::dangling().cast();
        let place = self.pages.as_ref().map(|pages| {
            pages.shared.resolve(pages.attachment.as_deref(), pages.extent).expect("it was mapped")
        });
        place.map_or(empty, |(pool, extent)| pool.pointer(extent)).as_ptr()
    }

    pub fn byte_count(&self) -> u64 {
        self.byte_count
    }

    /// Lends the elements to `compute`, until the step is committed. `u8` gives the bytes of any type.
    pub fn with_mut<T: Element, R>(&self, compute: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        if T::DTYPE != self.dtype && T::DTYPE != DType::UInt8 {
            bail!(Invalid, "the reserved array holds {}, not {}", self.dtype, T::DTYPE);
        }
        let Some(pages) = &self.pages else { return Ok(compute(&mut [])) };
        drop(pages.shared.enter()?);
        let _lent = lock(&pages.lent);
        if pages.sealed.load(Ordering::Acquire) {
            bail!(Invalid, "the reserved array's step has been committed or aborted, so it cannot change");
        }
        // SAFETY: the pages are mapped, page-aligned and leased to this process. `lent` keeps them writable
        // and keeps this the only slice, and any bytes are an `Element`.
        let elements = unsafe {
            std::slice::from_raw_parts_mut(self.as_ptr().cast(), self.byte_count as usize / size_of::<T>())
        };
        Ok(compute(elements))
    }
}
