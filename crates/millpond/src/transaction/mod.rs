//! General transactions: any steps, claims and changes of resources, in one store or several.

mod branch;
mod claim;
mod resources;
mod wait;

use std::{
    path::Path,
    sync::{Arc, Mutex, Weak},
};

use branch::Branch;
pub use claim::Claim;
use millpond_log::lock;
use millpond_model::{ErrorKind, Result, bail};
use millpond_protocol::{deal::Partners, session::Pact};

use crate::{File, Store, Stream, Table, Writer, access::Access, file::TransactedFiles, replay};

/// All that is done through it takes effect together, or not at all. Dropping it before [`Self::commit`] aborts it.
pub struct Transaction {
    /// In the store that it began in, which holds the outcome if there are others.
    first: Arc<Branch>,
    others: Arc<Others>,
    store: Store,
    partial: bool,
}

type Others = Mutex<Vec<Arc<Branch>>>;

/// What a step knows of its transaction. It does not keep that from being dropped.
pub(crate) struct Whole(Weak<Branch>, Weak<Others>);

impl Whole {
    /// For a step that has aborted it in its own store.
    pub fn abort(&self, reason: &str) {
        let others = self.1.upgrade().map(|others| lock(&others).clone()).unwrap_or_default();
        self.0.upgrade().iter().chain(&others).for_each(|branch| drop(branch.abort(reason)));
    }
}

impl Store {
    /// Begins a transaction, and waits for no other rank. A group's members all begin it, in the same order as
    /// the others of that `label`. Those of different labels do not wait for each other.
    pub fn transaction(&self, label: Option<&str>) -> Result<Transaction> {
        Transaction::begin(self, label, false)
    }

    /// Begins a transaction that commits without members that die, if all members begin it so.
    pub fn transaction_partial(&self, label: Option<&str>) -> Result<Transaction> {
        Transaction::begin(self, label, true)
    }
}

impl Transaction {
    fn begin(store: &Store, label: Option<&str>, partial: bool) -> Result<Self> {
        store.writer()?;
        let call = replay::enter(format_args!("transaction()"));
        call.iter().try_for_each(|call| replay::writes::begin_pact(call, store))?;
        let first = Branch::begin(
            &store.access,
            Pact { label, alone: store.is_alone(), partial, ..Pact::default() },
        )?;
        Ok(Self { first, others: Arc::default(), store: store.clone(), partial })
    }

    fn branches(&self) -> Vec<Arc<Branch>> {
        // In a forked child, a thread that it lacks may hold the lock.
        let others = if self.first.access.is_inherited() { Vec::new() } else { lock(&self.others).clone() };
        [self.first.clone()].into_iter().chain(others).collect()
    }

    fn branch_in(&self, access: &Arc<Access>) -> Result<Arc<Branch>> {
        self.first.access.client()?;
        let (mut others, directory) = (lock(&self.others), access.directory());
        let path = directory.root().display();
        match [&self.first]
            .into_iter()
            .chain(&*others)
            .find(|own| own.access.directory().root() == directory.root())
        {
            Some(known) if Arc::ptr_eq(&known.access, access) => return Ok(known.clone()),
            Some(_) => {
                bail!(Invalid, "the transaction has {path} from another open; open each of its stores once")
            }
            None => self.first.part.check_open()?,
        }
        if access.host.seen_directory().and(self.first.access.host.seen_directory()).is_none() {
            bail!(
                Invalid,
                "a transaction can use {path} as a second store only if this node sees both directories"
            );
        }
        let (rank, size) = (self.store.rank(), self.store.size());
        let alone = self.store.is_alone() || access.seat != Some((rank, size));
        if alone && size > 1 {
            bail!(
                Invalid,
                "a transaction of {size} ranks cannot use {path}, unless they open that as a group too, with the same ranks"
            );
        }
        let _call = replay::unrepeatable(format_args!("a transaction that uses {path} as a second store"));
        let origin = self.first.part.origin(self.first.access.directory().id())?;
        let branch = Branch::begin(
            access,
            Pact { alone, partial: self.partial, origin: Some(&origin), ..Pact::default() },
        )?;
        others.push(branch.clone());
        Ok(branch)
    }

    /// Begins a step of any store's stream. It commits with the transaction, and aborting it aborts that.
    pub fn write(&self, stream: &Stream, number: u64) -> Result<Writer> {
        stream.store().writer()?;
        let branch = self.branch_in(&stream.store().access)?;
        let begin = || match branch.part.write(stream.name(), number) {
            Err(error) if error.kind() == ErrorKind::Exists => Err(self.lost_claim().unwrap_or(error)),
            begun => begun,
        };
        let step =
            match replay::enter(format_args!("write({number}) of {:?} in a transaction", stream.name())) {
                Some(call) => replay::writes::begin_in(&call, &branch.part, stream, number, begin),
                None => begin(),
            };
        let whole = Whole(Arc::downgrade(&self.first), Arc::downgrade(&self.others));
        Ok(Writer::new(stream.clone(), number, step?).inside(whole))
    }

    /// A handle whose puts and deletes take effect with the transaction, and whose gets are checked at its commit.
    /// It reads its own writes, and does not scan.
    pub fn table(&self, table: &Table) -> Result<Table> {
        table.access().writer()?;
        let _call = replay::unrepeatable(format_args!("table({:?}) of a transaction", table.name()));
        let branch = self.branch_in(table.access())?;
        branch.part.check_open()?;
        table.among(&mut lock(&branch.tables))
    }

    /// A new file in the transaction's own store, which takes the place of any other at the commit. Every member that
    /// calls this may write to it at offsets, and where they overlap the highest rank wins. It needs no closing.
    pub fn file(&self, name: impl AsRef<Path>) -> Result<File> {
        let (Branch { part, files, access, .. }, name) = (&*self.first, name.as_ref());
        access.writer()?;
        let _call = replay::unrepeatable(format_args!("file({name:?}) of a transaction"));
        if self.partial {
            bail!(
                Invalid,
                "cannot open {name:?} in a partial transaction, since a file cannot say what it lacks"
            );
        }
        let mut known = lock(files);
        let files = known.clone().map_or_else(|| TransactedFiles::begin(part), Ok)?;
        known
            .insert(files)
            .open(access, name)
            .map_err(|error| error.context(format_args!("cannot open {name:?}")))
    }

    /// Votes to commit, with all steps that are open in it, and does not wait for the outcome. A second call does
    /// nothing. `Conflict` if what it read of a table has changed, or a unique key is taken: it has then aborted.
    pub fn commit(&self) -> Result<()> {
        self.first.access.client()?;
        let call = replay::enter(format_args!("commit() of a transaction"));
        call.iter().for_each(|call| replay::writes::vote(call, &self.store));
        // The lock keeps another thread from bringing in one more store.
        let mut others = lock(&self.others);
        others
            .sort_by_key(|other| (other.access.directory().id(), other.access.directory().root().to_owned()));
        let all = || [&self.first].into_iter().chain(&*others);
        let mut prepared = all().try_for_each(|branch| branch.lodge(!others.is_empty()));
        if !others.is_empty() && all().any(|branch| branch.part.is_open()) {
            prepared = prepared.and_then(|()| self.introduce(&all().map(Arc::as_ref).collect::<Vec<_>>()));
        }
        if let Err(error) = prepared {
            all().for_each(|branch| drop(branch.abort(error.message())));
            return Err(error);
        }
        all().map(|branch| branch.commit()).fold(Ok(()), Result::and)
    }

    /// Tells each store of the others, and makes the place for the outcome.
    fn introduce(&self, branches: &[&Branch]) -> Result<()> {
        branches.iter().try_for_each(|branch| branch.part.check_open())?;
        let directories = branches.iter().map(|branch| branch.access.directory());
        let stores: Vec<_> = directories.map(|own| (own.id(), own.root().as_os_str().to_owned())).collect();
        let id = millpond_log::random_id();
        if self.store.rank() == 0 {
            self.first.access.directory().open_joint(id)?;
        }
        let mut branches = branches.iter().enumerate();
        branches.try_for_each(|(position, own)| {
            own.part.set_partners(Partners { id, stores: stores.clone(), position })
        })
    }

    /// Aborts it on all ranks and in all stores. The other ranks are told `reason`.
    pub fn abort(&self, reason: &str) -> Result<()> {
        let call = replay::enter(format_args!("abort() of a transaction"));
        call.iter().for_each(|call| replay::writes::vote(call, &self.store));
        self.branches().iter().map(|branch| branch.abort(reason)).fold(Ok(()), Result::and)
    }

    /// Whether it has been neither committed nor aborted.
    pub fn is_open(&self) -> bool {
        self.first.part.is_open()
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.branches().iter().for_each(|branch| branch.end_tables());
        // The first store reports it, and once is enough.
        if self.is_open() {
            self.branches()[1..].iter().for_each(|other| drop(other.part.abort("it was dropped")));
        }
    }
}
