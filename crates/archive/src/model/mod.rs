//! A deterministic file system in memory, with processes that can be paused, failed and killed between
//! any two operations, and power losses.

mod tree;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fmt, io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use self::tree::{Bytes, Tree};
use crate::{Fs, Stat};

/// Which method of [`Fs`] is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpKind {
    MakeDir,
    WriteNew,
    Overwrite,
    Open,
    ReadAt,
    Sync,
    Rename,
    Link,
    RemoveFile,
    RemoveDir,
    List,
    Stat,
    CheckWritable,
}

impl OpKind {
    /// Whether another process could tell that it took place.
    pub fn changes(self) -> bool {
        !matches!(
            self,
            Self::Open | Self::ReadAt | Self::Sync | Self::List | Self::Stat | Self::CheckWritable
        )
    }

    /// Whether a full disk could make it fail.
    pub fn needs_space(self) -> bool {
        matches!(self, Self::MakeDir | Self::WriteNew | Self::Sync | Self::Rename | Self::Link)
    }
}

/// An operation that is about to take place.
#[derive(Clone, Copy, Debug)]
pub struct Op<'a> {
    pub kind: OpKind,
    /// Of a rename or link, the new name.
    pub path: &'a Path,
}

/// What a hook makes of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    /// It fails and does nothing, except that `write_new` leaves half of its file.
    Fail(io::ErrorKind),
    /// It takes place, yet reports a failure, as on a network file system that lost the reply.
    LoseReply(io::ErrorKind),
    /// As `Fail`, and all later operations of the process fail too.
    Kill,
}

type Hook = Box<dyn FnMut(Op) -> Verdict + Send>;

#[derive(Default)]
struct Process {
    dead: AtomicBool,
    hook: Mutex<Option<Hook>>,
}

/// One process's view of a file system, which starts as an empty `/`. A clone is the same process.
#[derive(Clone, Default)]
pub struct ModelFs {
    tree: Arc<Mutex<Tree>>,
    process: Arc<Process>,
    /// How many power losses came before this process.
    boot: u64,
}

/// An open file of a [`ModelFs`].
pub struct ModelFile {
    path: PathBuf,
    bytes: Bytes,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ModelFs {
    pub fn new() -> Self {
        Self::default()
    }

    /// A new process on the same file system, alive and without a hook.
    pub fn process(&self) -> Self {
        Self { tree: self.tree.clone(), process: Arc::default(), boot: lock(&self.tree).boot }
    }

    /// A process on a separate copy of the file system, with the same things unsynced.
    pub fn duplicate(&self) -> Self {
        let tree = lock(&self.tree).clone();
        Self { boot: tree.boot, tree: Arc::new(Mutex::new(tree)), process: Arc::default() }
    }

    /// Calls `hook` before each operation of this process, with no lock held: it may block, or run other
    /// processes. Operations of this process that take place while it runs do not call it.
    pub fn set_hook(&self, hook: impl FnMut(Op) -> Verdict + Send + 'static) {
        *lock(&self.process.hook) = Some(Box::new(hook));
    }

    pub fn kill(&self) {
        self.process.dead.store(true, Ordering::SeqCst);
    }

    pub fn is_dead(&self) -> bool {
        self.process.dead.load(Ordering::SeqCst) || lock(&self.tree).boot != self.boot
    }

    /// Kills every process and returns a new one. `survives` is asked about each change that was not
    /// synced. A rename survives whole or not at all, and a change takes those that it rests on with it.
    pub fn lose_power(&self, mut survives: impl FnMut() -> bool) -> Self {
        lock(&self.tree).lose_power(&mut survives);
        self.process()
    }

    /// Every path, with the bytes of those that are files. It calls no hook.
    pub fn dump(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        lock(&self.tree).dump()
    }

    fn run<T>(
        &self,
        kind: OpKind,
        path: &Path,
        act: impl FnOnce(&mut Tree) -> io::Result<T>,
    ) -> io::Result<T> {
        self.run_or(kind, path, act, |_| {})
    }

    fn run_or<T>(
        &self,
        kind: OpKind,
        path: &Path,
        act: impl FnOnce(&mut Tree) -> io::Result<T>,
        tear: impl FnOnce(&mut Tree),
    ) -> io::Result<T> {
        let mut verdict = Verdict::Proceed;
        let hook = if self.is_dead() { None } else { lock(&self.process.hook).take() };
        if let Some(mut hook) = hook {
            verdict = hook(Op { kind, path });
            lock(&self.process.hook).get_or_insert(hook);
        }
        let killed = || io::Error::other("the process was killed");
        if self.is_dead() {
            return Err(killed());
        }
        let tree = &mut *lock(&self.tree);
        match verdict {
            Verdict::Proceed => act(tree),
            Verdict::LoseReply(cause) => act(tree).and(Err(cause.into())),
            Verdict::Fail(cause) => {
                tear(tree);
                Err(cause.into())
            }
            Verdict::Kill => {
                tear(tree);
                self.kill();
                Err(killed())
            }
        }
    }
}

impl fmt::Debug for ModelFs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelFs").field("boot", &self.boot).finish_non_exhaustive()
    }
}

impl Fs for ModelFs {
    type File = ModelFile;

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.run(OpKind::MakeDir, path, |tree| tree.create(path, None))
    }

    fn write_new(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let tear = |tree: &mut Tree| drop(tree.create(path, Some(&bytes[..bytes.len() / 2])));
        self.run_or(OpKind::WriteNew, path, |tree| tree.create(path, Some(bytes)), tear)
    }

    fn overwrite(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.run(OpKind::Overwrite, path, |tree| tree.overwrite(path, bytes))
    }

    fn open(&self, path: &Path) -> io::Result<(ModelFile, Stat)> {
        self.run(OpKind::Open, path, |tree| {
            Ok((ModelFile { path: path.to_owned(), bytes: tree.bytes(path)? }, tree.stat(path)?))
        })
    }

    fn read_at(&self, file: &ModelFile, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.run(OpKind::ReadAt, &file.path, |_| {
            let bytes = file.bytes.get(offset as usize..).and_then(|rest| rest.get(..out.len()));
            out.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
            Ok(())
        })
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        self.run(OpKind::Sync, path, |tree| tree.sync(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run(OpKind::Rename, to, |tree| tree.rename(from, to))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run(OpKind::Link, to, |tree| tree.link(from, to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.run(OpKind::RemoveFile, path, |tree| tree.remove(path, false))
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.run(OpKind::RemoveDir, path, |tree| tree.remove(path, true))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        self.run(OpKind::List, path, |tree| tree.list(path))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.run(OpKind::Stat, path, |tree| tree.stat(path))
    }

    fn check_writable(&self, path: &Path) -> io::Result<()> {
        self.run(OpKind::CheckWritable, path, |_| Ok(()))
    }
}
