//! The words that every other crate speaks: ids, boxes, element types, names, settings and errors.
//! Nothing here does I/O.

mod address;
pub mod cells;
mod dtype;
mod error;
mod ids;
mod json;
mod key;
pub mod names;
mod path;
mod record;
mod region;
pub mod settings;
mod step;
mod stream;
pub mod table;
pub mod units;

pub use address::Address;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use ids::{BufferId, ClientId, ClusterId, GroupId, RecordId, Serial, ServerId, StoreId};
pub use json::Json;
pub use key::{Field, KEY_BYTES_MAX, Key, KeyType};
pub use path::FilePath;
pub use record::{CHECKSUM_SPAN_BYTES, Extent, Place, StoredRecord, Tier};
pub use region::{DIMENSIONS_MAX, Dims, Region, Run, byte_count};
pub use settings::{Listen, Placement, Settings, Transport};
pub use step::{
    Attrs, BlockMeta, Missing, Original, RANKS_MAX, STEP_NUMBER_MAX, StepKey, StepMeta, VariableMeta,
    blocks_of_rank,
};
pub use stream::{DrainMode, Keep, StreamChange, StreamOptions};
