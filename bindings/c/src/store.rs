//! Opening and closing stores.

use std::{
    collections::BTreeMap,
    ffi::{c_char, c_int},
    sync::Arc,
};

use millpond::{OpenOptions, Result, Store};
use millpond_model::{bail, settings};
use parking_lot::Mutex;

use crate::{
    args::{self, Out, Text, given},
    options,
    status::{self, guard},
    stream::StreamHandle,
};

pub struct StoreHandle {
    pub store: Store,
    /// C holds plain pointers to these, so none is removed before the store's close.
    pub streams: Mutex<BTreeMap<String, Arc<StreamHandle>>>,
}

impl From<Store> for StoreHandle {
    fn from(store: Store) -> Self {
        Self { store, streams: Mutex::default() }
    }
}

/// The options of an open, apart from those that name a group.
struct Opening {
    options: OpenOptions,
    group: Option<String>,
    rank: Option<i64>,
    size: Option<i64>,
}

impl Opening {
    fn parse(text: &Text) -> Result<Self> {
        status::warn_of_panics();
        let settings = settings::KNOWN.map(|(name, _)| name);
        let mut it = Self { options: OpenOptions::new(), group: None, rank: None, size: None };
        for (key, value) in options::pairs(text)? {
            match (key.as_str(), value.as_str()) {
                ("group", _) => it.group = Some(value),
                ("rank", _) => it.rank = Some(options::integer(&key, &value)?),
                ("size", _) => it.size = Some(options::integer(&key, &value)?),
                ("run", _) => it.options = it.options.run(&value),
                ("mode", "a" | "r") => it.options = it.options.read_only(value == "r"),
                ("mode", _) => return Err(options::bad(&key, &value, "\"a\" or \"r\"")),
                (key, _) if settings.contains(&key) => it.options = it.options.set(key, &value)?,
                (key, _) => {
                    let known = [&settings[..], &["mode", "run", "group", "rank", "size"]].concat();
                    return Err(options::unknown(key, "open", &known));
                }
            }
        }
        Ok(it)
    }

    fn with_own_group(self) -> Result<OpenOptions> {
        let (rank, size) = member(self.rank.unwrap_or(0), self.size.unwrap_or(1))?;
        match self.group {
            Some(group) => Ok(self.options.group(&group, rank, size)),
            None if size == 1 => Ok(self.options),
            None => bail!(Invalid, "size={size} needs a group; add group=NAME, or use millpond_open_mpi"),
        }
    }

    fn without_group(self) -> Result<OpenOptions> {
        if self.group.is_some() || self.rank.is_some() || self.size.is_some() {
            bail!(Invalid, "the arguments give the group; leave group, rank and size out of the options");
        }
        Ok(self.options)
    }
}

fn member(rank: i64, size: i64) -> Result<(u32, u32)> {
    let (rank, size) = (args::rank_number(rank, "rank")?, args::rank_number(size, "size")?);
    if rank >= size {
        bail!(Invalid, "rank {rank} is not in a group of size {size}; ranks count from 0");
    }
    Ok((rank, size))
}

fn open(path: Text, store: Out<*mut StoreHandle>, options: impl FnOnce() -> Result<OpenOptions>) -> c_int {
    guard(|| {
        let (store, path) = (store.cleared("store")?, path.path("path")?);
        store.set_handle(options()?.open(path)?.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_open(path: Text, options: Text, store: Out<*mut StoreHandle>) -> c_int {
    open(path, store, || Opening::parse(&options)?.with_own_group())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_open_group(
    path: Text,
    group: Text,
    rank: i64,
    size: i64,
    options: Text,
    store: Out<*mut StoreHandle>,
) -> c_int {
    open(path, store, || {
        let (rank, size) = member(rank, size)?;
        Ok(Opening::parse(&options)?.without_group()?.group(group.get("group")?, rank, size))
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_nonce(nonce: Out<u64>) -> c_int {
    guard(|| nonce.required("nonce").map(|nonce| nonce.set(millpond::nonce())))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_open_nonce(
    path: Text,
    nonce: u64,
    rank: i64,
    size: i64,
    options: Text,
    store: Out<*mut StoreHandle>,
) -> c_int {
    open(path, store, || {
        let (rank, size) = member(rank, size)?;
        Ok(Opening::parse(&options)?.without_group()?.communicator(nonce, rank, size))
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_alone(store: Option<&StoreHandle>, alone: Out<*mut StoreHandle>) -> c_int {
    guard(|| {
        alone.cleared("alone")?.set_handle(given(store, "store")?.store.alone().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_store_info(
    store: Option<&StoreHandle>,
    rank: Out<i64>,
    size: Out<i64>,
    live: Out<c_int>,
) -> c_int {
    guard(|| {
        let store = &given(store, "store")?.store;
        rank.set(store.rank().into());
        size.set(store.size().into());
        live.set(store.live().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_streams(
    store: Option<&StoreHandle>,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_names(names, count, || given(store, "store")?.store.streams()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_drain(store: Option<&StoreHandle>) -> c_int {
    guard(|| given(store, "store")?.store.drain())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_should_stop(store: Option<&StoreHandle>, stop: Out<c_int>) -> c_int {
    guard(|| {
        stop.set(0);
        let out = stop.required("stop")?;
        out.set(given(store, "store")?.store.should_stop()?.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_close(store: Option<Box<StoreHandle>>) -> c_int {
    guard(|| store.map_or(Ok(()), |handle| handle.store.close()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_abandon(store: Option<Box<StoreHandle>>) -> c_int {
    guard(|| {
        if let Some(handle) = store {
            handle.store.abandon();
        }
        Ok(())
    })
}
