//! Where a server listens.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use millpond_model::{Error, Listen, Result, error};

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

/// Without a setting it is loopback or, for a job that spans hosts, the first other interface.
pub fn listen_address(setting: Option<&Listen>, spans_hosts: bool) -> Result<SocketAddr> {
    let (interface, port) = match setting {
        // Others need one address to dial, so 0.0.0.0 stands for the first.
        Some(Listen::Address(address)) if address.ip().is_unspecified() => (None, address.port()),
        Some(Listen::Address(address)) => return Ok(*address),
        Some(Listen::Interface(name)) => (Some(name), 0),
        None if spans_hosts => (None, 0),
        None => return Ok((Ipv4Addr::LOCALHOST, 0).into()),
    };
    let all =
        if_addrs::get_if_addrs().map_err(|cause| Error::io("cannot list the network interfaces", cause))?;
    let fitting =
        all.iter().filter(|found| interface.map_or(!found.is_loopback(), |name| found.name == *name));
    let address =
        fitting.filter(|found| !found.is_link_local()).map(|found| found.ip()).min_by_key(IpAddr::is_ipv6);
    address.map(|address| (address, port).into()).ok_or_else(|| {
        let mut names: Vec<_> = all.iter().map(|found| found.name.as_str()).collect();
        names.dedup();
        let what = interface.map_or("other than loopback".to_owned(), |name| format!("{name:?}"));
        error!(Invalid, "no interface {what} has an address; set listen to one of {}", names.join(", "))
    })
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
        assert!(listen_address(None, false).unwrap().ip().is_loopback());
        assert!(listen_address(Some(&Listen::Interface("lo".into())), true).unwrap().ip().is_loopback());
        let refused = listen_address(Some(&Listen::Interface("nothing0".into())), false).unwrap_err();
        assert!(refused.message().contains("\"nothing0\"") && refused.message().contains("lo"));
    }
}
