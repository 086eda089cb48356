use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const INTERFACES_MAX: usize = 6;

/// Where a server listens: one port, on one interface or several. A peer may reach only some of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// Those beyond `count` repeat the first.
    ips: [IpAddr; INTERFACES_MAX],
    count: u8,
    port: u16,
}

impl Address {
    /// It takes the first six.
    pub fn new(ips: &[IpAddr], port: u16) -> Option<Self> {
        let count = ips.len().min(INTERFACES_MAX);
        let mut own = Self { ips: [*ips.first()?; INTERFACES_MAX], count: count as u8, port };
        own.ips[..count].copy_from_slice(&ips[..count]);
        Some(own)
    }

    /// There is at least one.
    pub fn ips(&self) -> &[IpAddr] {
        &self.ips[..usize::from(self.count)]
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { ips: [address.ip(); INTERFACES_MAX], count: 1, port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.ips().iter().map(|&ip| SocketAddr::new(ip, self.port).to_string());
        f.write_str(&each.collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => (self.ips(), self.port).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (ips, port) = if deserializer.is_human_readable() {
            let text = String::deserialize(deserializer)?;
            let each = text.split(',').map(|one| one.trim().parse().map_err(de::Error::custom));
            let each: Vec<SocketAddr> = each.collect::<Result<_, _>>()?;
            (each.iter().map(SocketAddr::ip).collect(), each[0].port())
        } else {
            <(Vec<IpAddr>, u16)>::deserialize(deserializer)?
        };
        Self::new(&ips, port).ok_or_else(|| de::Error::custom("an address has no interface"))
    }
}
