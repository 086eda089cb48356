//! The edits of a run of frames, by key. A clone is a snapshot.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Included, Unbounded},
    sync::Arc,
};

use millpond_model::{
    Error, Result,
    cells::{Bytes, Span},
};

use super::{
    budget::{Budget, Charge},
    frame::{self, Item, Kind},
    node::{Keys, Place},
    paths,
    prefetch::prefetch,
    segment::Segment,
    tree::Tree,
};

/// What a span takes in the map, beside its keys.
const SPAN_BYTES: usize = 128;
/// How far ahead a scan asks for an item's first byte, which finds its page, and how far for the rest.
const PREFETCH_ITEMS: [usize; 2] = [12, 2];

#[derive(Clone)]
pub struct Memtable {
    segments: Segments,
    /// Puts and deletes. Each is later than any clear of its key.
    tree: Tree,
    /// The stop for each start. No two spans overlap or touch.
    cleared: Arc<BTreeMap<Bytes, Option<Bytes>>>,
    /// How many keys the tree has taken.
    keys: u64,
    frame_bytes: usize,
    span_bytes: usize,
    /// For the tree and the spans. Segments have their own.
    charge: Arc<Charge>,
}

#[derive(Clone, Default)]
struct Segments(Vec<Arc<Segment>>);

/// The last put or delete of a key.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    item: Option<Item<'a>>,
    segment: &'a Segment,
}

impl Segments {
    /// The bytes from this place to the end of its segment.
    #[inline]
    fn rest(&self, place: Place) -> &[u8] {
        &self.0[place.segment as usize].frames()[place.offset as usize..]
    }

    #[inline]
    fn change(&self, place: Place) -> Change<'_> {
        Change { item: Item::parse(self.rest(place)), segment: &self.0[place.segment as usize] }
    }
}

impl Keys for Segments {
    #[inline]
    fn key(&self, place: Place) -> &[u8] {
        self.change(place).key()
    }
}

impl<'a> Change<'a> {
    /// Not verified.
    #[inline]
    pub fn key(&self) -> &'a [u8] {
        self.item.map_or(&[], |item| item.key)
    }

    /// The value with its checksum, verified. A delete has none.
    pub fn sealed(&self) -> Result<Option<&'a [u8]>> {
        let sound = self.item.filter(|item| frame::unseal(item.key, item.sealed).is_some());
        let item = sound.ok_or_else(|| self.damaged())?;
        Ok((item.kind == Kind::Put).then_some(item.sealed))
    }

    /// Verified.
    pub fn value(&self) -> Result<Option<&'a [u8]>> {
        Ok(self.sealed()?.map(|sealed| &sealed[..sealed.len() - frame::CHECKSUM_BYTES]))
    }

    #[cold]
    fn damaged(&self) -> Error {
        paths::damaged(&self.segment.path, "a cell fails its checksum")
    }
}

impl Memtable {
    pub fn new(budget: &Budget) -> Self {
        let (segments, tree, cleared, keys, frame_bytes, span_bytes) = Default::default();
        Self { segments, tree, cleared, keys, frame_bytes, span_bytes, charge: Arc::new(budget.for_log()) }
    }

    /// With its frames.
    pub fn bytes(&self) -> u64 {
        (self.frame_bytes + self.tree.bytes() + self.span_bytes) as u64
    }

    pub fn keys(&self) -> u64 {
        self.keys
    }

    /// Makes the edits of the frame of `len` bytes at offset `at`.
    pub fn apply(&mut self, segment: &Arc<Segment>, at: usize, len: usize) {
        if !self.segments.0.last().is_some_and(|last| Arc::ptr_eq(last, segment)) {
            self.segments.0.push(segment.clone());
        }
        let own = self.segments.0.len() as u32 - 1;
        for (offset, item) in frame::items(&segment.frames()[at..at + len]) {
            match item.kind {
                Kind::Put | Kind::Delete => {
                    let place = Place { segment: own, offset: (at + offset) as u32 };
                    self.keys += u64::from(self.tree.insert(item.key, place, &self.segments));
                }
                Kind::Clear => self.clear(item.key, Some(item.value())),
                Kind::ClearRest => self.clear(item.key, None),
                Kind::Note | Kind::Summary => {}
            }
        }
        self.frame_bytes += len;
        let index_bytes = (self.tree.bytes() + self.span_bytes) as u64;
        if index_bytes != self.charge.amount() {
            self.charge.set(index_bytes);
        }
    }

    fn clear(&mut self, start: &[u8], stop: Option<&[u8]>) {
        if stop.is_some_and(|stop| stop <= start) {
            return;
        }
        self.tree.clear(start, stop, &self.segments);
        self.span_bytes += SPAN_BYTES + start.len() + stop.map_or(0, <[u8]>::len);
        let cleared = Arc::make_mut(&mut self.cleared);
        let mut whole = Span { start: Bytes::copy_from_slice(start), stop: stop.map(Bytes::copy_from_slice) };
        while let Some((other, _)) = cleared
            .range::<[u8], _>((Unbounded, stop.map_or(Unbounded, Included)))
            .next_back()
            .filter(|(_, end)| end.as_deref().is_none_or(|end| start <= end))
        {
            let other = other.clone();
            whole.stop = whole.stop.zip(cleared.remove(&other).flatten()).map(|(a, b)| a.max(b));
            whole.start = whole.start.min(other);
        }
        cleared.insert(whole.start, whole.stop);
    }

    /// The last cleared span that does not begin above `key`.
    fn cleared_before(&self, key: &[u8]) -> Option<(&Bytes, &Option<Bytes>)> {
        self.cleared.range::<[u8], _>((Unbounded, Included(key))).next_back()
    }

    /// `None` if it is for what lies below to say.
    pub fn get(&self, key: &[u8]) -> Result<Option<Option<Bytes>>> {
        if let Some(place) = self.tree.get(key, &self.segments) {
            return Ok(Some(self.segments.change(place).value()?.map(Bytes::copy_from_slice)));
        }
        let covering =
            self.cleared_before(key).filter(|(_, stop)| stop.as_deref().is_none_or(|stop| key < stop));
        Ok(covering.map(|_| None))
    }

    pub fn changes<'a>(&'a self, span: &'a Span, reverse: bool) -> impl Iterator<Item = Change<'a>> {
        let from = if reverse { span.stop.as_deref() } else { Some(&*span.start) };
        let (mut cursor, mut ahead) = (self.tree.seek(from, reverse, &self.segments), [0_usize; 2]);
        // Neighbours by key lie anywhere in the log, so each is a run of cache misses. They are likely to be as long.
        let changes = std::iter::from_fn(move || {
            let change = self.segments.change(cursor.next()?);
            let lens = [1, change.item.map_or(0, |item| item.bytes())];
            for ((ahead, ahead_max), len) in ahead.iter_mut().zip(PREFETCH_ITEMS).zip(lens) {
                *ahead = ahead.saturating_sub(1);
                while let Some(place) = cursor.peek(*ahead).filter(|_| *ahead < ahead_max) {
                    let rest = self.segments.rest(place);
                    prefetch(&rest[..len.min(rest.len())]);
                    *ahead += 1;
                }
            }
            Some(change)
        });
        // A damaged item has no key to end on, and must be reported.
        changes.take_while(|change| change.item.is_none_or(|item| span.contains(item.key)))
    }

    pub fn cleared(&self) -> impl Iterator<Item = Span> {
        self.cleared.iter().map(|(start, stop)| Span { start: start.clone(), stop: stop.clone() })
    }

    /// The parts of a span, which is not empty, that are not cleared, in the order of a scan.
    pub fn uncleared(&self, span: &Span, reverse: bool) -> impl Iterator<Item = Span> {
        let first = self.cleared_before(&span.start).map_or(&span.start, |(start, _)| start);
        let bounds = (Included(&**first), span.stop.as_deref().map_or(Unbounded, Excluded));
        let (mut cleared, mut rest) = (self.cleared.range::<[u8], _>(bounds), Some(span.clone()));
        let parts = std::iter::from_fn(move || {
            let whole = rest.take()?;
            let Some((start, stop)) = (if reverse { cleared.next_back() } else { cleared.next() }) else {
                return Some(Some(whole));
            };
            let before = Some(whole.clip(&Span { start: Bytes::new(), stop: Some(start.clone()) }));
            let after = stop.clone().map(|start| whole.clip(&Span { start, stop: None }));
            let part;
            (part, rest) = if reverse { (after, before) } else { (before, after) };
            Some(part)
        });
        parts.flatten().filter(|part| !part.is_empty())
    }
}
