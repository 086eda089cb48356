//! What the ranks write in one transaction. Its tag alone gives every byte, so any reader can be checked.

use std::sync::LazyLock;

use millpond_model::{Attrs, DType, Json, Missing, Region, StepMeta};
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
    /// It may commit without some ranks.
    pub partial: bool,
    pub subs: Vec<Sub>,
}

/// A sub-transaction, which has the name of its one variable.
#[derive(Debug)]
pub struct Sub {
    pub variable: Variable,
    pub ranks: Vec<u32>,
    pub by_count: bool,
    pub optional: bool,
    /// This rank aborts its first try.
    pub spoiler: Option<u32>,
    /// Its ranks wait for its outcome, and try again if it has failed.
    pub retried: bool,
}

impl Sub {
    fn draw(rng: &Rng, plan: &Plan, position: usize, bytes: u64) -> Self {
        let first = rng.within(0..=plan.ranks as u64 - 1) as u32;
        let ranks: Vec<_> = (0..plan.ranks).filter(|&rank| rank == first || rng.one_in(2)).collect();
        let shape = vec![rng.within(1..=1 + bytes / 32), 4];
        let mut blocks = cut(rng, Form::Rows, &shape, ranks.len() as u32);
        for part in &mut blocks {
            (part.rank, part.mode) =
                (ranks[part.rank as usize], rng.pick(&[Mode::Now, Mode::Now, Mode::Later]));
        }
        let window = (plan.tag * 16 + 999 + position * 8) % WINDOWS;
        let variable = Variable { name: format!("w{position}"), form: Form::Rows, shape, blocks, window };
        let (optional, retried) = (rng.one_in(2), rng.one_in(2));
        let spoiler = (rng.one_in(3) && (optional || retried || !plan.partial)).then(|| rng.pick(&ranks));
        Self { variable, ranks, by_count: rng.one_in(2), optional, spoiler, retried }
    }

    pub fn is_spoiled(&self) -> bool {
        self.spoiler.is_some() && !self.retried
    }

    pub fn attr_of(&self, rank: u32, attempt: usize) -> (String, Json) {
        (format!("{} of rank{rank}", self.variable.name), Json::from(attempt as u64))
    }

    /// Which try a step has of it.
    pub fn attempt_in(&self, meta: &StepMeta) -> Option<usize> {
        Some(meta.attrs.get(&self.attr_of(self.ranks[0], 0).0)?.as_i64()? as usize)
    }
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
        Self {
            tag,
            run,
            stream: stream.into(),
            ranks,
            variables: vec![variable],
            aborter: None,
            partial: false,
            subs: Vec::new(),
        }
    }

    /// Redraws the variables, to about `bytes` in all. None reserves more than `reserve_bytes_max`.
    pub(crate) fn vary(mut self, rng: &Rng, bytes: u64, reserve_bytes_max: u64, mistakes: bool) -> Self {
        let count = rng.within(1..=3);
        self.subs = (0..rng.pick(&[0, 0, 0, 0, 1, 2]))
            .map(|position| Sub::draw(rng, &self, position, bytes))
            .collect();
        let variable = |position| {
            let form = match rng.within(0..=if mistakes { 21 } else { 19 }) {
                drawn if self.partial => [Form::Rows, Form::Columns][drawn as usize % 2],
                20 if self.subs.is_empty() => Form::Holed,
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
        self.aborter = (mistakes && !self.partial && rng.one_in(10))
            .then(|| rng.within(0..=self.ranks as u64 - 1) as u32);
        self
    }

    /// Whether it must abort.
    pub fn is_spoiled(&self) -> bool {
        self.aborter.is_some()
            || self.subs.iter().any(|sub| sub.is_spoiled() && !sub.optional)
            || self.variables.iter().any(|own| matches!(own.form, Form::Holed | Form::Disputed))
    }

    /// Each rank signs, so that a mix shows even where a rank has no elements.
    pub fn attrs_of(&self, rank: u32) -> [(String, Json); 2] {
        ["tag".to_owned(), format!("rank{rank}")].map(|name| (name, Json::from(self.tag as u64)))
    }

    /// The attributes and variables of a step that lacks what `meta` says that it lacks.
    pub fn expected(&self, meta: &StepMeta) -> (Attrs, Vec<(&Variable, Vec<u8>)>) {
        let Missing { ranks: absent, subs: failed } = &meta.missing;
        let present = (0..self.ranks).filter(|rank| !absent.contains(rank));
        let mut attrs: Attrs = present.flat_map(|rank| self.attrs_of(rank)).collect();
        let mut variables: Vec<_> = self.variables.iter().map(|own| (own, own.expected(0, absent))).collect();
        let is_there = |sub: &&Sub| {
            !failed.contains(&sub.variable.name) && !sub.ranks.iter().all(|rank| absent.contains(rank))
        };
        for sub in self.subs.iter().filter(is_there) {
            let attempt = sub.attempt_in(meta).unwrap_or(0);
            attrs.extend(sub.ranks.iter().map(|&rank| sub.attr_of(rank, attempt)));
            variables.push((&sub.variable, sub.variable.expected(attempt, &[])));
        }
        (attrs, variables)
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

    fn expected(&self, attempt: usize, absent: &[u32]) -> Vec<u8> {
        let mut bytes = self.dense(self.window + attempt).to_vec();
        for part in self.blocks.iter().filter(|part| absent.contains(&part.rank)) {
            for run in part.region.runs(&Region::whole(&self.shape)) {
                bytes[2 * run.to as usize..][..2 * run.len as usize].fill(0);
            }
        }
        if self.form == Form::Sparse {
            let (len, hole) = (bytes.len(), FILL.repeat(self.shape[1] as usize));
            bytes[len - hole.len()..].copy_from_slice(&hole);
        }
        bytes
    }

    pub fn bytes_of(&self, block: usize, attempt: usize) -> Vec<u8> {
        let Part { rank, region, .. } = &self.blocks[block];
        let dense = self.dense(self.window + attempt + usize::from(self.form == Form::Disputed && *rank > 0));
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
