//! Committed steps.

mod afar;
mod drained;
mod inventory;
mod variable;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use drained::Drained;
use inventory::Inventory;
use millpond_archive::Depth;
use millpond_client::Asked;
use millpond_log::lock;
use millpond_model::{Attrs, Error, Missing, Result, StepKey, StepMeta, error, names};
use millpond_protocol::{manifest::Outline, message::Opened};
pub use variable::Variable;

use crate::{access::Access, replay};

/// A committed step. Through a server it stays readable, whatever `keep` does, until closed or dropped.
#[derive(Clone)]
pub struct Step(Arc<Inner>);

struct Inner {
    // Before `access`, whose drop may close the store.
    hold: Mutex<Option<Asked>>,
    access: Arc<Access>,
    key: StepKey,
    inventory: Inventory,
    drained: Drained,
    closed: AtomicBool,
    replay: Replay,
}

pub(crate) type Description = (Arc<StepMeta>, Option<Box<Outline>>);

/// How a step differs in a rank that is started again when it dies.
#[derive(Default)]
pub(crate) struct Replay {
    pub logs_reads: bool,
    pub own_part: Option<replay::OwnPart>,
    /// Why a step that an earlier life had cannot be opened again.
    gone: Option<Error>,
}

/// The step that `resume` gave for each stream, which is released at the stream's next write.
#[derive(Default)]
pub(crate) struct Resumed(Mutex<BTreeMap<String, Weak<Inner>>>);

impl Resumed {
    pub fn keep(&self, stream: &str, step: &Step) {
        self.release(stream);
        lock(&self.0).insert(stream.to_owned(), Arc::downgrade(&step.0));
    }

    pub fn release(&self, stream: &str) {
        let step = lock(&self.0).remove(stream);
        step.and_then(|step| step.upgrade()).iter().for_each(|step| step.release());
    }
}

impl Inner {
    fn release(&self) {
        if !self.access.is_inherited() {
            let _hold = lock(&self.hold).take();
        }
    }
}

impl Step {
    pub(crate) fn open(
        access: &Arc<Access>,
        Opened { key, manifest, outline }: Opened,
        hold: Option<Asked>,
    ) -> Result<Self> {
        let drained = Drained::default();
        let meta = match &manifest {
            Some(manifest) => manifest.meta.clone(),
            None => drained.describe(access, &key)?,
        };
        let (hold, (closed, replay)) = (Mutex::new(hold), Default::default());
        Ok(Self(Arc::new(Inner {
            hold,
            access: access.clone(),
            key,
            inventory: Inventory::new(meta, manifest, outline),
            drained,
            closed,
            replay,
        })))
    }

    pub(crate) fn gone(
        access: &Arc<Access>,
        key: StepKey,
        (meta, outline): Description,
        cause: Error,
    ) -> Self {
        let (inventory, (hold, drained, closed)) = (Inventory::new(meta, None, outline), Default::default());
        let replay = Replay { gone: Some(cause), ..Replay::default() };
        Self(Arc::new(Inner { hold, access: access.clone(), key, inventory, drained, closed, replay }))
    }

    /// For one that has just been opened.
    pub(crate) fn with(mut self, change: impl FnOnce(&mut Replay)) -> Self {
        change(&mut Arc::get_mut(&mut self.0).expect("nobody else has it yet").replay);
        self
    }

    pub fn number(&self) -> u64 {
        self.0.key.number
    }

    /// The size of the group that wrote it.
    pub fn ranks(&self) -> u32 {
        self.0.inventory.meta.ranks
    }

    /// The optional sub-transactions and the ranks that it lacks. Their parts of its arrays read as the fill, or 0.
    pub fn missing(&self) -> &Missing {
        &self.0.inventory.meta.missing
    }

    pub(crate) fn key(&self) -> &StepKey {
        &self.0.key
    }

    /// With every rank's blocks.
    pub(crate) fn meta(&self) -> Result<&Arc<StepMeta>> {
        Ok(&self.0.whole()?.meta)
    }

    /// As it was opened.
    pub(crate) fn description(&self) -> Description {
        (self.0.inventory.meta.clone(), self.0.inventory.outline.clone())
    }

    pub(crate) fn access(&self) -> &Arc<Access> {
        &self.0.access
    }

    pub fn attrs(&self) -> &Attrs {
        &self.0.inventory.meta.attrs
    }

    /// The names of its variables, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.inventory.meta.variables.iter().map(|variable| variable.name.as_str())
    }

    pub fn variable(&self, name: &str) -> Result<Variable> {
        let Some(position) = self.0.inventory.meta.find(name) else {
            if let Some(part) = &self.0.replay.own_part {
                return part.whole(self)?.variable(name);
            }
            let hint = match self.keys().collect::<Vec<_>>() {
                known if (1..=32).contains(&known.len()) => names::suggest(name, &known),
                _ => String::new(),
            };
            return Err(
                error!(NotFound, "{} has no variable {name:?}{hint}", self.0.key).at_step(self.number())
            );
        };
        Ok(Variable { step: self.clone(), position })
    }

    /// Lets the step go. Neither it nor its variables can be read afterwards.
    pub fn close(&self) {
        self.0.closed.store(true, Ordering::Release);
        self.0.release();
    }

    /// The damage in each copy of the step: as far as its files' sizes show, or with `contents` in any byte.
    pub(crate) fn check(&self, contents: bool) -> Result<Vec<Error>> {
        let Inner { access, key, drained, .. } = &*self.0;
        let mut problems = Vec::new();
        if contents && let Some(manifest) = &self.0.whole()?.manifest {
            problems.extend(
                access.client()?.verify(key, manifest).err().map(|error| error.context("in the buffer")),
            );
        }
        if access.contents(|contents| contents.has(key))? {
            let depth = if contents { Depth::Contents } else { Depth::Sizes };
            let found =
                drained.open(access, key).map_or_else(|error| vec![error], |stored| stored.check(depth));
            if found.is_empty() || access.contents(|contents| contents.has(key))? {
                problems.extend(found);
            }
        }
        Ok(problems)
    }
}
