//! What one member says about one transaction.

use std::sync::Arc;

use millpond_model::{
    Attrs, BlockMeta, DType, Dims, Error, Missing, Region, Result, STEP_NUMBER_MAX, Serial, StoreId, bail,
    error, names, units::format_bytes,
};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{
    codec,
    deal::{Deed, Partners},
    file::PATCHES,
    life::SNAPSHOTS,
    manifest::ENCODED_BYTES_MAX,
    message::Lane,
    ring,
};

/// A transaction's place among those of one group in one stream, or under one label.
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    /// In a stream's lane there is just one, and after that perhaps a snapshot.
    pub steps: Vec<StepVote>,
    pub terms: Terms,
    /// The member votes no.
    pub refusal: Option<Failure>,
}

/// All that a member asks of a transaction besides its steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// It may commit without members that have gone.
    pub partial: bool,
    pub deeds: Vec<Deed>,
    /// The group's transactions in other lanes that came earlier in one of its streams.
    pub after: Vec<(String, Seq)>,
    /// The member takes no part in the lane's transactions from this one up to the present.
    pub since: Option<Seq>,
    /// Only rank 0's id counts.
    pub partners: Option<Box<Partners>>,
    /// How many lives of the rank came before the one that votes. The last one's vote counts.
    pub restarts: u32,
    /// It is a checkpoint. With the next transaction of each lane in which the rank then had undecided ones.
    pub horizon: Option<Box<[(Lane, Seq)]>>,
}

/// A member's part of one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepVote {
    pub stream: String,
    pub number: u64,
    /// The round of the stream's lane in which it began.
    pub round: u64,
    pub body: Body,
    /// The member's last try at each.
    pub subs: Vec<SubVote>,
    pub likeness: Option<Arc<Likeness>>,
}

/// Makes a step a copy of one in another store, whichever process wrote it here and in whatever blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Likeness {
    pub delivery: Delivery,
    pub ranks: u32,
    pub missing: Missing,
    /// For each variable.
    pub blocks: Vec<Vec<BlockMeta>>,
}

/// A copy commits only straight after the one before it, so none arrives twice and none is left out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    pub store: StoreId,
    /// The serials there of the step before, and of this one.
    pub after: Serial,
    pub serial: Serial,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Body {
    /// The numbers of all records that the member wrote for it, ascending.
    pub records: Vec<u64>,
    pub contribution: Contribution,
}

/// A member's part of one try at a sub-transaction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubVote {
    pub name: String,
    pub attempt: u32,
    pub party: Party,
    pub optional: bool,
    /// Or why it failed.
    pub body: Result<Body, String>,
}

impl SubVote {
    /// The `attempt` of a pledge that only says that its rank will not try again.
    pub const NO_MORE: u32 = u32::MAX;
}

/// Who takes part in a sub-transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Party {
    /// These ranks, and no others.
    Ranks(Vec<u32>),
    /// Any ranks, but just so many.
    Count(u32),
}

/// Tells apart the steps of one transaction, with no message. A stream's lane has only part 0.
pub fn part_of(lane: &str, stream: &str, number: u64) -> u64 {
    if lane == stream { 0 } else { ring::hash(number, stream.bytes().map(u64::from)) | 1 }
}

impl Vote {
    /// Its step's number, if it has just one.
    pub fn number(&self) -> Option<u64> {
        match &self.steps[..] {
            [step] if step.stream != PATCHES => Some(step.number),
            [step, last] if last.stream == SNAPSHOTS => Some(step.number),
            _ => None,
        }
    }

    pub fn writes(&self, stream: &str) -> bool {
        self.steps.iter().any(|step| step.stream == stream)
    }

    /// Names the transaction in a message.
    pub fn title(&self, lane: &str) -> String {
        title(lane, self.steps.first().map(|step| (step.stream.as_str(), step.number)))
    }

    /// Makes it a no that says nothing else, if it would not fit in a frame. One body alone has a lower limit.
    pub(crate) fn refuse_if_too_large(&mut self, lane: &str) {
        if matches!(&self.steps[..], [step] if step.subs.is_empty() && step.likeness.is_none())
            || codec::len(self) <= ENCODED_BYTES_MAX
        {
            return;
        }
        let (title, limit) = (self.title(lane), format_bytes(ENCODED_BYTES_MAX));
        let error = error!(
            Full,
            "{title} aborted: one rank's names, boxes and attributes in a transaction may take {limit}; use several"
        );
        self.refusal.get_or_insert(error.into());
        for StepVote { body, subs, likeness, .. } in &mut self.steps {
            let bodies = subs.iter_mut().filter_map(|sub| sub.body.as_mut().ok()).chain([body]);
            bodies.for_each(|body| body.contribution = Contribution::default());
            *likeness = None;
        }
    }

    /// Names go into the directory's paths, so they are checked here as well as at the call.
    pub(crate) fn check(&self, lane: &Lane) -> Result<()> {
        let is_sound = |step: &StepVote| {
            let mut bodies = step.subs.iter().filter_map(|sub| sub.body.as_ref().ok()).chain([&step.body]);
            let is_patch = step.stream == PATCHES && step.number == 0 && self.terms.partners.is_none();
            let is_snapshot = step.stream == SNAPSHOTS && !lane.is_labelled();
            (is_patch || is_snapshot || names::check_stream(&step.stream).is_ok())
                && step.number <= STEP_NUMBER_MAX
                && bodies.all(|body| body.records.is_sorted_by(|a, b| a < b))
        };
        let fits = lane.is_labelled() || (self.number().is_some() && self.writes(&lane.stream));
        let has_snapshot = matches!(&self.steps[..], [_, last] if last.stream == SNAPSHOTS);
        if !fits || (self.terms.horizon.is_some() && !has_snapshot) || !self.steps.iter().all(is_sound) {
            bail!(Invalid, "the vote for {} is malformed", self.title(&lane.stream));
        }
        Ok(())
    }
}

/// `step` is the transaction's first.
pub(crate) fn title(lane: &str, step: Option<(&str, u64)>) -> String {
    if lane == PATCHES {
        return "a write to files".to_owned();
    }
    let step =
        step.filter(|step| step.0 != PATCHES).map(|(stream, number)| format!("step {number} of {stream:?}"));
    let Some(label) = lane.strip_prefix('/') else {
        return step.unwrap_or_else(|| format!("a step of {lane:?}"));
    };
    let label = label.strip_prefix('=').map_or(String::new(), |label| format!(" {label:?}"));
    format!("the transaction{label}{}", step.map_or(String::new(), |step| format!(" with {step}")))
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
    /// Of a file. Later blocks cover earlier ones.
    Ranges,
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
