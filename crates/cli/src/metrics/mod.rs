//! `metrics`: the servers' status for Prometheus.

mod http;
mod text;

use std::{
    net::TcpListener,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use millpond::{Error, ErrorKind, Result, admin};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

use crate::{
    args::{Metrics, Target},
    output,
    serve::spawn,
};

/// However many scrape, the servers are asked no more often.
const FRESH_TIME: Duration = Duration::from_millis(500);

pub fn metrics(Metrics { accept, store }: Metrics) -> Result<()> {
    match accept {
        Some(address) => serve(&address, store),
        None => output::print(page(&store)?.trim_end()),
    }
}

fn page(store: &Target) -> Result<String> {
    let status = admin::glance(&store.dir, store.settings())?;
    Ok(text::render(&admin::probes::canonical(&store.dir)?.to_string_lossy(), &status))
}

fn serve(address: &str, store: Target) -> Result<()> {
    let failed = |cause| {
        Error::io(format_args!("cannot listen on {address:?}"), cause)
            .advise("--accept takes an address of this host and a free port, such as 127.0.0.1:9464")
    };
    let listener = TcpListener::bind(address).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    match page(&store) {
        // It may be started ahead of the job.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            output::note(format_args!("warning: {error} yet"))
        }
        page => drop(page?),
    }
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|cause| Error::io("cannot handle signals", cause))?;
    let last = Mutex::new(None::<(Result<String>, Instant)>);
    let fresh_page = move || {
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(_, made)| made.elapsed() > FRESH_TIME);
        last.get_or_insert_with(|| (page(&store), Instant::now())).0.clone()
    };
    spawn(move || http::serve(&listener, fresh_page))?;
    output::print(format_args!("serving http://{address}/metrics"))?;
    signals.forever().next();
    Ok(())
}
