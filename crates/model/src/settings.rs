//! Settings. Each is a keyword, a flag and a variable, and all three are read here.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use crate::{
    Result, bail, error, names,
    path::PATH_BYTES_MAX,
    units::{self, Size},
};

/// The smallest buffer that can hold its own bookkeeping and some data.
pub const MEMORY_BYTES_MIN: u64 = 1 << 20;

/// Each setting's name and one line of help.
pub const KNOWN: [(&str, &str); 18] = [
    ("memory", "Size of the buffer, such as 4G or 25% [default: a quarter of what the job may use]"),
    ("memory_dir", "Folder that holds the buffer [default: /dev/shm]"),
    ("spill", "Size of the tier on the node's disk, or 0 for none [default: half of what is free there]"),
    ("spill_dir", "Folder that holds the spill tier [default: the temporary folder]"),
    ("pool", "Size of a remote client's own buffer [default: grows to 1 GiB]"),
    (
        "table_memory",
        "Memory for a server's tables, besides the buffer [default: a quarter of the buffer's size]",
    ),
    ("copies", "Nodes that hold each committed byte, from 1 to 5 [default: 2, or 1 on one node]"),
    ("placement", "Where a record's first copy goes: local, ketama or isolated [default: local]"),
    ("fan_in", "Servers that report to any one server, in the tree that gathers votes [default: 16]"),
    ("transport", "auto, or tcp or fabric, which make every client a remote one [default: auto]"),
    ("listen", "Address, address:port or interface to serve on [default: loopback on one host]"),
    (
        "contact",
        "File in which servers keep their addresses and secret, for clients that cannot see the store",
    ),
    ("node", "Name of what fails together and shares memory [default: SLURMD_NODENAME, else the host's]"),
    ("timeout", "Longest wait for room or for a live peer [default: 10 min]"),
    ("failure_timeout", "Silence after which a peer counts as dead [default: 10 s]"),
    ("mtbf", "The job's mean time between failures, by which due() paces checkpoints [default: 24 h]"),
    ("time_limit", "How long the job may run, such as 90min or 1:30:00 [default: as Slurm says]"),
    (
        "stop_margin",
        "How long before the time limit to stop [default: a tenth of the job's time, and at most 5 min]",
    ),
];

/// Variables that Millpond sets for a program, and that are no settings.
const OUTPUT_VARIABLES: [&str; 16] = [
    "MILLPOND_ATTEMPT",
    "MILLPOND_HOSTS",
    "MILLPOND_HOSTFILE",
    "MILLPOND_STOP_FILE",
    "MILLPOND_REPLAY",
    "MILLPOND_REPLAY_JOB",
    "MILLPOND_REPLAY_LAUNCH",
    "MILLPOND_REPLAY_LIFE",
    "MILLPOND_REPLAY_RANK",
    "MILLPOND_REPLAY_SITE",
    "MILLPOND_POSIX",
    "MILLPOND_POSIX_ALIAS",
    "MILLPOND_POSIX_INCLUDE",
    "MILLPOND_POSIX_EXCLUDE",
    "MILLPOND_POSIX_WHOLE",
    "MILLPOND_POSIX_DRAIN",
];

/// The catalog has at most this many voters, and an outcome is on `copies` of them.
pub const COPIES_MAX: u32 = 5;

/// Where a record's first copy goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Placement {
    /// On the server that its client is connected to.
    #[default]
    Local,
    /// By the record's hash.
    Ketama,
    /// On one server, fixed for its client.
    Isolated,
}

/// How a client reaches its server, and how bytes travel between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory on the server's node, and between nodes RDMA if it works, or else TCP.
    #[default]
    Auto,
    Tcp,
    /// Remote reads through any provider of libfabric.
    Fabric,
}

/// Where a server takes network connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    /// Port 0 stands for any free port.
    Address(SocketAddr),
    Interface(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub memory: Option<Size>,
    pub memory_dir: Option<PathBuf>,
    /// A percentage is of the free room in `spill_dir`.
    pub spill: Option<Size>,
    pub spill_dir: Option<PathBuf>,
    pub pool: Option<Size>,
    pub table_memory: Option<Size>,
    pub copies: Option<u32>,
    pub placement: Option<Placement>,
    pub fan_in: Option<u32>,
    pub transport: Option<Transport>,
    pub listen: Option<Listen>,
    pub contact: Option<PathBuf>,
    pub node: Option<String>,
    pub timeout: Option<Duration>,
    pub failure_timeout: Option<Duration>,
    pub mtbf: Option<Duration>,
    pub time_limit: Option<Duration>,
    pub stop_margin: Option<Duration>,
}

impl Settings {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if value.len() > PATH_BYTES_MAX {
            let (name, len) = (names::shorten(name), value.len());
            bail!(Invalid, "setting {name} has {len} bytes; the limit is {PATH_BYTES_MAX}");
        }
        let named = |error: crate::Error| error.context(format_args!("setting {name}"));
        match name {
            "memory" => self.memory = Some(memory(value).map_err(named)?),
            "memory_dir" | "spill_dir" | "contact" if value.is_empty() => {
                bail!(Invalid, "setting {name} is empty")
            }
            "memory_dir" => self.memory_dir = Some(value.into()),
            "spill" => self.spill = Some(Size::parse(value).map_err(named)?),
            "spill_dir" => self.spill_dir = Some(value.into()),
            "pool" => self.pool = Some(memory(value).map_err(named)?),
            "table_memory" => self.table_memory = Some(memory(value).map_err(named)?),
            "copies" => self.copies = Some(copies(value).map_err(named)?),
            "placement" => self.placement = Some(placement(value).map_err(named)?),
            "fan_in" => self.fan_in = Some(fan_in(value).map_err(named)?),
            "transport" => self.transport = Some(transport(value).map_err(named)?),
            "listen" => self.listen = Some(listen(value).map_err(named)?),
            "contact" => self.contact = Some(value.into()),
            "node" => {
                names::check_label("node", value)?;
                self.node = Some(value.to_owned());
            }
            "timeout" => self.timeout = Some(positive_time(value).map_err(named)?),
            "failure_timeout" => self.failure_timeout = Some(positive_time(value).map_err(named)?),
            "mtbf" => self.mtbf = Some(positive_time(value).map_err(named)?),
            "time_limit" => self.time_limit = Some(positive_time(value).map_err(named)?),
            "stop_margin" => self.stop_margin = Some(units::parse_duration(value).map_err(named)?),
            _ => bail!(
                Invalid,
                "{:?} is not a setting{}",
                names::shorten(name),
                names::suggest(name, &KNOWN.map(|known| known.0))
            ),
        }
        Ok(())
    }

    /// Fills what is not yet set from `MILLPOND_…` variables. Returns a warning for each unknown one.
    pub fn fill_from(
        &mut self,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Vec<String>> {
        let known = KNOWN.map(|(name, _)| format!("MILLPOND_{}", name.to_uppercase()));
        let mut warnings = Vec::new();
        for (variable, value) in variables {
            if !variable.starts_with("MILLPOND_")
                || value.is_empty()
                || OUTPUT_VARIABLES.contains(&&*variable)
            {
                continue;
            }
            match known.iter().position(|known| *known == variable).map(|index| KNOWN[index].0) {
                Some(name) if self.is_set(name) => {}
                Some(name) => self.set(name, &value).map_err(|error| error.context(&variable))?,
                None => {
                    let hint = names::suggest(&variable, &known.each_ref().map(String::as_str));
                    warnings.push(format!("{variable} is not a setting, and is ignored{hint}"));
                }
            }
        }
        Ok(warnings)
    }

    fn is_set(&self, name: &str) -> bool {
        match name {
            "memory" => self.memory.is_some(),
            "memory_dir" => self.memory_dir.is_some(),
            "spill" => self.spill.is_some(),
            "spill_dir" => self.spill_dir.is_some(),
            "pool" => self.pool.is_some(),
            "table_memory" => self.table_memory.is_some(),
            "copies" => self.copies.is_some(),
            "placement" => self.placement.is_some(),
            "fan_in" => self.fan_in.is_some(),
            "transport" => self.transport.is_some(),
            "listen" => self.listen.is_some(),
            "contact" => self.contact.is_some(),
            "node" => self.node.is_some(),
            "timeout" => self.timeout.is_some(),
            "failure_timeout" => self.failure_timeout.is_some(),
            "mtbf" => self.mtbf.is_some(),
            "time_limit" => self.time_limit.is_some(),
            "stop_margin" => self.stop_margin.is_some(),
            _ => unreachable!("{name} is in KNOWN"),
        }
    }

    pub fn fan_in(&self) -> usize {
        self.fan_in.unwrap_or(16) as usize
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(600))
    }

    pub fn failure_timeout(&self) -> Duration {
        self.failure_timeout.unwrap_or(Duration::from_secs(10))
    }

    pub fn mtbf(&self) -> Duration {
        self.mtbf.unwrap_or(Duration::from_secs(86_400))
    }
}

fn memory(text: &str) -> Result<Size> {
    match Size::parse(text)? {
        Size::Bytes(..MEMORY_BYTES_MIN) | Size::Percent(0.0) => {
            Err(error!(Invalid, "{text:?} is below the least, {}", units::format_bytes(MEMORY_BYTES_MIN)))
        }
        size => Ok(size),
    }
}

fn copies(text: &str) -> Result<u32> {
    let copies = text.trim().parse().ok().filter(|copies| (1..=COPIES_MAX).contains(copies));
    copies.ok_or_else(|| error!(Invalid, "{text:?} is not a whole number from 1 to {COPIES_MAX}"))
}

fn fan_in(text: &str) -> Result<u32> {
    let count = text.trim().parse().ok().filter(|&count| count >= 2);
    count.ok_or_else(|| error!(Invalid, "{text:?} is not a number of servers from 2 on"))
}

fn placement(text: &str) -> Result<Placement> {
    match &*text.trim().to_lowercase() {
        "local" => Ok(Placement::Local),
        "ketama" => Ok(Placement::Ketama),
        "isolated" => Ok(Placement::Isolated),
        _ => bail!(Invalid, "{text:?} is not local, ketama or isolated"),
    }
}

fn transport(text: &str) -> Result<Transport> {
    match &*text.trim().to_lowercase() {
        "auto" => Ok(Transport::Auto),
        "tcp" => Ok(Transport::Tcp),
        "fabric" => Ok(Transport::Fabric),
        _ => bail!(Invalid, "{text:?} is not auto, tcp or fabric"),
    }
}

fn listen(text: &str) -> Result<Listen> {
    /// Linux's limit.
    const INTERFACE_BYTES_MAX: usize = 15;
    let text = text.trim();
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    if let Ok(address) = text.parse().or_else(|_| bare.parse().map(|ip: IpAddr| SocketAddr::new(ip, 0))) {
        return Ok(Listen::Address(address));
    }
    // Requiring a letter first keeps a mistyped address from passing for an interface.
    let is_interface = text.len() <= INTERFACE_BYTES_MAX
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_graphic() && c != '/' && c != ':');
    if !is_interface {
        bail!(
            Invalid,
            "{text:?} is not an address such as 10.0.0.7 or 10.0.0.7:7000, or an interface such as ib0"
        );
    }
    Ok(Listen::Interface(text.to_owned()))
}

fn positive_time(text: &str) -> Result<Duration> {
    match units::parse_duration(text)? {
        Duration::ZERO => Err(error!(Invalid, "{text:?} is no time at all")),
        time => Ok(time),
    }
}

/// Splits options as C and Fortran give them: `keep=3, drain=lazy`. Commas, semicolons or spaces separate
/// pairs, and a value that holds a comma, a semicolon or an `=` goes in quotes.
pub fn parse_pairs(text: &str) -> Result<Vec<(String, String)>> {
    let separator = |c: char| c == ',' || c == ';' || c.is_whitespace();
    let mut pairs = Vec::new();
    let mut rest = text.trim_start_matches(separator);
    while !rest.is_empty() {
        let Some((name, after)) = rest.split_once('=') else {
            bail!(Invalid, "{rest:?} in the options {text:?} is not of the form key=value");
        };
        let after = after.trim_start();
        let (value, after) = match after.chars().next() {
            Some(quote @ ('"' | '\'')) => after[1..]
                .split_once(quote)
                .ok_or_else(|| error!(Invalid, "a quote in the options {text:?} is never closed"))?,
            _ => {
                // A space ends the value only if another pair follows, so `memory=4 GiB` is one pair.
                let equals = after.find([',', ';', '=']).filter(|&at| after[at..].starts_with('='));
                let space = equals.and_then(|at| after[..at].trim_end().rfind(char::is_whitespace));
                let end = space.or_else(|| after.find([',', ';'])).unwrap_or(after.len());
                (after[..end].trim_end(), &after[end..])
            }
        };
        pairs.push((name.trim().to_owned(), value.to_owned()));
        rest = after.trim_start_matches(separator);
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keyword_beats_a_variable_and_an_unknown_variable_only_warns() {
        let mut settings = Settings::default();
        settings.set("memory", "2M").unwrap();
        let variables =
            [("MILLPOND_MEMORY", "bad"), ("MILLPOND_TIMEOUT", "90s"), ("MILLPOND_MEMROY", "1"), ("X", "y")];
        let warnings =
            settings.fill_from(variables.map(|(name, value)| (name.into(), value.into()))).unwrap();
        assert_eq!(settings.memory, Some(Size::Bytes(2 << 20)));
        assert_eq!(settings.timeout(), Duration::from_secs(90));
        assert_eq!(
            warnings,
            [r#"MILLPOND_MEMROY is not a setting, and is ignored; did you mean "MILLPOND_MEMORY"?"#]
        );
        assert!(settings.set("memroy", "1G").unwrap_err().message().ends_with(r#"did you mean "memory"?"#));
    }

    #[test]
    fn the_settings_of_a_cluster() {
        let set = |name, value| {
            let mut settings = Settings::default();
            settings.set(name, value).map(|()| settings).inspect(|settings| assert!(settings.is_set(name)))
        };
        assert_eq!(set("spill", "0").unwrap().spill, Some(Size::Bytes(0)));
        assert_eq!(set("copies", " 5").unwrap().copies, Some(5));
        assert_eq!(set("placement", "Ketama").unwrap().placement, Some(Placement::Ketama));
        assert_eq!(set("transport", "tcp").unwrap().transport, Some(Transport::Tcp));
        assert_eq!(set("listen", "ib0.8001").unwrap().listen, Some(Listen::Interface("ib0.8001".into())));
        for (text, address) in [("10.0.0.7", "10.0.0.7:0"), ("[::1]", "[::1]:0"), ("[::1]:70", "[::1]:70")] {
            assert_eq!(set("listen", text).unwrap().listen, Some(Listen::Address(address.parse().unwrap())));
        }
        assert_eq!(set("transport", "fabric").unwrap().transport, Some(Transport::Fabric));
        for (name, values) in [
            ("copies", &["0", "6", "1.5", ""][..]),
            ("pool", &["0"]),
            ("spill_dir", &[""]),
            ("placement", &["ring"]),
            ("listen", &["", "10.0.0.256", "10.0.0.7:70000", "n07:7000"]),
        ] {
            for value in values {
                assert!(set(name, value).unwrap_err().message().contains(name), "{name}={value}");
            }
        }
    }

    #[test]
    fn pairs() {
        let pairs = parse_pairs(r#" memory=4 GiB keep = 3,memory_dir="/a, b=c";drain=lazy "#).unwrap();
        let expected = [("memory", "4 GiB"), ("keep", "3"), ("memory_dir", "/a, b=c"), ("drain", "lazy")];
        assert_eq!(pairs, expected.map(|(name, value)| (name.to_owned(), value.to_owned())));
        // It takes minutes if each pair looks through all the rest.
        assert_eq!(parse_pairs(&"a=b ".repeat(300_000)).unwrap().len(), 300_000);
        assert!(parse_pairs("keep").is_err() && parse_pairs("a='b").is_err());
    }
}
