//! Millpond is a transactional burst buffer that starts with the job. A program hands over its arrays at the
//! speed of memory. They commit from all ranks or none, are readable at once, and drain to a directory as
//! Zarr v3.
//!
//! ```
//! use millpond::{ArrayView, Keep, Layout, Store, StreamChange};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("out");
//! let store = Store::open(path)?;
//! let heat = store.stream_with("heat", StreamChange::default().keep(Keep::Highest(3)))?;
//! let (mut field, mut next) = (vec![0.0f64; 64 * 64], 0);
//! if let Some(last) = heat.resume()? {
//!     (field, next) = (last.variable("T")?.to_vec()?, last.number() + 1);
//! }
//! for number in next..10 {
//!     field.iter_mut().for_each(|t| *t += 1.0);
//!     let step = heat.write(number)?;
//!     step.put("T", &ArrayView::new(&field, &[64, 64])?, Layout::new())?;
//!     step.commit()?;
//! }
//! store.close()?;
//! assert_eq!(heat.steps()?, [7, 8, 9]);
//! # Ok::<(), millpond::Error>(())
//! ```
//!
//! Every handle is `Send + Sync` and keeps its store open. In a forked child an inherited handle only gives
//! errors, and dropping it does nothing.

mod access;
#[doc(hidden)]
pub mod admin;
#[doc(hidden)]
pub mod deadline;
mod file;
mod follow;
mod host;
mod open;
mod pacing;
#[doc(hidden)]
pub mod replay;
mod service;
mod step;
mod store;
mod stream;
mod table;
mod transaction;
mod writer;

#[doc(hidden)]
pub use file::overlay;
pub use file::{File, FileInfo, FileOptions};
pub use follow::{Follow, Follower};
pub use millpond_client::Reserved;
pub use millpond_log::{ArrayView, ArrayViewMut};
pub use millpond_model::{
    Attrs, BlockMeta, DType, DrainMode, Element, Error, ErrorKind, Field, Json, Keep, Key, KeyType, Missing,
    Region, Result, StreamChange, StreamOptions,
    cells::Bytes,
    table::{Engine, IndexSchema},
};
pub use millpond_protocol::{session::Layout, vote::Party};
pub use open::{OpenOptions, nonce};
pub use service::{ServerInfo, Service};
pub use step::{Step, Variable};
pub use store::Store;
pub use stream::Stream;
pub use table::{Entry, Index, IndexScan, Put, RangeStats, Scan, ScanOptions, Table, TableOptions};
pub use transaction::{Claim, Transaction};
pub use writer::{Until, Writer};
