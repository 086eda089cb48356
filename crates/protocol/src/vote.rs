//! What one member says about one transaction.

use millpond_model::{Attrs, DType, Dims, Error, Region};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A transaction's place among those of one group in one stream.
///
/// Every member counts its own calls, so all derive the same value with no message. `resume` and `rewind`
/// begin a new round, which also brings members that had miscounted back into line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seq {
    pub round: u64,
    pub count: u64,
}

impl Seq {
    pub fn next(self) -> Self {
        Self { count: self.count.saturating_add(1), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    pub step: u64,
    /// The numbers of all records that the member wrote for the transaction.
    pub records: Vec<u64>,
    pub ballot: Ballot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ballot {
    Yes(Contribution),
    No(Failure),
}

impl Ballot {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Yes(_) => None,
            Self::No(failure) => Some(failure),
        }
    }
}

/// Why a transaction aborted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub error: Error,
    /// A member skipped the step because its `write` raised an earlier failure. Raising this one at a
    /// `write` too would make the others skip a step, and so on for ever.
    pub consequent: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, consequent: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contribution {
    pub attrs: Attrs,
    pub variables: Vec<VotedVariable>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VotedVariable {
    pub name: String,
    pub declared: Declared,
    pub blocks: Vec<VotedBlock>,
}

/// What all blocks of a variable must agree on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    pub dtype: DType,
    pub form: Form,
    /// For an appended variable, the first length is 0 until the votes are joined.
    pub shape: Dims,
    pub dims: Option<Vec<String>>,
    #[serde(with = "serde_bytes")]
    pub fill: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    Blocks,
    Whole,
    Appended,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VotedBlock {
    pub region: Region,
    pub pieces: Pieces,
}

/// A block's bytes, in order.
pub type Pieces = SmallVec<[Piece; 1]>;

/// Bytes of a record. In a vote `record` is the record's number; in a manifest, its position in the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub record: u64,
    pub offset: u64,
    pub len: u64,
}

impl Declared {
    /// Takes in `other`, or describes both sides of the first disagreement.
    pub(crate) fn merge(&mut self, other: &Self) -> Result<(), (String, String)> {
        fn differ<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
            a.is_some() && b.is_some() && a != b
        }
        let describe: fn(&Self) -> String = if self.dtype != other.dtype {
            |side| format!("type {}", side.dtype)
        } else if (self.form == Form::Appended) != (other.form == Form::Appended) {
            |side| if side.form == Form::Appended { "append" } else { "put" }.to_owned()
        } else if self.shape != other.shape {
            |side| match side.form {
                Form::Appended => format!("rows of shape {:?}", side.shape.get(1..).unwrap_or_default()),
                _ => format!("shape {:?}", side.shape),
            }
        } else if differ(&self.dims, &other.dims) {
            |side| format!("dims {:?}", side.dims.as_deref().unwrap_or_default())
        } else if differ(&self.fill, &other.fill) {
            |side| format!("the fill bytes {:02x?}", side.fill.as_deref().unwrap_or_default())
        } else {
            if self.dims.is_none() {
                self.dims.clone_from(&other.dims);
            }
            if self.fill.is_none() {
                self.fill.clone_from(&other.fill);
            }
            // A whole array beside blocks is one more block, and overlaps any that is not empty.
            if self.form != other.form {
                self.form = Form::Blocks;
            }
            return Ok(());
        };
        Err((describe(self), describe(other)))
    }
}
