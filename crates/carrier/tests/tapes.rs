//! A tape's ring and spill files, against a vector of bytes.

mod support;

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use millpond_carrier::{Reader, Track, Writer};
use millpond_model::ErrorKind;
use support::{Folder, RING_BYTES, Rng, folder, until};

const RING: usize = RING_BYTES as usize;

fn open(folder: &Folder) -> (Writer, Reader) {
    let tape = || folder.site.tape(0, Track::Messages).unwrap();
    (Writer::new(tape()), Reader::new(tape()))
}

fn tier(folder: &Folder, name: &str) -> PathBuf {
    folder.root.path().join(name).join("0.messages")
}

fn used_bytes(folder: &Folder, name: &str) -> u64 {
    tier(folder, name).metadata().map_or(0, |about| about.blocks() * 512)
}

#[test]
fn every_byte_can_be_read_from_the_ring_or_either_tier() {
    for seed in 0..4 {
        let (folder, mut rng) = (folder(|_| {}), Rng(seed));
        let ((mut writer, mut reader), mut model) = (open(&folder), Vec::new());
        while model.len() < 5 * RING {
            let count = rng.length(RING / 2) + 1;
            let bytes = rng.bytes(count);
            writer.append(&bytes).unwrap();
            model.extend(bytes);
            if rng.one_in(8) {
                writer = open(&folder).0;
            }
            let start = rng.within(0..model.len());
            let end = model.len().min(start + rng.length(2 * RING));
            assert!(reader.read_kept(start as u64..end as u64).unwrap() == model[start..end], "seed {seed}");
        }
        assert!(reader.read_kept(0..writer.written()).unwrap() == model, "seed {seed}");
        assert_eq!(tier(&folder, "spill").metadata().unwrap().len(), folder.site.plan.spill_bytes);
        assert!(tier(&folder, "overflow").exists());
    }
}

#[test]
fn a_reader_that_the_writer_laps_gets_the_right_bytes() {
    let (folder, is_done) = (folder(|_| {}), AtomicBool::new(false));
    let ((mut writer, mut reader), model) = (open(&folder), Rng(1).bytes(24 * RING));
    let (spiller, mut out) = (writer.spiller(), vec![0; 100_000]);
    thread::scope(|scope| {
        scope.spawn(|| {
            until(|| {
                spiller.work();
                is_done.load(Relaxed)
            })
        });
        scope.spawn(|| {
            model.chunks(7001).for_each(|chunk| writer.append(chunk).unwrap());
            is_done.store(true, Relaxed);
        });
        until(|| {
            // These are the bytes that the writer is about to cover.
            if let Some(offset) = reader.tape().written().checked_sub(RING_BYTES - RING_BYTES / 16) {
                assert!(reader.read(offset, &mut out).unwrap());
                assert!(model[offset as usize..].starts_with(&out), "at {offset}");
            }
            is_done.load(Relaxed)
        });
    });
    assert!(reader.read_kept(0..model.len() as u64).unwrap() == model);
}

#[test]
fn a_damaged_block_is_an_error_and_spoils_no_other() {
    let (folder, model) = (folder(|_| {}), Rng(2).bytes(4 * RING));
    let (mut writer, mut reader) = open(&folder);
    writer.append(&model).unwrap();
    for (name, offset) in [("spill", 70_000), ("overflow", RING + 70_000)] {
        let file = File::options().write(true).open(tier(&folder, name)).unwrap();
        file.write_all_at(&[!model[offset]], offset as u64).unwrap();
        for _ in 0..2 {
            let error = reader.read(offset as u64 + 9, &mut [0]).unwrap_err();
            assert!(error.kind() == ErrorKind::Corrupt && error.message().contains(name), "{error}");
        }
        let start = offset - 70_000;
        assert!(reader.read_kept(start as u64..start as u64 + 65_536).unwrap() == model[start..][..65_536]);
    }
}

#[test]
fn a_disk_that_refuses_passes_blocks_on_and_the_last_stops_the_writer() {
    let (folder, model) = (folder(|_| {}), Rng(3).bytes(3 * RING));
    let (mut writer, mut reader) = open(&folder);
    let blocked = ["spill", "overflow"].map(|name| folder.root.path().join(name));
    blocked.iter().for_each(|path| fs::write(path, "").unwrap());
    let error = writer.append(&model).unwrap_err();
    assert!(error.message().contains("cannot spill"), "{error}");

    fs::remove_file(&blocked[1]).unwrap();
    writer.append(&model[writer.written() as usize..]).unwrap();
    assert!(reader.read_kept(0..model.len() as u64).unwrap() == model);
}

#[test]
fn what_is_trimmed_is_neither_read_nor_kept() {
    let (folder, model) = (folder(|plan| plan.spill_bytes = u64::MAX), Rng(4).bytes(8 * RING));
    let (mut writer, mut reader) = open(&folder);
    writer.append(&model[..3 * RING]).unwrap();
    for chunk in model[3 * RING..].chunks(RING / 4) {
        writer.trim(1000..writer.written() - 77);
        writer.append(chunk).unwrap();
    }
    assert!(used_bytes(&folder, "spill") < RING_BYTES / 2);
    assert!(!reader.read(1000, &mut [0]).unwrap());
    let kept = [&model[..1000], &model[model.len() - RING / 4 - 77..]].concat();
    assert!(reader.read_kept(0..writer.written()).unwrap() == kept);

    let copy = support::folder(|_| {});
    let (mut copier, mut reader) = open(&copy);
    copier.append(&kept[..1000]).unwrap();
    copier.append_hole(writer.tape().hole().end).unwrap();
    copier.append(&kept[1000..]).unwrap();
    assert!(reader.read_kept(0..writer.written()).unwrap() == kept);
}

#[test]
fn a_writer_that_outlives_its_site_makes_no_folder_again() {
    let folder = folder(|_| {});
    let mut writer = open(&folder).0;
    folder.site.remove();
    assert!(writer.append(&vec![1; 2 * RING]).is_err());
    assert_eq!(fs::read_dir(folder.root.path()).unwrap().count(), 0);
}
