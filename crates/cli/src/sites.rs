//! `key`, `forward` and `receive`.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond::{Error, OpenOptions, Result, StreamChange, admin};
use millpond_forward::{Forwarding, Identity, Peer, Site};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{
    FAILURE,
    args::{Forward, Link, Receive},
    output,
};

pub fn key(dir: Option<&Path>, identity: Option<PathBuf>) -> Result<()> {
    let in_store =
        || admin::create(dir.expect("one of the two is required")).map(|root| Identity::path_in(&root));
    output::print(Identity::open(&identity.map_or_else(in_store, Ok)?)?.public)
}

pub fn forward(Forward { to, until, skip, forget, link, store, names }: Forward) -> Result<i32> {
    let store = OpenOptions::new().settings(store.settings()).open(&store.dir)?;
    let what = Forwarding::new(&store, &names, skip, until == "finish")?;
    if forget {
        millpond_forward::forget(&store, &what, &to).and(store.close())?;
        return output::print("no steps wait for those receivers any more").map(|()| 0);
    }
    let site = site(store.path(), link, to)?;
    millpond_forward::forward(&store, &site, &what).and(store.close())?;
    if site.stop.load(Ordering::Relaxed) {
        output::note("stopped; the next `millpond forward` goes on from here");
        return Ok(FAILURE);
    }
    output::print(format_args!("every receiver has every {}", what.units())).map(|()| 0)
}

pub fn receive(Receive { from, keep, drain, link, store }: Receive) -> Result<()> {
    let mut given =
        [("keep", keep), ("drain", drain)].into_iter().filter_map(|(name, value)| Some((name, value?)));
    let change = given.try_fold(StreamChange::default(), |change, (name, value)| change.set(name, &value))?;
    change.check()?;
    let options = OpenOptions::new().settings(store.settings());
    let store = options.open(&store.dir)?;
    millpond_forward::receive(&store, &options, change, &site(store.path(), link, from)?).and(store.close())
}

fn site(root: &Path, Link { accept, connections, identity }: Link, peers: Vec<Peer>) -> Result<Site> {
    let identity = Identity::open(&identity.unwrap_or_else(|| Identity::path_in(root)))?;
    let stop = Arc::<AtomicBool>::default();
    // A second Ctrl-C does not wait for the drain.
    flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, stop.clone())
        .and_then(|_| flag::register(SIGINT, stop.clone()))
        .and_then(|_| flag::register(SIGTERM, stop.clone()))
        .map_err(|cause| Error::io("cannot handle signals", cause))?;
    Ok(Site {
        identity,
        peers,
        accept,
        connections: connections.into(),
        stop,
        note: |text| output::note(text),
    })
}
