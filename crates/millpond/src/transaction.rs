//! General transactions: any steps, claims and changes of resources, in one store or several.

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use millpond_client::Claimed;
use millpond_model::{Error, ErrorKind, Result, bail};
use millpond_protocol::{
    deal::{Deed, Partners},
    message::Claiming,
    session::Pact,
};

use crate::{
    File, Step, Store, Stream, Table, Until, Writer, access::Access, file::TransactedFiles, replay,
    service::endpoint, table::Transacted,
};

/// How long an abort in the first store waits to hear why another caused it.
const REASON_WAIT: Duration = Duration::from_millis(100);
const REMOVAL_POLL_PERIOD: Duration = Duration::from_millis(4);

/// How to claim a step.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    name: Option<String>,
    until_finish: bool,
    timeout: Option<Duration>,
}

impl Claim {
    pub fn new() -> Self {
        Self::default()
    }

    /// Claimants of one name share the steps, and each name gets them all. The default is `default`.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Goes on past the writers' close, until the stream is finished.
    pub fn until_finish(self, until_finish: bool) -> Self {
        Self { until_finish, ..self }
    }

    /// The longest wait for a step.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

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

/// Its part in one store.
struct Branch {
    // Before `access`, whose drop may close the store.
    part: millpond_client::Transaction,
    last_claim: Mutex<Option<Claiming>>,
    removals: Mutex<Vec<Deed>>,
    tables: Mutex<Vec<Arc<Transacted>>>,
    files: Mutex<Option<Arc<TransactedFiles>>>,
    access: Arc<Access>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Branch {
    fn begin(access: &Arc<Access>, pact: Pact) -> Result<Arc<Self>> {
        let part = access.writer()?.begin_pact(pact)?;
        Ok(Arc::new(Self {
            part,
            last_claim: Mutex::default(),
            removals: Mutex::default(),
            tables: Mutex::default(),
            files: Mutex::default(),
            access: access.clone(),
        }))
    }

    /// Puts its files in its vote, and leaves its intents at its tables' servers.
    fn lodge(&self, is_joint: bool) -> Result<()> {
        if let Some(files) = lock(&self.files).clone().filter(|_| self.part.is_open()) {
            if is_joint {
                bail!(Invalid, "a transaction with files cannot use a second store");
            }
            files.lodge(&self.access, &self.part)?;
        }
        let tables = lock(&self.tables).clone();
        tables.iter().filter(|_| self.part.is_open()).try_for_each(|table| table.lodge(&self.part, is_joint))
    }

    fn commit(&self) -> Result<()> {
        self.part.commit()?;
        if lock(&self.tables).is_empty() { Ok(()) } else { self.part.note_tables() }
    }

    fn abort(&self, reason: &str) -> Result<()> {
        self.end_tables();
        self.part.abort(reason)
    }

    fn end_tables(&self) {
        if !self.access.is_inherited() {
            lock(&self.tables).iter().for_each(|table| drop(table.end()));
        }
    }

    /// Whether the journal still has a transaction with other stores that removes what this one does.
    fn is_removing(&self) -> Result<bool> {
        let removals = lock(&self.removals);
        self.access.contents(|contents| {
            contents.joints.values().any(|joint| removals.iter().any(|deed| joint.deeds.contains(deed)))
        })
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
        if access.host.site.is_afar() || self.first.access.host.site.is_afar() {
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

    /// A claimant that stalled finds the result of the one that took over. That is no mistake of the program's.
    fn lost_claim(&self) -> Option<Error> {
        self.branches().iter().find_map(|branch| {
            let claiming = lock(&branch.last_claim).clone()?;
            branch.part.check_claim(&claiming).err().filter(|error| error.kind() == ErrorKind::Aborted)
        })
    }

    /// Waits for the oldest step that claimants of this name have not had and that none of them has now. `None`
    /// when the stream has ended and all its steps are dealt with.
    ///
    /// The commit marks the step done. If the transaction aborts, or a member dies or falls silent, another gets it.
    pub fn claim(&self, stream: &Stream, options: &Claim) -> Result<Option<Step>> {
        stream.store().writer()?;
        let (branch, name) =
            (self.branch_in(&stream.store().access)?, options.name.as_deref().unwrap_or("default"));
        let claim = || self.claim_in(&branch, stream, name, options);
        match replay::enter(format_args!("claim() on {:?}", stream.name())) {
            Some(call) => {
                replay::reads::claim(&call, &branch.access, claim, |step| branch.part.claim_again(name, step))
            }
            None => claim(),
        }
    }

    fn claim_in(
        &self,
        branch: &Branch,
        stream: &Stream,
        name: &str,
        options: &Claim,
    ) -> Result<Option<Step>> {
        let claimed = branch.part.claim(stream.name(), name, options.until_finish, options.timeout)?;
        let Some(Claimed { step, hold, claiming }) = claimed else { return Ok(None) };
        *lock(&branch.last_claim) = Some(claiming);
        // A step that the program never got must not be marked done.
        Step::open(&branch.access, step, Some(hold))
            .map(Some)
            .inspect_err(|error| drop(self.abort(error.message())))
    }

    /// Removes a step, once the claimants of every name have had it. The commit fails if it has gone by then.
    pub fn remove(&self, step: &Step) -> Result<()> {
        let (branch, deed) = (self.branch_in(step.access())?, Deed::Remove(step.key().clone()));
        branch.part.add_deed(deed.clone())?;
        lock(&branch.removals).push(deed);
        Ok(())
    }

    /// The commit waits until that provider is ready, and only then does `lookup` name it.
    pub fn add_service(&self, name: &str, address: &str) -> Result<()> {
        self.first.part.add_deed(Deed::AddService(endpoint(name, address)?))
    }

    /// The commit waits until that provider has emptied its queue or died, and then tells it to stop.
    pub fn retire_service(&self, name: &str, address: &str) -> Result<()> {
        self.first.part.add_deed(Deed::RetireService(endpoint(name, address)?))
    }

    /// The standby with this id joins if the transaction commits.
    pub fn add_server(&self, id: &str) -> Result<()> {
        let _call = replay::unrepeatable(format_args!("add_server()"));
        let card = self.store.card_of(id)?;
        if !card.standby {
            bail!(
                Invalid,
                "the server {id} is a member already; start one with `millpond serve --standby` to add it"
            );
        }
        self.first.part.add_deed(Deed::AddServer(card.buffer, card.name()))
    }

    /// The server with this id hands over what it holds and stops, if the transaction commits.
    pub fn retire_server(&self, id: &str) -> Result<()> {
        let _call = replay::unrepeatable(format_args!("retire_server()"));
        let card = self.store.card_of(id)?;
        if card.standby {
            bail!(Invalid, "the server {id} only stands by; end its process to stop it");
        }
        self.first.part.add_deed(Deed::RetireServer(card.buffer, card.name()))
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

    /// Whether the outcome is known in all its stores, so that waiting for [`Until::Committed`] would not block.
    pub fn done(&self) -> bool {
        replay::logged(format_args!("done() of a transaction"), || self.is_decided())
    }

    fn is_decided(&self) -> bool {
        self.branches().iter().all(|branch| branch.part.is_decided())
    }

    /// Returns its failure, or else an earlier one that has not been reported. A timeout names the ranks, the store or
    /// the resource that it waits for.
    pub fn wait(&self, until: Until, timeout: Option<Duration>) -> Result<()> {
        replay::writes::wait(
            format_args!("wait() for a transaction"),
            (&self.store, None),
            timeout.is_some(),
            |limit| self.first.part.wait_copied(limit),
            || self.await_stage(until, timeout),
        )
    }

    fn await_stage(&self, until: Until, timeout: Option<Duration>) -> Result<()> {
        let (branches, began) = (self.branches(), Instant::now());
        let left = || timeout.map(|all| all.saturating_sub(began.elapsed()));
        if until == Until::Copied {
            branches.iter().try_for_each(|branch| branch.part.wait_copied(left()))?;
            if self.store.access.lineage.is_some() || !self.is_decided() {
                return Ok(());
            }
        }
        let await_outcome = |branch: &Branch, limit| {
            branch.part.wait_decided(limit).map_err(|error| match error.kind() {
                ErrorKind::Timeout if branches.len() > 1 => {
                    error.context(format_args!("in {}", branch.access.directory().root().display()))
                }
                _ => error,
            })
        };
        if let Err(error) = await_outcome(&self.first, timeout) {
            let is_aborted = error.kind() == ErrorKind::Aborted;
            let others = branches[1..].iter().filter(|_| is_aborted);
            let reasons =
                others.filter_map(|other| Some((other, other.part.outcome_within(REASON_WAIT).err()?)));
            return Err(reasons.fold(error, |error, (other, reason)| {
                error.advise(format_args!("in {}: {reason}", other.access.directory().root().display()))
            }));
        }
        branches[1..].iter().try_for_each(|other| await_outcome(other, left()))?;
        if until == Until::Drained { await_drains(&branches, left) } else { Ok(()) }
    }
}

/// A removed step leaves its directory only after all the others have drained, which its store learns a little later.
fn await_drains(branches: &[Arc<Branch>], left: impl Fn() -> Option<Duration>) -> Result<()> {
    let mut interrupt = branches[0].access.interrupt;
    loop {
        for branch in branches {
            branch.access.await_drain(None, left())?;
            // A step that was lost meanwhile no longer holds up the drain.
            branch.access.client()?.report()?;
        }
        let removals = branches.iter().map(|branch| branch.is_removing()).collect::<Result<Vec<_>>>()?;
        if !removals.contains(&true) {
            return Ok(());
        } else if left() == Some(Duration::ZERO) {
            bail!(Timeout, "the steps that it removed have yet to leave the directory");
        }
        interrupt.check()?;
        std::thread::sleep(REMOVAL_POLL_PERIOD);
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
