//! One node of a memtable's tree.
//!
//! Keys stay in the log, where each look at one is a cache miss. So a node holds what its keys begin with, and the
//! next eight bytes of each as a number, its *lead*. Only equal leads send a search to the log.

use std::{ops::Range, sync::Arc};

pub const KEYS_MAX: usize = 64;
const PREFIX_BYTES_MAX: usize = 80;
const LEADS_IN_LINE: usize = 8;

/// Where an item lies in the log.
#[derive(Clone, Copy, Default)]
pub struct Place {
    /// Among the memtable's own.
    pub segment: u32,
    pub offset: u32,
}

pub trait Keys {
    fn key(&self, place: Place) -> &[u8];
}

#[derive(Clone)]
#[repr(C)]
pub struct Node {
    /// None in a leaf, and else one more than its keys. Key `i` is above all of child `i`, and none of the next.
    pub children: Vec<Arc<Node>>,
    len: u32,
    prefix_len: u32,
    prefix: [u8; PREFIX_BYTES_MAX],
    /// Those not in use are `u64::MAX`.
    leads: [u64; KEYS_MAX],
    places: [Place; KEYS_MAX],
}

#[inline]
fn lead(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(first) => u64::from_be_bytes(*first),
        None => bytes.iter().enumerate().fold(0, |lead, (i, byte)| lead | u64::from(*byte) << (56 - 8 * i)),
    }
}

#[inline]
fn common_len(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Default for Node {
    fn default() -> Self {
        Self {
            children: Vec::new(),
            len: 0,
            prefix_len: 0,
            prefix: [0; _],
            leads: [u64::MAX; _],
            places: [Place::default(); _],
        }
    }
}

impl Node {
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn is_leaf(&self) -> bool {
        self.children.is_empty()
    }

    #[inline]
    pub fn place(&self, index: usize) -> Place {
        self.places[index]
    }

    /// For an item with the same key.
    pub fn replace(&mut self, index: usize, place: Place) {
        self.places[index] = place;
    }

    #[inline]
    fn prefix(&self) -> &[u8] {
        &self.prefix[..self.prefix_len as usize]
    }

    /// Like a slice's `binary_search`.
    #[inline]
    pub fn search(&self, key: &[u8], keys: &impl Keys) -> Result<usize, usize> {
        let prefix = self.prefix();
        if common_len(key, prefix) < prefix.len() {
            return Err(if key < prefix { 0 } else { self.len() });
        }
        // Counting has no branch to mispredict, and asks for all the cache lines at once.
        let own = lead(&key[prefix.len()..]);
        let lines = self.leads.as_chunks::<LEADS_IN_LINE>().0;
        let line = lines[1..].iter().filter(|line| line[0] < own).count();
        let first = line * LEADS_IN_LINE + lines[line].iter().filter(|lead| **lead < own).count();
        let equal = self.leads[first..self.len()].iter().take_while(|lead| **lead == own).count();
        let found = self.places[first..first + equal].binary_search_by(|place| keys.key(*place).cmp(key));
        found.map(|index| first + index).map_err(|index| first + index)
    }

    /// The index of the child that `key` belongs in.
    #[inline]
    pub fn route(&self, key: &[u8], keys: &impl Keys) -> usize {
        self.search(key, keys).map_or_else(|index| index, |index| index + 1)
    }

    /// The index of the first key that is not below `key`.
    pub fn rank(&self, key: &[u8], keys: &impl Keys) -> usize {
        self.search(key, keys).unwrap_or_else(|index| index)
    }

    pub fn insert(&mut self, index: usize, key: &[u8], place: Place) {
        let len = self.len();
        if len == 0 {
            self.set_prefix(key);
        }
        let kept = common_len(key, self.prefix());
        if kept < self.prefix().len() {
            let given_up = &self.prefix()[kept..];
            let (top, bits) = (lead(given_up), 8 * given_up.len() as u32);
            for lead in &mut self.leads[..len] {
                *lead = top | lead.unbounded_shr(bits);
            }
            self.prefix_len = kept as u32;
        }
        self.leads.copy_within(index..len, index + 1);
        self.places.copy_within(index..len, index + 1);
        (self.leads[index], self.places[index]) = (lead(&key[kept..]), place);
        self.len += 1;
    }

    /// Removes keys, and no children.
    pub fn remove(&mut self, range: Range<usize>) {
        let len = self.len();
        self.leads.copy_within(range.end..len, range.start);
        self.places.copy_within(range.end..len, range.start);
        self.leads[len - range.len()..len].fill(u64::MAX);
        self.len -= range.len() as u32;
    }

    /// Gives up the keys from `at` on. Returns the key that parts the two nodes, and the new one.
    pub fn split(&mut self, at: usize, keys: &impl Keys) -> (Place, Self) {
        let parting = self.places[at];
        let children = if self.is_leaf() { Vec::new() } else { self.children.split_off(at + 1) };
        let mut right = Self { children, ..*self };
        right.remove(0..at + usize::from(!self.is_leaf()));
        self.remove(at..self.len());
        self.sharpen(keys);
        right.sharpen(keys);
        (parting, right)
    }

    /// Lengthens the prefix, if the leads have so much in common that it is worth a look at every key.
    fn sharpen(&mut self, keys: &impl Keys) {
        let last = self.len() - 1;
        if (self.leads[0] ^ self.leads[last]).leading_zeros() >= 32 {
            let (low, high) = (keys.key(self.places[0]), keys.key(self.places[last]));
            self.set_prefix(&low[..common_len(low, high)]);
            for index in 0..=last {
                let rest = keys.key(self.places[index]).get(self.prefix().len()..);
                self.leads[index] = lead(rest.unwrap_or_default());
            }
        }
    }

    fn set_prefix(&mut self, bytes: &[u8]) {
        let len = bytes.len().min(PREFIX_BYTES_MAX);
        self.prefix[..len].copy_from_slice(&bytes[..len]);
        self.prefix_len = len as u32;
    }
}
