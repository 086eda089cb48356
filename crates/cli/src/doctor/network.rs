//! Where a server on this node would listen, and how its bytes would travel.

use millpond::admin::{ServerStatus, Settings, probes, units::format_bytes};
use millpond_model::Transport;
use rustix::process::{Resource, getrlimit};

use super::Report;

const LISTEN: &str = "set listen to an interface of this host on the cluster's network, such as ib0";
/// Below this, a provider for RDMA cannot register a large piece.
const LOCKED_BYTES_MIN: u64 = 1 << 30;

pub fn check(report: &mut Report, settings: &Settings, running: &[ServerStatus]) {
    let address = match probes::listen_address(settings) {
        Ok(address) => address,
        Err(error) => return report.fail_with(error, LISTEN),
    };
    let is_in_our_use = running.iter().any(|server| server.address == Some(address.to_string()));
    let ips: Vec<_> = address.ips().iter().map(ToString::to_string).collect();
    let listens = format!("a server listens on {}", ips.join(", "));
    match (
        if is_in_our_use { Ok(()) } else { probes::try_listening(address) },
        address.ips()[0].is_loopback(),
    ) {
        (Err(error), _) => {
            let message = error.message();
            let cause = message.rsplit_once("; ").map_or(message, |parts| parts.0);
            if settings.listen.is_none() && !probes::spans_hosts() {
                return report.warn(cause, "bring loopback up, unless one server is enough");
            }
            return report.fail(cause, format_args!("{LISTEN}, or to one of its addresses with a free port"));
        }
        (_, true) if probes::spans_hosts() => {
            report.fail(format_args!("{listens}, but the job spans hosts"), LISTEN)
        }
        (_, true) => report.ok(format_args!("{listens}, which serves this host alone")),
        _ if ips.len() > 1 => {
            report.warn(format_args!("{listens}, and peers take the first that answers"), LISTEN)
        }
        _ => report.ok(listens),
    }

    report.about("fabric");
    if let Err(error) = probes::check_transport(settings.transport) {
        return report.fail_with(error, "install libfabric, or set transport to auto");
    }
    let transport = settings.transport.unwrap_or_default();
    let is_wanted =
        transport == Transport::Fabric || (transport == Transport::Auto && probes::has_rdma_device());
    let locked = getrlimit(Resource::Memlock).current.filter(|&limit| limit < LOCKED_BYTES_MIN);
    match (probes::provider(settings, address), locked.filter(|_| probes::has_rdma_device())) {
        (Ok(provider), Some(limit)) => report.warn(
            format_args!(
                "libfabric has {provider}, but only {} of memory may be locked",
                format_bytes(limit)
            ),
            "set `ulimit -l unlimited`",
        ),
        (Ok(provider), None) => report.ok(format_args!("bytes travel by libfabric, with {provider}")),
        (Err(cause), _) if is_wanted => report.warn(
            format_args!("bytes travel by TCP, because {cause}"),
            "load libfabric 1.17 or later, set listen to the RDMA interface, and check FI_PROVIDER",
        ),
        (Err(cause), _) => report.ok(format_args!("bytes travel by TCP, because {cause}")),
    }
}
