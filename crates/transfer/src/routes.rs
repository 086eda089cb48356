//! Which of a server's addresses this host can reach.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::{Duration, Instant},
};

use millpond_log::Pace;
use millpond_model::Address;
use millpond_net::{Blocking, Connection, Key};

/// How long a probe may take, and its result is trusted.
const PROBE_TIME: Duration = Duration::from_secs(2);
/// A server's event loop dials too, so this is short.
const FIRST_WAIT: Duration = Duration::from_millis(200);
const MEMORY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Routes(Arc<(Mutex<BTreeMap<Address, Route>>, Condvar)>);

struct Route {
    candidates: Vec<IpAddr>,
    reached: BTreeSet<IpAddr>,
    probing: usize,
    probed_at: Option<Instant>,
}

impl Routes {
    /// The first address that has answered a handshake, or else the first. All are probed side by side.
    pub fn choose(&self, address: Address, key: &Key) -> SocketAddr {
        if let [only] = address.ips() {
            return SocketAddr::new(*only, address.port());
        }
        let (routes, changed) = &*self.0;
        let mut routes = routes.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = !routes.contains_key(&address);
        if is_new {
            routes.retain(|_, route| route.probed_at.is_none_or(|at| at.elapsed() < MEMORY));
        }
        let route = routes.entry(address).or_insert_with(|| Route {
            candidates: millpond_net::foreign_ips(&address),
            reached: BTreeSet::new(),
            probing: 0,
            probed_at: None,
        });
        if route.probing == 0 && route.probed_at.is_none_or(|at| at.elapsed() > PROBE_TIME) {
            route.probed_at = Some(Instant::now());
            route.probing = route.candidates.iter().filter(|&&ip| self.probe(address, ip, key)).count();
        }
        let is_open = |routes: &mut BTreeMap<Address, Route>| {
            is_new && routes.get(&address).is_some_and(|route| route.reached.is_empty() && route.probing > 0)
        };
        let (routes, _) =
            changed.wait_timeout_while(routes, FIRST_WAIT, is_open).unwrap_or_else(PoisonError::into_inner);
        let best = routes.get(&address).map(|Route { candidates, reached, .. }| {
            *candidates.iter().find(|ip| reached.contains(ip)).unwrap_or(&candidates[0])
        });
        SocketAddr::new(best.unwrap_or(address.ips()[0]), address.port())
    }

    /// False if it could not begin.
    fn probe(&self, address: Address, ip: IpAddr, key: &Key) -> bool {
        let (shared, key) = (self.0.clone(), key.clone());
        let probe = move || {
            let answered = Connection::dial(SocketAddr::new(ip, address.port()), &key)
                .and_then(|connection| Blocking::new(connection, PROBE_TIME, Arc::default()).await_trust());
            shared.0.lock().unwrap_or_else(PoisonError::into_inner).entry(address).and_modify(|route| {
                route.probing -= 1;
                let _ = if answered.is_ok() { route.reached.insert(ip) } else { route.reached.remove(&ip) };
            });
            shared.1.notify_all();
        };
        millpond_log::spawn("millpond-probe", Pace::Prompt, probe).is_ok()
    }
}
