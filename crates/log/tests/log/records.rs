use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
};

use millpond_log::{ArrayView, ArrayViewMut, Files, Pool, Records, crc32c, page_bytes};
use millpond_model::{CHECKSUM_SPAN_BYTES as SPAN, ErrorKind, Extent, Place, Result, StoredRecord, Tier};

use crate::{noise, seated};

pub fn put(pool: &Pool, offset: u64, bytes: &[u8]) -> StoredRecord {
    let extent = Extent { offset, len: bytes.len() as u64 };
    pool.grow(extent).unwrap();
    pool.write(extent, &ArrayView::from(bytes), 0);
    StoredRecord { place: Place::Memory { offset }, len: extent.len, checksums: pool.checksums(extent) }
}

/// Reads in both ways, which must agree.
fn read(records: &mut Records, record: &StoredRecord, from: u64, len: u64) -> Result<Vec<u8>> {
    let (mut copied, mut visited) = (vec![0u8; len as usize], Vec::new());
    let outcome = records.copy(record, from, len, &mut ArrayViewMut::from(&mut copied[..]), 0);
    assert_eq!(records.visit(record, from, len, &mut |bytes| visited.extend_from_slice(bytes)), outcome);
    outcome?;
    assert!(copied == visited);
    Ok(copied)
}

#[test]
fn the_checksum_is_crc32c() {
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
}

#[test]
fn any_range_reads_back_from_memory_and_from_each_tier() {
    let (dir, seat) = seated();
    let pool = Pool::create(&seat, 8 << 20).unwrap();
    let files = Files::new(seat.folder(), dir.path().join("overflow"), Some(dir.path().join("spill")));
    let data = noise(5 * SPAN as usize + 77);
    let (small, large) = (put(&pool, 0, b"small"), put(&pool, 64, &data));
    let [spilled, overflowed] = [Tier::Spill, Tier::Overflow].map(|tier| {
        files.write(&pool, tier, 3, std::slice::from_ref(&large)).unwrap();
        let offsets = files.write(&pool, tier, 3, &[small.clone(), large.clone()]).unwrap();
        assert_eq!(files.path(tier, 3).metadata().unwrap().mode() & 0o777, 0o600);
        StoredRecord { place: Place::File { tier, file: 3, offset: offsets[1] }, ..large.clone() }
    });
    let other_mapping = Pool::open(seat.folder()).unwrap();
    let mut records = Records::new(&other_mapping, &files);
    for (from, len) in
        [(0, large.len), (1, large.len - 2), (SPAN - 1, 2), (SPAN, SPAN), (9, 0), (5 * SPAN, 77)]
    {
        for record in [&large, &spilled, &overflowed] {
            assert!(read(&mut records, record, from, len).unwrap() == data[from as usize..][..len as usize]);
        }
    }
    assert_eq!(read(&mut records, &large, large.len, 1).unwrap_err().kind(), ErrorKind::Corrupt);
}

#[test]
fn damage_fails_exactly_the_reads_that_touch_its_span() {
    let (dir, seat) = seated();
    let (pool, overflow) = (Pool::create(&seat, 8 << 20).unwrap(), dir.path().join("overflow"));
    let files = Files::new(seat.folder(), overflow.clone(), None);
    let move_out = |file, record| files.write(&pool, Tier::Overflow, file, &[record]);
    let data = noise(6 * SPAN as usize);
    let record = put(&pool, 0, &data);
    move_out(0, record.clone()).unwrap();
    let flipped = [data[SPAN as usize + 100] ^ 1];
    put(&pool, SPAN + 100, &flipped);
    let file = fs::File::options().write(true).open(overflow.join("0")).unwrap();
    file.write_all_at(&flipped, SPAN + 100).unwrap();
    let moved =
        StoredRecord { place: Place::File { tier: Tier::Overflow, file: 0, offset: 0 }, ..record.clone() };
    let failure = |record, from, len| {
        read(&mut Records::new(&pool, &files), record, from, len).err().map(|error| error.kind())
    };
    for record in [&record, &moved] {
        for (from, len) in [(0, 6 * SPAN), (SPAN, SPAN), (2 * SPAN - 1, 1)] {
            assert_eq!(failure(record, from, len), Some(ErrorKind::Corrupt));
        }
        assert_eq!((failure(record, 0, SPAN), failure(record, 2 * SPAN, 4 * SPAN)), (None, None));
    }
    fs::write(overflow.join("0"), &data[..10]).unwrap();
    assert_eq!(failure(&moved, 0, 1), Some(ErrorKind::Corrupt));
    let outside = StoredRecord { place: Place::Memory { offset: 8 << 20 }, ..record.clone() };
    for unfit in [outside, record] {
        assert_eq!(move_out(1, unfit).unwrap_err().kind(), ErrorKind::Corrupt);
        assert!(!overflow.join("1").exists());
    }
}

#[test]
fn growing_warming_and_protecting_keep_the_contents() {
    let (_dir, seat) = seated();
    let server = Pool::create(&seat, 1 << 30).unwrap();
    let allocated = || seat.folder().path().join("pool").metadata().unwrap().blocks() * 512;
    let grown = Extent { offset: 0, len: Pool::GROWTH_BYTES };
    assert!(allocated() < grown.len);
    let record = put(&server, 0, &noise(grown.len as usize));
    server.grow(grown).unwrap();
    assert!((grown.len..2 * grown.len).contains(&allocated()));

    let client = Pool::open(seat.folder()).unwrap();
    let page = Extent { offset: page_bytes(), len: page_bytes() };
    // The kernel answers a write to a protected page with an error, where a store would be a fault.
    let is_writable = || {
        let zeros = fs::File::open("/dev/zero").unwrap();
        // SAFETY: the page is mapped, and nothing else uses it.
        let byte = unsafe { std::slice::from_raw_parts_mut(client.pointer(page).as_ptr(), 1) };
        rustix::io::read(zeros, byte).is_ok()
    };
    client.protect(page, false).unwrap();
    client.warm(grown);
    assert!(!is_writable());
    assert_eq!(client.checksums(grown), record.checksums);
    client.protect(page, true).unwrap();
    assert!(is_writable());
}
