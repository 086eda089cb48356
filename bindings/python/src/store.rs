use std::{ffi::OsString, path::PathBuf};

use millpond::{DrainMode, FileOptions, Follow, Keep, OpenOptions, StreamChange};
use pyo3::prelude::*;

use crate::{
    call::{self, Handle, blocking, quietly},
    file::{self, File, Info},
    read::{Follower, Step},
    service::Service,
    table::{Declaration, Table},
    transaction::Transaction,
    write::Writer,
};

/// What the members of a group have in common.
#[derive(FromPyObject)]
enum Group {
    Name(String),
    Nonce(u64),
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Store(Handle<millpond::Store>);

#[pymethods]
impl Store {
    #[new]
    fn open(
        py: Python<'_>,
        path: PathBuf,
        read_only: bool,
        member: Option<(Group, u32, u32)>,
        run: Option<&str>,
        settings: Vec<(String, String)>,
    ) -> PyResult<Self> {
        blocking(py, || {
            let mut options = OpenOptions::new().read_only(read_only).interrupt(call::interrupted);
            options = match member {
                Some((Group::Name(name), rank, size)) => options.group(&name, rank, size),
                Some((Group::Nonce(nonce), rank, size)) => options.communicator(nonce, rank, size),
                None => options,
            };
            if let Some(run) = run {
                options = options.run(run);
            }
            for (name, value) in &settings {
                options = options.set(name, value)?;
            }
            Ok(Self(options.open(path)?.into()))
        })
    }

    fn path(&self) -> PathBuf {
        self.0.path().into()
    }

    fn rank(&self) -> u32 {
        self.0.rank()
    }

    fn size(&self) -> u32 {
        self.0.size()
    }

    fn should_stop(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || self.0.should_stop())
    }

    fn live(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || Ok(self.0.live()))
    }

    fn alone(&self) -> Self {
        Self(self.0.alone().into())
    }

    fn stream(&self, py: Python<'_>, name: &str, options: Vec<(String, String)>) -> PyResult<Stream> {
        let stream = blocking(py, || {
            if options.is_empty() {
                return self.0.stream(name);
            }
            let set = |change: StreamChange, (name, value): &(String, String)| change.set(name, value);
            self.0.stream_with(name, options.iter().try_fold(StreamChange::default(), set)?)
        })?;
        Ok(Stream(stream.into()))
    }

    fn streams(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        blocking(py, || self.0.streams())
    }

    fn table(&self, py: Python<'_>, name: &str, declaration: Declaration<'_>) -> PyResult<Table> {
        let options = declaration.options()?;
        Ok(Table(blocking(py, || self.0.table_with(name, &options))?.into()))
    }

    fn tables(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        blocking(py, || self.0.tables())
    }

    fn remove_table(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        blocking(py, || self.0.remove_table(name))
    }

    fn file(
        &self,
        py: Python<'_>,
        name: PathBuf,
        mode: &str,
        whole: bool,
        lazy: bool,
        permissions: u32,
    ) -> PyResult<File> {
        let drain = if lazy { DrainMode::Lazy } else { DrainMode::Eager };
        let file = blocking(py, || {
            let options = FileOptions::from_mode(mode)?.whole(whole).drain(drain).permissions(permissions);
            self.0.file_with(name, &options)
        })?;
        Ok(File(file.into()))
    }

    fn file_info(&self, py: Python<'_>, name: PathBuf) -> PyResult<Option<Info>> {
        Ok(blocking(py, || self.0.file_info(name))?.map(file::info))
    }

    fn files(&self, py: Python<'_>, folder: PathBuf) -> PyResult<Vec<(OsString, Info)>> {
        let files = blocking(py, || self.0.files(folder))?.into_iter();
        Ok(files.map(|(name, info)| (name, file::info(info))).collect())
    }

    fn rename_file(&self, py: Python<'_>, old: PathBuf, new: PathBuf) -> PyResult<()> {
        blocking(py, || self.0.rename_file(old, new))
    }

    fn remove_file(&self, py: Python<'_>, name: PathBuf) -> PyResult<()> {
        blocking(py, || self.0.remove_file(name))
    }

    fn transaction(&self, py: Python<'_>, label: Option<&str>, partial: bool) -> PyResult<Transaction> {
        let begin = if partial { millpond::Store::transaction_partial } else { millpond::Store::transaction };
        Ok(Transaction(blocking(py, || begin(&self.0, label))?.into()))
    }

    fn service(&self, py: Python<'_>, name: &str, address: &str) -> PyResult<Service> {
        Ok(Service(blocking(py, || self.0.service(name, address))?.into()))
    }

    fn lookup(&self, py: Python<'_>, name: &str) -> PyResult<Vec<String>> {
        blocking(py, || self.0.lookup(name))
    }

    /// Each one's id, node, pid and state.
    fn servers(&self, py: Python<'_>) -> PyResult<Vec<(String, String, u32, String)>> {
        let servers = blocking(py, || self.0.servers())?.into_iter();
        Ok(servers.map(|server| (server.id, server.node, server.pid, server.state)).collect())
    }

    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.drain())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.close())
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        quietly(py, || self.0.abandon())
    }
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Stream(pub Handle<millpond::Stream>);

#[pymethods]
impl Stream {
    /// `keep` (`None` for all), whether the drain is lazy, and the priority.
    fn options(&self, py: Python<'_>) -> PyResult<(Option<u64>, bool, i64)> {
        let options = blocking(py, || self.0.options())?;
        let keep = match options.keep {
            Keep::All => None,
            Keep::Highest(count) => Some(count),
        };
        Ok((keep, options.drain == DrainMode::Lazy, options.priority))
    }

    fn write(&self, py: Python<'_>, number: u64, partial: bool) -> PyResult<Writer> {
        let begin = if partial { millpond::Stream::write_partial } else { millpond::Stream::write };
        blocking(py, || begin(&self.0, number)).map(Writer::new)
    }

    fn rewind(&self, py: Python<'_>, keep_up_to: Option<u64>) -> PyResult<()> {
        blocking(py, || self.0.rewind(keep_up_to))
    }

    fn due(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || self.0.due())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.finish())
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        blocking(py, || self.0.steps())
    }

    fn step(&self, py: Python<'_>, number: u64) -> PyResult<Step> {
        blocking(py, || self.0.step(number)).map(Step::new)
    }

    fn latest(&self, py: Python<'_>) -> PyResult<Option<Step>> {
        Ok(blocking(py, || self.0.latest())?.map(Step::new))
    }

    fn resume(&self, py: Python<'_>) -> PyResult<Option<Step>> {
        Ok(blocking(py, || self.0.resume())?.map(Step::new))
    }

    fn follow(
        &self,
        py: Python<'_>,
        after: Option<u64>,
        name: Option<&str>,
        skip: bool,
        until_finish: bool,
        timeout: Option<&str>,
    ) -> PyResult<Follower> {
        let follower = blocking(py, || {
            let mut follow = Follow::new().skip(skip).until_finish(until_finish);
            if let Some(after) = after {
                follow = follow.after(after);
            }
            if let Some(name) = name {
                follow = follow.name(name);
            }
            if let Some(timeout) = call::duration(timeout)? {
                follow = follow.timeout(timeout);
            }
            self.0.follow(&follow)
        })?;
        Ok(Follower::new(follower))
    }

    fn unfollow(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        blocking(py, || self.0.unfollow(name))
    }
}
