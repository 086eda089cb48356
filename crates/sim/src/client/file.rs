//! A program's calls on files.

use std::path::Path;

use millpond_model::{DType, ErrorKind, FilePath, Result};
use millpond_protocol::{
    deal::Deed,
    file::{
        FILE_BYTES_MAX, FileAnswer, FileChange, FileRequest, Mapped, Opening, Overlaid, Seen, Target,
        Written, variable_of,
    },
    message::{Answer, Request, Role},
    session::Layout,
};

use super::Client;
use crate::{FAILURE_TIMEOUT, Probe};

const TRIES_MAX: u32 = 8;

pub struct Handle {
    number: u64,
    appends: bool,
    patches: u64,
}

fn path_of(name: &str) -> FilePath {
    FilePath::new(Path::new(name)).expect("workloads give good names")
}

impl Client {
    async fn ask_file(&self, request: FileRequest) -> Result<FileAnswer> {
        match self.tell(self.call(Request::File(Box::new(request))).await)? {
            Answer::File(answer) => Ok(answer),
            other => panic!("{other:?} is no answer about a file"),
        }
    }

    async fn see(&self, name: &str) -> Result<Seen> {
        let path = path_of(name);
        let FileAnswer::Sighted(as_of, _) = self.ask_file(FileRequest::Look(path.clone())).await? else {
            panic!("a look gets a sight")
        };
        let stamp = self.world().stored_file(&path).map(|stored| stored.0);
        self.world().dawdle(FAILURE_TIMEOUT / 16).await;
        Ok(Seen { path, stamp, as_of })
    }

    async fn change_files(&self, names: &[&str], change: impl Fn(Vec<Seen>) -> FileChange) -> Result<()> {
        loop {
            let mut seen = Vec::new();
            for name in names {
                seen.push(self.see(name).await?);
            }
            if self.ask_file(FileRequest::Change(change(seen))).await? != FileAnswer::Again {
                return Ok(());
            }
            self.world().probe(Probe::LookedAgain);
        }
    }

    pub async fn open_file(&self, name: &str, how: Opening) -> Result<Handle> {
        let handle = self.world().id();
        self.change_files(&[name], |mut seen| FileChange::Open {
            handle,
            seen: seen.remove(0),
            how,
            time: 0,
        })
        .await?;
        Ok(Handle { number: handle, appends: how.append, patches: 0 })
    }

    pub async fn close_file(&self, handle: Handle, clean: bool) -> Result<()> {
        self.change_files(&[], |_| FileChange::Close { handle: handle.number, clean }).await
    }

    pub async fn rename_file(&self, from: &str, to: &str) -> Result<()> {
        let rename =
            |mut seen: Vec<_>| FileChange::Rename { from: seen.remove(0), to: seen.remove(0), replace: true };
        self.change_files(&[from, to], rename).await
    }

    pub async fn remove_file(&self, name: &str) -> Result<()> {
        self.change_files(&[name], |mut seen| FileChange::Remove(seen.remove(0))).await
    }

    /// The names that the buffer or the directory has a file under.
    pub async fn list_files(&self, prefix: &str) -> Result<Vec<String>> {
        let FileAnswer::Listed(overlaid) = self.ask_file(FileRequest::List(FilePath::default())).await?
        else {
            panic!("a list gets names")
        };
        let mut all = crate::check::tree_in(&self.world().disk.borrow(), self.world().root(), prefix);
        for (path, overlaid) in overlaid {
            let name = path.as_path().display().to_string();
            match overlaid {
                Overlaid::File(_) if name.starts_with(prefix) => drop(all.insert(name, Vec::new())),
                Overlaid::Absent => drop(all.remove(&name)),
                _ => {}
            }
        }
        Ok(all.into_keys().collect())
    }

    /// Writes these ranges in one patch, and waits for its outcome.
    pub async fn write_file(&self, handle: &mut Handle, ranges: &[(usize, &[u8])]) -> Result<()> {
        self.tell(self.attach(Role::Writer).await)?;
        let draft = self.tell(self.wait("a patch to begin", |session| session.begin_patch(None)).await)?;
        let written = async {
            for &(at, bytes) in ranges {
                let (name, at) = (variable_of(handle.number), [at as u64]);
                let (count, layout) = ([bytes.len() as u64], Layout::range(&at));
                let mut block =
                    self.with(|session| session.declare(draft, &name, DType::UInt8, &count, layout))?;
                let copied = self.copy(&mut block, bytes).await;
                self.with(|session| session.conclude(block));
                copied?;
            }
            let Handle { number, appends, patches } = *handle;
            let target = Target::Handle { client: self.id, handle: number, nth: patches, appends };
            let end = ranges.iter().map(|(at, bytes)| (at + bytes.len()) as u64).max().unwrap_or(0);
            handle.patches += 1;
            self.with(|session| {
                session.add_deed(draft, Deed::File(Box::new(Written { target, end, time: 0 })))?;
                session.commit(draft)
            })?;
            self.wait("a patch's outcome", |session| session.poll_outcome(draft)).await
        };
        let written = written.await;
        self.with(|session| {
            session.drop_handle(draft);
            session.forget(draft);
        });
        self.tell(written)
    }

    pub async fn read_file(&self, handle: &Handle) -> Result<Vec<u8>> {
        let world = self.world();
        for tries in 0.. {
            let request =
                FileRequest::Map { handle: handle.number, range: 0..FILE_BYTES_MAX, fresh: tries > 0 };
            let FileAnswer::Mapped(mapped) = self.ask_file(request).await? else { panic!("it is mapped") };
            let Mapped { state, base, map } = *mapped;
            world.dawdle(FAILURE_TIMEOUT / 32 / (tries + 1)).await;
            match world.assemble_file(self.process.machine.index, state.attributes.size, base.as_ref(), &map)
            {
                Err(error) if tries < TRIES_MAX && error.kind() == ErrorKind::Conflict => {
                    world.probe(Probe::BaseMoved)
                }
                Err(_) if tries < TRIES_MAX => world.sleep(FAILURE_TIMEOUT / 4).await,
                read => return self.tell(read),
            }
        }
        unreachable!("the tries are limited")
    }
}
