//! What the ranks write in one transaction. Its tag alone gives every byte, so any reader can be checked.

use std::sync::LazyLock;

use millpond_model::{Attrs, DType, Json, Region, StepMeta};
use millpond_protocol::session::Layout;

use crate::rng::Rng;

pub const DTYPE: DType = DType::UInt16;
const FILL: [u8; 2] = [0xab, 0xcd];
const WINDOWS: usize = 1 << 16;

/// Each array is a window on this, so that making one costs only a copy.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let rng = Rng::new(0);
    let period: Vec<u8> = (0..WINDOWS / 8 + 1).flat_map(|_| rng.bits().to_le_bytes()).collect();
    period.repeat(128)
});

#[derive(Debug)]
pub struct Plan {
    pub tag: usize,
    /// `None` for a process that writes alone.
    pub run: Option<u64>,
    pub stream: String,
    pub ranks: u32,
    /// Sorted by name.
    pub variables: Vec<Variable>,
    /// This rank aborts.
    pub aborter: Option<u32>,
}

pub struct Variable {
    pub name: String,
    pub form: Form,
    pub shape: Vec<u64>,
    /// In rank order.
    pub blocks: Vec<Part>,
    window: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Rows,
    Columns,
    Appended,
    /// Several ranks may put all of it.
    Whole,
    /// A block is missing, and there is a fill.
    Sparse,
    /// A block is missing, which must abort the step.
    Holed,
    /// Ranks put all of it with different contents, which must abort the step.
    Disputed,
}

pub struct Part {
    pub rank: u32,
    pub region: Region,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Now,
    /// `copy=False`.
    Later,
    Reserve,
}

impl Plan {
    /// One array of about `bytes`, of which each rank puts some rows.
    pub fn simple(tag: usize, run: Option<u64>, stream: &str, ranks: u32, bytes: u64) -> Self {
        let rows = (bytes / 16).div_ceil(ranks.into()).max(1);
        let part =
            |rank| Part { rank, region: Region::new(&[rows * rank as u64, 0], &[rows, 8]), mode: Mode::Now };
        let (shape, blocks) = (vec![rows * ranks as u64, 8], (0..ranks).map(part).collect());
        let variable =
            Variable { name: "a".into(), form: Form::Rows, shape, blocks, window: tag * 16 % WINDOWS };
        Self { tag, run, stream: stream.into(), ranks, variables: vec![variable], aborter: None }
    }

    /// Redraws the variables, to about `bytes` in all. None reserves more than `reserve_bytes_max`.
    pub(crate) fn vary(mut self, rng: &Rng, bytes: u64, reserve_bytes_max: u64, mistakes: bool) -> Self {
        let count = rng.within(1..=3);
        let variable = |position| {
            let form = match rng.within(0..=if mistakes { 21 } else { 19 }) {
                20 => Form::Holed,
                21 if self.ranks > 1 => Form::Disputed,
                drawn => {
                    [Form::Rows, Form::Columns, Form::Appended, Form::Whole, Form::Sparse][drawn as usize % 5]
                }
            };
            let elements = rng.within(bytes / count / 4..=bytes / count / 2);
            let columns = rng.within(1..=8).max(elements / 16);
            let shape = vec![elements.div_ceil(columns).max(1), columns];
            let mut blocks = cut(rng, form, &shape, self.ranks);
            for part in blocks.iter_mut().filter(|_| rng.one_in(3)) {
                let small = part.region.elements() * 2 <= reserve_bytes_max;
                part.mode = if small && rng.one_in(2) { Mode::Reserve } else { Mode::Later };
            }
            let window = (self.tag * 16 + position as usize * 4) % WINDOWS;
            Variable { name: format!("v{position}"), form, shape, blocks, window }
        };
        self.variables = (0..count).map(variable).collect();
        self.aborter = (mistakes && rng.one_in(10)).then(|| rng.within(0..=self.ranks as u64 - 1) as u32);
        self
    }

    /// Whether it must abort.
    pub fn is_spoiled(&self) -> bool {
        self.aborter.is_some()
            || self.variables.iter().any(|own| matches!(own.form, Form::Holed | Form::Disputed))
    }

    /// Each rank signs, so that a mix shows even where a rank has no elements.
    pub fn attrs_of(&self, rank: u32) -> [(String, Json); 2] {
        ["tag".to_owned(), format!("rank{rank}")].map(|name| (name, Json::from(self.tag as u64)))
    }

    pub fn attrs(&self) -> Attrs {
        (0..self.ranks).flat_map(|rank| self.attrs_of(rank)).collect()
    }

    pub fn tag_in(meta: &StepMeta) -> Option<usize> {
        Some(meta.attrs.get("tag")?.as_i64()? as usize)
    }
}

fn cut(rng: &Rng, form: Form, shape: &[u64], ranks: u32) -> Vec<Part> {
    let part = |rank, region| Part { rank, region, mode: Mode::Now };
    if matches!(form, Form::Whole | Form::Disputed) {
        let putters = (0..ranks).filter(|&rank| rank == 0 || form == Form::Disputed || rng.one_in(3));
        return putters.map(|rank| part(rank, Region::whole(shape))).collect();
    }
    let (axis, count) = (usize::from(form == Form::Columns), ranks * rng.within(1..=2) as u32);
    // What is missing is the last row.
    let end = shape[axis] - u64::from(matches!(form, Form::Sparse | Form::Holed));
    let mut edges: Vec<u64> = (1..count).map(|_| rng.within(0..=end)).chain([0, end]).collect();
    edges.sort_unstable();
    let parts = (0..count).map(|position| {
        let (mut region, at) = (Region::whole(shape), position as usize);
        (region.start[axis], region.count[axis]) = (edges[at], edges[at + 1] - edges[at]);
        part(position * ranks / count, region)
    });
    parts.collect()
}

impl Variable {
    fn dense(&self, window: usize) -> &[u8] {
        &NOISE[window..][..2 * self.shape.iter().product::<u64>() as usize]
    }

    pub fn expected(&self) -> Vec<u8> {
        let mut bytes = self.dense(self.window).to_vec();
        if self.form == Form::Sparse {
            let (len, hole) = (bytes.len(), FILL.repeat(self.shape[1] as usize));
            bytes[len - hole.len()..].copy_from_slice(&hole);
        }
        bytes
    }

    pub fn bytes_of(&self, block: usize) -> Vec<u8> {
        let Part { rank, region, .. } = &self.blocks[block];
        let dense = self.dense(self.window + usize::from(self.form == Form::Disputed && *rank > 0));
        let mut bytes = Vec::new();
        for run in region.runs(&Region::whole(&self.shape)) {
            bytes.extend_from_slice(&dense[2 * run.to as usize..][..2 * run.len as usize]);
        }
        bytes
    }

    pub fn layout(&self, block: usize) -> Layout<'_> {
        let placed = Layout::new().shape(&self.shape).start(&self.blocks[block].region.start);
        match self.form {
            Form::Rows | Form::Columns | Form::Holed => placed,
            Form::Sparse => placed.fill(&FILL),
            Form::Appended => Layout::new().append(),
            Form::Whole | Form::Disputed => Layout::new(),
        }
    }
}

impl std::fmt::Debug for Variable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} {:?}", self.name, self.form, self.shape)
    }
}
