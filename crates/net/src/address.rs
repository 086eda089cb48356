//! Where a server listens.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use millpond_model::{Address, Error, Listen, Result, error};

/// Whether a launcher says that the job has processes on other hosts. `variable` looks into the environment.
pub fn spans_hosts(variable: impl Fn(&str) -> Option<String>) -> bool {
    let number = |name| variable(name)?.trim().parse::<u64>().ok();
    let sizes = [
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
        ("MPI_LOCALNRANKS", "PMI_SIZE"),
        ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ];
    number("SLURM_JOB_NUM_NODES") > Some(1)
        || sizes.into_iter().any(|(here, all)| number(here).is_some_and(|here| Some(here) < number(all)))
}

/// The addresses to listen on, and the port. Without a setting it is loopback or, for a job that spans hosts,
/// every other interface.
pub fn listen_addresses(setting: Option<&Listen>, spans_hosts: bool) -> Result<Address> {
    let (interface, port) = match setting {
        Some(Listen::Address(address)) if address.ip().is_unspecified() => (None, address.port()),
        Some(Listen::Address(address)) => return Ok((*address).into()),
        Some(Listen::Interface(name)) => (Some(name), 0),
        None if spans_hosts => (None, 0),
        None => return Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()),
    };
    let all =
        if_addrs::get_if_addrs().map_err(|cause| Error::io("cannot list the network interfaces", cause))?;
    let fitting =
        all.iter().filter(|found| interface.map_or(!found.is_loopback(), |name| found.name == *name));
    let mut ips: Vec<_> = fitting.filter(|found| !found.is_link_local()).map(|found| found.ip()).collect();
    let has_ipv4 = ips.iter().any(IpAddr::is_ipv4);
    ips.retain(|ip| ip.is_ipv4() == has_ipv4);
    ips.truncate(if interface.is_some() { 1 } else { usize::MAX });
    Address::new(&ips, port).ok_or_else(|| {
        let mut names: Vec<_> = all.iter().map(|found| found.name.as_str()).collect();
        names.dedup();
        let what = interface.map_or("other than loopback".to_owned(), |name| format!("{name:?}"));
        error!(Invalid, "no interface {what} has an address; set listen to one of {}", names.join(", "))
    })
}

/// Those of a peer's addresses that are worth trying. Unless the peer is on this host, one that this host has too,
/// such as a container bridge's, would lead back here.
pub fn foreign_ips(address: &Address) -> Vec<IpAddr> {
    let own = if_addrs::get_if_addrs().unwrap_or_default();
    let is_foreign = |ip: &IpAddr| own.iter().all(|interface| interface.ip() != *ip);
    let foreign: Vec<_> = address.ips().iter().copied().filter(is_foreign).collect();
    if foreign.is_empty() { address.ips()[..1].to_vec() } else { foreign }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launcher_or_a_setting_leaves_loopback() {
        let spans = |variables: &[(&str, &str)]| {
            spans_hosts(|name| Some(variables.iter().find(|own| own.0 == name)?.1.to_owned()))
        };
        assert!(!spans(&[]) && !spans(&[("SLURM_JOB_NUM_NODES", "1"), ("WORLD_SIZE", "4")]));
        assert!(!spans(&[("OMPI_COMM_WORLD_LOCAL_SIZE", "4"), ("OMPI_COMM_WORLD_SIZE", "4")]));
        assert!(spans(&[("OMPI_COMM_WORLD_LOCAL_SIZE", "2"), ("OMPI_COMM_WORLD_SIZE", "4")]));
        assert!(spans(&[("SLURM_JOB_NUM_NODES", "2")]));
        assert!(listen_addresses(None, false).unwrap().ips()[0].is_loopback());
        assert!(
            listen_addresses(Some(&Listen::Interface("lo".into())), true).unwrap().ips()[0].is_loopback()
        );
        let refused = listen_addresses(Some(&Listen::Interface("nothing0".into())), false).unwrap_err();
        assert!(refused.message().contains("\"nothing0\"") && refused.message().contains("lo"));
    }
}
