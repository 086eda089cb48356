//! The Rust API with real servers, pools and directories. Each store in a test is its own client, so one
//! process can play a whole group. Deaths of processes are tested in `tests/` at the root.

use std::{path::PathBuf, thread, time::Duration};

use millpond::{
    ArrayView, ArrayViewMut, DType, DrainMode, ErrorKind, Follow, Keep, Layout, OpenOptions, Store, Stream,
    StreamChange, Until, Writer,
    admin::{self, Settings},
};
use tempfile::TempDir;

struct Scene {
    folder: TempDir,
    memory: TempDir,
}

impl Scene {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), memory: TempDir::new_in("/dev/shm").unwrap() }
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("out")
    }

    fn options(&self) -> OpenOptions {
        OpenOptions::new()
            .set("memory_dir", self.memory.path().to_str().unwrap())
            .unwrap()
            .set("timeout", "30s")
            .unwrap()
    }

    fn settings(&self) -> Settings {
        Settings { memory_dir: Some(self.memory.path().to_owned()), ..Settings::default() }
    }

    fn open(&self) -> Store {
        self.options().open(self.path()).unwrap()
    }

    fn small(&self) -> Store {
        self.options().set("memory", "4M").unwrap().open(self.path()).unwrap()
    }

    fn group(&self, run: &str, size: u32) -> Vec<Stream> {
        let member = |rank| self.options().group("sim", rank, size).run(run).open(self.path()).unwrap();
        (0..size).map(|rank| member(rank).stream("heat").unwrap()).collect()
    }

    fn is_clean(&self) -> bool {
        self.memory.path().read_dir().unwrap().next().is_none()
    }
}

fn ramp(first: u64, len: u64) -> Vec<u64> {
    (first..first + len).collect()
}

fn write(stream: &Stream, number: u64, values: &[u64]) -> Writer {
    let writer = stream.write(number).unwrap();
    writer.append("x", &values.into()).unwrap();
    writer.commit().unwrap();
    writer
}

fn read(stream: &Stream, number: u64) -> Vec<u64> {
    stream.step(number).unwrap().variable("x").unwrap().to_vec().unwrap()
}

fn keeping(count: u64) -> StreamChange {
    StreamChange::default().keep(Keep::Highest(count))
}

#[test]
fn each_rank_of_a_large_group_resumes_with_its_own_rows() {
    let scene = Scene::new();
    let ranks = scene.group("a", 20);
    let start_of = |rank: u64| (0..rank).map(|before| before % 3).sum::<u64>();
    let own = |(stream, rank)| write(stream, 0, &ramp(start_of(rank), rank % 3));
    let writers: Vec<_> = ranks.iter().zip(0..).map(own).collect();
    writers[0].wait(Until::Committed, None).unwrap();
    for (stream, rank) in ranks.iter().zip(0..) {
        let x = stream.resume().unwrap().unwrap().variable("x").unwrap();
        for asked in [rank, 19 - rank] {
            assert_eq!(x.rows_of_rank(asked as u32).unwrap(), Some(start_of(asked)..start_of(asked + 1)));
        }
        assert_eq!(x.to_vec::<u64>().unwrap(), ramp(0, start_of(20)));
    }
}

#[test]
fn a_step_reads_the_same_from_the_buffer_and_the_directory() {
    let scene = Scene::new();
    let store = scene.open();
    assert!(!store.live());
    let heat = store.stream_with("heat", StreamChange::default().drain(DrainMode::Lazy)).unwrap();
    let writer = heat.write(7).unwrap();
    let (fill, values) = (9u64.to_le_bytes(), ramp(0, 4));
    let layout = Layout::new().shape(&[3, 3]).start(&[1, 1]).fill(&fill).dims(&["y", "x"]);
    writer.put("grid/T", &ArrayView::new(&values, &[2, 2]).unwrap(), layout).unwrap();
    writer.set_attr("time", 0.5.into()).unwrap();
    writer.commit().unwrap();
    writer.wait(Until::Committed, None).unwrap();

    let check = |stream: &Stream| {
        let step = stream.latest().unwrap().unwrap();
        assert_eq!((step.number(), step.attrs()["time"].as_f64()), (7, Some(0.5)));
        let grid = step.variable("grid/T").unwrap();
        assert_eq!(grid.to_vec::<u64>().unwrap(), [9, 9, 9, 9, 0, 1, 9, 2, 3]);
        let mut column = [0u64; 3];
        grid.read(&mut ArrayViewMut::new(&mut column, &[3, 1]).unwrap(), &[0, 2]).unwrap();
        assert_eq!(column, [9, 1, 3]);
    };
    check(&heat);
    assert!(store.live() && !scene.path().join("heat/7").exists());
    store.close().unwrap();
    assert!(scene.is_clean());
    check(&scene.options().read_only(true).open(scene.path()).unwrap().stream("heat").unwrap());
}

#[test]
fn the_last_close_leaves_no_server_behind() {
    let scene = Scene::new();
    for number in 0..30 {
        let store = scene.open();
        write(&store.stream("heat").unwrap(), number, &[number]);
        store.close().unwrap();
        assert!(scene.is_clean(), "after step {number}");
    }
}

#[test]
fn a_step_commits_from_all_ranks_or_none() {
    let scene = Scene::new();
    let ranks = scene.group("a", 3);
    let early: Vec<_> = (0..2).map(|rank| write(&ranks[rank], 0, &[rank as u64])).collect();
    let waiting = early[0].wait(Until::Committed, Some(Duration::from_millis(20))).unwrap_err();
    assert!(
        waiting.kind() == ErrorKind::Timeout && waiting.message().contains("waits for rank 2"),
        "{waiting}"
    );
    assert!(ranks[0].steps().unwrap().is_empty());
    write(&ranks[2], 0, &[2, 3]).wait(Until::Committed, None).unwrap();
    assert_eq!(read(&ranks[0], 0), [0, 1, 2, 3]);

    let doomed = write(&ranks[0], 1, &[0]);
    ranks[2].store().close().unwrap();
    let error = doomed.wait(Until::Committed, None).unwrap_err();
    assert!(error.kind() == ErrorKind::Aborted && error.message().contains("rank 2"), "{error}");
    assert_eq!((error.step(), ranks[1].steps().unwrap()), (Some(1), vec![0]));
}

#[test]
fn resume_fences_the_earlier_run() {
    let scene = Scene::new();
    let old = scene.group("old", 2);
    let kept: Vec<_> = old.iter().map(|rank| write(rank, 0, &[1])).collect();
    kept[0].wait(Until::Committed, None).unwrap();
    let undecided = write(&old[0], 1, &[1]);

    let new = scene.group("new", 1);
    assert_eq!(new[0].resume().unwrap().unwrap().number(), 0);
    for late in [undecided, write(&old[1], 1, &[1])] {
        assert_eq!(late.wait(Until::Committed, None).unwrap_err().kind(), ErrorKind::Aborted);
    }
    write(&new[0], 1, &[2]).wait(Until::Committed, None).unwrap();
    assert_eq!(read(&old[0], 1), [2]);
}

#[test]
fn a_read_only_resume_passes_over_a_step_that_lacks_a_rank() {
    let scene = Scene::new();
    let ranks = scene.group("a", 2);
    let whole: Vec<_> = ranks.iter().map(|rank| write(rank, 0, &[1])).collect();
    whole[0].wait(Until::Committed, None).unwrap();
    let partial = ranks[0].write_partial(1).unwrap();
    partial.commit().unwrap();
    ranks[1].store().abandon();
    partial.wait(Until::Committed, None).unwrap();

    let check = |live| {
        let store = scene.options().read_only(true).open(scene.path()).unwrap();
        let heat = store.stream("heat").unwrap();
        assert_eq!((store.live(), heat.latest().unwrap().unwrap().number()), (live, 1));
        assert_eq!(heat.resume().unwrap().unwrap().number(), 0);
        assert!(store.stream("none").unwrap().resume().unwrap().is_none());
    };
    check(true);
    ranks[0].store().close().unwrap();
    check(false);
}

#[test]
fn keep_and_rewind_reach_the_directory_and_spare_an_open_step() {
    let scene = Scene::new();
    let store = scene.open();
    let heat = store.stream_with("heat", keeping(2)).unwrap();
    write(&heat, 0, &[10]).wait(Until::Drained, None).unwrap();
    let open = heat.step(0).unwrap().variable("x").unwrap();
    (1..6).for_each(|number| drop(write(&heat, number, &[number])));
    store.drain().unwrap();
    assert_eq!((heat.steps().unwrap(), open.to_vec::<u64>().unwrap()), (vec![4, 5], vec![10]));
    assert_eq!(heat.write(3).err().unwrap().kind(), ErrorKind::Exists);
    drop(open);

    heat.rewind(Some(4)).unwrap();
    assert!(!scene.path().join("heat/5").exists());
    write(&heat, 5, &[55]);
    store.close().unwrap();
    assert_eq!((heat.steps().unwrap(), read(&heat, 5)), (vec![4, 5], vec![55]));
    assert!(!scene.path().join("heat/0").exists());
}

#[test]
fn a_step_larger_than_the_buffer_overflows() {
    let scene = Scene::new();
    let store = scene.small();
    let (heat, values) = (store.stream("heat").unwrap(), ramp(5, 3 << 20));
    write(&heat, 0, &values).wait(Until::Committed, None).unwrap();
    assert!(read(&heat, 0) == values);
    store.close().unwrap();
    assert!(read(&heat, 0) == values && scene.is_clean());
}

#[test]
fn reserved_and_late_arrays_commit_and_their_pages_come_back() {
    let scene = Scene::new();
    let store = scene.small();
    let heat = store.stream_with("heat", keeping(1)).unwrap();
    let late: &'static [u64] = ramp(0, 1 << 16).leak();
    for number in 0..40 {
        let writer = heat.write(number).unwrap();
        let reserved = writer.reserve("x", DType::UInt64, &[1 << 17], Layout::new()).unwrap();
        reserved.with_mut(|elements: &mut [u64]| elements.fill(number)).unwrap();
        writer.put_later("late", late.into(), Box::new(()), Layout::new()).unwrap();
        writer.commit().unwrap();
        assert!(reserved.with_mut(|_: &mut [u64]| ()).is_err());
        writer.wait(Until::Committed, None).unwrap();
        assert!(read(&heat, number) == vec![number; 1 << 17]);
    }
    assert!(heat.step(39).unwrap().variable("late").unwrap().to_vec::<u64>().unwrap() == late);
    let writer = heat.write(40).unwrap();
    assert_eq!(
        writer.reserve("x", DType::UInt8, &[5 << 20], Layout::new()).err().unwrap().kind(),
        ErrorKind::Full
    );
    writer.abort("too large").unwrap();
    store.close().unwrap();
}

#[test]
fn a_follower_that_starts_first_holds_back_keep() {
    let scene = Scene::new();
    let reader = scene.open();
    let follower =
        reader.stream("heat").unwrap().follow(&Follow::new().timeout(Duration::from_secs(30))).unwrap();
    assert!(scene.is_clean(), "a follower starts no server");
    let seen = thread::spawn(|| {
        follower
            .map(|step| step.unwrap().variable("x").unwrap().to_vec::<u64>().unwrap()[0])
            .collect::<Vec<_>>()
    });
    let store = scene.open();
    let heat = store.stream_with("heat", keeping(1)).unwrap();
    (0..50).for_each(|number| drop(write(&heat, number, &[number])));
    store.close().unwrap();
    assert_eq!(seen.join().unwrap(), ramp(0, 50));
}

#[test]
fn a_writer_takes_over_from_a_server_that_is_stopped() {
    let scene = Scene::new();
    let server = admin::Server::start(&scene.path(), &scene.settings(), None, 1, false).unwrap();
    let ranks = scene.group("a", 2);
    let half = write(&ranks[0], 0, &[1]);
    assert!(admin::stop(&scene.path(), &scene.settings()).unwrap());
    server.wait().unwrap();
    write(&ranks[1], 0, &[2]);
    half.wait(Until::Committed, None).unwrap();
    assert!(admin::status(&scene.path(), &scene.settings()).unwrap().servers[0].embedded);
    ranks.iter().for_each(|rank| rank.store().close().unwrap());
    assert!(read(&ranks[0], 0) == [1, 2] && scene.is_clean());
}
