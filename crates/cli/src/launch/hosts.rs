//! Host lists as people type them, and as Slurm, PBS, Open MPI and MPICH write them.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::Read,
    path::Path,
};

use millpond_model::{Error, Result, bail, error, names::shorten};

pub const HOSTS_MAX: usize = 100_000;
const SLOTS_MAX: u32 = 4096;
const NAME_BYTES_MAX: usize = 253;
/// Of hosts in all ranges together, with those that come again.
const EXPANDED_MAX: usize = 10 * HOSTS_MAX;
const FILE_BYTES_MAX: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    /// How many ranks it takes.
    pub slots: u32,
}

/// Hosts in the order of their first mention. Each further one adds its slots.
#[derive(Default)]
pub struct List {
    pub hosts: Vec<Host>,
    positions: HashMap<String, usize>,
    expanded: usize,
}

impl List {
    /// `given` is a file if it has a `/` or is the name of one.
    pub fn add_given(&mut self, given: &Path) -> Result<()> {
        match given.to_str() {
            Some(text) if !text.contains('/') && !given.is_file() => self.add_text(text),
            _ => self.add_file(given),
        }
    }

    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let (name, mut text) = (format!("the host file {}", path.display()), String::new());
        let read = File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_string(&mut text));
        if read.map_err(|cause| Error::io(format_args!("cannot read {name}"), cause))? as u64 > FILE_BYTES_MAX
        {
            bail!(Invalid, "{name} is larger than {} MiB", FILE_BYTES_MAX >> 20);
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        text.split(['\n', '\r']).zip(1..).try_for_each(|(line, number)| {
            self.add_line(line).map_err(|error| error.context(format_args!("line {number} of {name}")))
        })
    }

    pub fn add_text(&mut self, text: &str) -> Result<()> {
        text.lines().try_for_each(|line| self.add_line(line))
    }

    fn add_line(&mut self, line: &str) -> Result<()> {
        let line = line.split('#').next().unwrap_or_default();
        let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut depth = 0;
        let parts = |c: char| {
            depth += i32::from(c == '[') - i32::from(c == ']');
            depth <= 0 && (c == ',' || c.is_whitespace())
        };
        let mut entries: Vec<(&str, u32)> = Vec::new();
        for word in line.split(parts).filter(|word| !word.is_empty()) {
            match (word.split_once('='), entries.last_mut()) {
                (None, _) => entries.push(match word.split_once(':') {
                    Some((pattern, count)) => (pattern, slots(word, count)?),
                    None => (word, 1),
                }),
                (Some(("slots" | "cpu" | "count", count)), Some(entry)) => entry.1 = slots(word, count)?,
                (Some(("max_slots" | "max-slots", count)), Some(_)) => _ = slots(word, count)?,
                _ => {
                    bail!(Invalid, "{:?} is not understood; a host may be followed by slots=N", shorten(word))
                }
            }
        }
        for (pattern, slots) in entries {
            let names = expand(pattern)?;
            self.expanded += if names.len() > 1 { names.len() } else { 0 };
            if self.expanded > EXPANDED_MAX {
                bail!(
                    Invalid,
                    "the list's ranges name more than {EXPANDED_MAX} hosts; give slots=N, not repeats"
                );
            }
            names.into_iter().try_for_each(|name| self.add(name, slots))?;
        }
        Ok(())
    }

    fn add(&mut self, name: String, slots: u32) -> Result<()> {
        let position = *self.positions.entry(name.to_ascii_lowercase()).or_insert(self.hosts.len());
        match self.hosts.get_mut(position) {
            Some(known) => known.slots = (known.slots + slots).min(SLOTS_MAX),
            None if position == HOSTS_MAX => bail!(Invalid, "the list has more than {HOSTS_MAX} hosts"),
            None => self.hosts.push(Host { name, slots }),
        }
        Ok(())
    }
}

fn slots(word: &str, count: &str) -> Result<u32> {
    let slots = count.parse().ok().filter(|slots| (1..=SLOTS_MAX).contains(slots));
    slots.ok_or_else(|| {
        error!(Invalid, "{:?} does not end in a number of slots from 1 to {SLOTS_MAX}", shorten(word))
    })
}

/// `r[1-2]n[01,07-09]`, with the last bracket running fastest.
fn expand(pattern: &str) -> Result<Vec<String>> {
    let bad = || {
        error!(Invalid, "{:?} is not a host's name, or a range of them such as n[01-04,07]", shorten(pattern))
    };
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((stem, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']').ok_or_else(bad)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let number = |text: &str| text.trim().parse::<u32>().map_err(|_| bad());
            let (width, first, last) = (first.trim().len(), number(first)?, number(last)?);
            let count = last.checked_sub(first).ok_or_else(bad)? as usize + 1;
            if (numbers.len() + count) * names.len() > HOSTS_MAX {
                bail!(Invalid, "{:?} stands for more than {HOSTS_MAX} hosts", shorten(pattern));
            } else if names[0].len() + stem.len() + width > NAME_BYTES_MAX {
                return Err(bad());
            }
            numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |own| format!("{name}{stem}{own}")))
            .collect();
        rest = after;
    }
    // Names go to ssh and srun, which would take one that begins with a dash for an option. A bare number is more
    // likely a count of slots, and would be dialled as an address.
    let is_name = |name: &String| {
        name.len() <= NAME_BYTES_MAX
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
            && !name.bytes().all(|byte| byte.is_ascii_digit())
    };
    names.into_iter().map(|name| Some(name + rest).filter(is_name).ok_or_else(bad)).collect()
}

/// The test whether a host is one of these.
pub fn among(hosts: &[Host]) -> impl Fn(&Host) -> bool + use<> {
    let names: HashSet<_> = hosts.iter().map(|host| host.name.clone()).collect();
    move |host| names.contains(&host.name)
}

pub fn joined<'a>(hosts: impl IntoIterator<Item = &'a Host>) -> String {
    hosts.into_iter().map(|host| host.name.as_str()).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Result<String> {
        let mut list = List::default();
        list.add_text(text)?;
        Ok(list
            .hosts
            .iter()
            .map(|host| format!("{}:{}", host.name, host.slots))
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn lists_as_people_type_them() {
        for (text, hosts) in [
            ("n[08-10,3]", "n08:1 n09:1 n10:1 n3:1"),
            ("r[1-2]n[9-10].ib", "r1n9.ib:1 r1n10.ib:1 r2n9.ib:1 r2n10.ib:1"),
            (" a, b c,,n[1, 3],", "a:1 b:1 c:1 n1:1 n3:1"),
            ("# all\r\n\r\na slots = 4 max_slots=8 # big\r\nb:2\nA\n", "a:5 b:2"),
            ("n[1-2]\tslots=3 127.0.0.2", "n1:3 n2:3 127.0.0.2:1"),
        ] {
            assert_eq!(parsed(text).as_deref(), Ok(hosts));
        }
    }

    #[test]
    fn what_is_no_list_is_refused() {
        let huge = ["n[0-4000000000]", "a[1-999]b[1-999]", "a[1-60000] b[1-60000]"];
        let odd = [
            "n[1-",
            "n]",
            "n[]",
            "n[4-1]",
            "-oProxyCommand",
            "a;b",
            "$(a)",
            "a 4",
            "slots=2",
            "a:0",
            "a port=2",
        ];
        for text in huge.into_iter().chain(odd) {
            assert!(parsed(text).is_err(), "{text}");
        }
    }
}
