//! SIGKILL at random moments.

use std::os::unix::fs::FileExt;

use super::*;

fn edits_of(number: u64) -> Vec<Edit> {
    Random(number << 32).edits(1500)
}

/// Each write's note is its number, and a summary repeats the last.
fn numbers(notes: &[Vec<u8>]) -> Vec<u64> {
    notes.iter().map(|note| u64::from_le_bytes(note[..].try_into().unwrap())).collect()
}

fn write_until_killed(site: &Path) {
    let acknowledged = fs::File::options().write(true).open(site.join("acknowledged")).unwrap();
    let (mut shelf, notes) = room_in(site, TINY).open(ID).unwrap();
    let (first, started) = (numbers(&notes).last().unwrap_or(&0) + 1, Instant::now());
    for number in (first..).take_while(|_| started.elapsed().as_secs() < 60) {
        shelf.write(&edits_of(number), &number.to_le_bytes()).unwrap();
        acknowledged.write_all_at(&number.to_le_bytes(), 0).unwrap();
        if shelf.wants_summary() {
            shelf.summarize(&number.to_le_bytes()).unwrap();
        }
    }
}

#[test]
fn a_kill_loses_no_acknowledged_write_and_leaves_no_half_of_one() {
    if let Some(site) = as_child() {
        return write_until_killed(&site);
    }
    let mut random = Random(1);
    // Each new shelf gives kills another chance at the making of an engine's file.
    for engine in ENGINES.repeat(6) {
        let site = Site::new();
        drop(site.room(TINY).create(ID, engine).unwrap());
        fs::write(site.path("acknowledged"), [0; 8]).unwrap();
        let acknowledged = || numbers(&[fs::read(site.path("acknowledged")).unwrap()])[0];
        let (mut cells, mut done) = (Cells::new(), 0);
        for round in 0..10 {
            let mut child = site.child();
            if round % 4 == 3 {
                // This lands in the child's recovery too.
                thread::sleep(Duration::from_micros(random.below(6000)));
            } else {
                let goal = done + 1 + random.below(40);
                wait_until("the child has written", || {
                    assert_eq!(child.0.try_wait().unwrap(), None);
                    acknowledged() >= goal
                });
            }
            drop(child);
            if round % 4 == 2 {
                continue;
            }
            let (mut shelf, notes) = site.room(TINY).open(ID).unwrap();
            let (notes, context) = (numbers(&notes), format!("{engine:?}, round {round}"));
            assert!(notes.is_sorted_by(|a, b| a + 1 == *b), "{context}: {notes:?}");
            let last = *notes.last().unwrap();
            assert!(last >= acknowledged().max(done), "{context}: only {last} writes are left");
            (done + 1..=last).for_each(|number| apply(&mut cells, &edits_of(number)));
            assert_holds(&mut shelf, &cells, &context);
            done = last;
        }
        assert!(!site.files("spill", "").is_empty());
    }
}
