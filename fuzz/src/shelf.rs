//! A table on a node: its head, and a segment with its frames.

use std::{fs, sync::LazyLock};

use millpond_log::crc32c;
use millpond_model::cells::{Bytes, Edit, Shelf, Span, View};
use millpond_table::shelf::Room;

use crate::{MARK, Samples, find, mend_frames, parts, sample_log, scratch};

const TOKEN_AT: usize = 24;
const ITEM_HEADER_BYTES: usize = 9;

/// Without its checksum.
static HEAD: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let head = fs::read(find(&sample_log(), ".head")).unwrap();
    head[..head.len() - 4].to_vec()
});

/// The input is a head, a segment's frames, or the bodies of those.
pub fn feed(choice: u8, bytes: &[u8]) -> Option<()> {
    let framed = |body: &&[u8]| [&[0; 4], &(body.len() as u32).to_le_bytes(), *body].concat();
    let (head, mut frames) = match choice % 3 {
        0 => (bytes, Vec::new()),
        1 => (&HEAD[..], bytes.to_vec()),
        _ => (&HEAD[..], parts(bytes).iter().flat_map(framed).collect()),
    };
    mend_frames(&mut frames, if choice < 128 { mend_items } else { |_| {} });
    let filled = (frames.len() as u64).to_le_bytes();
    let sum = crc32c(&[&HEAD[TOKEN_AT..][..8], &[0; 8], &filled].concat()).to_le_bytes();

    let folder = scratch("shelf");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("table-1.head"), [head, &crc32c(head).to_le_bytes()].concat()).unwrap();
    fs::write(folder.join("table-1.0.log"), [&filled[..4], &sum, &frames, &[0; 64]].concat()).unwrap();
    let room = Room::new(folder.clone(), move || Ok(folder.clone()), 64 << 20);

    let (mut shelf, _) = room.open(1).ok()?;
    let cells = cells_of(&mut shelf)?;
    shelf.write(&[Edit::Put(Bytes::new(), Bytes::new())], b"note").ok()?;
    shelf.summarize(b"summary").ok()?;
    drop(shelf);
    let (mut shelf, notes) = room.open(1).unwrap();
    assert_eq!(notes, [b"summary"]);
    let others = cells.iter().filter(|cell| !cell.0.is_empty());
    assert!(cells_of(&mut shelf).unwrap()[1..].iter().eq(others));
    Some(())
}

/// Both directions and `get` must agree.
pub fn cells_of(view: &mut impl View) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let [mut up, mut down] = [Vec::new(), Vec::new()];
    for (cells, reverse) in [(&mut up, false), (&mut down, true)] {
        let mut keep = |key: &[u8], value: &[u8]| {
            cells.push((key.to_vec(), value.to_vec()));
            true
        };
        view.scan(&Span::default(), reverse, &mut keep).ok()?;
    }
    assert!(up.is_sorted_by(|a, b| a.0 < b.0) && up.iter().eq(down.iter().rev()));
    for (key, value) in &up {
        assert_eq!(view.get(key).ok()?.as_deref(), Some(&value[..]));
    }
    Some(up)
}

fn mend_items(mut items: &mut [u8]) {
    let len = |bytes: &[u8]| u32::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    while let Some((header, rest)) = items.split_at_mut_checked(ITEM_HEADER_BYTES)
        && let Some((key, rest)) = rest.split_at_mut_checked(len(&header[1..]))
        && let Some((value, rest)) = rest.split_at_mut_checked(len(&header[5..]))
        && let Some((sum, rest)) = rest.split_first_chunk_mut()
    {
        *sum = (crc32c(key).rotate_left(1) ^ crc32c(value)).to_le_bytes();
        items = rest;
    }
}

pub fn samples() -> Samples {
    let segment = fs::read(find(&sample_log(), ".0.log")).unwrap();
    let frames = segment[8..][..u32::from_le_bytes(*segment.first_chunk().unwrap()) as usize].to_vec();
    // Enough keys to split a node of the tree, and then an item of each kind.
    let item = |kind: u8, key: u8| vec![kind, 1, 0, 0, 0, 1, 0, 0, 0, key, key + 9, 0, 0, 0, 0];
    let puts = (0..150).flat_map(|key| item(1, key)).collect();
    let bodies: Vec<_> = [puts].into_iter().chain((2..=6).map(|kind| item(kind, 30 * kind))).collect();
    vec![(0, HEAD.clone()), (1, frames), (2, bodies.join(MARK))]
}
