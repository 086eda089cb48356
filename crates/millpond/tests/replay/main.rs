//! Ranks that are started again when they die, as real processes over a mock of the engine.

mod engine;
mod job;

use std::{fs, time::Duration};

use job::{Job, Rank, until};
use millpond::{
    ArrayView, ArrayViewMut, Claim, DType, ErrorKind, Field, Follow, Keep, Layout, Put, Result, ScanOptions,
    Step, Stream, StreamChange, TableOptions, Until, Writer,
};

const ROWS: u64 = 50_000;

fn value(number: u64, rank: u32) -> u64 {
    1000 * number + u64::from(rank)
}

fn put_own(writer: &Writer, own: &Rank) -> Result<()> {
    let (rows, shape, start) = (
        vec![value(writer.number(), own.rank); ROWS as usize],
        [ROWS * u64::from(own.size)],
        [ROWS * u64::from(own.rank)],
    );
    writer.put("x", &ArrayView::from(&rows[..]), Layout::new().shape(&shape).start(&start))?;
    writer.append("p", &ArrayView::from(&rows[..own.rank as usize + 1]))
}

fn write(stream: &Stream, number: u64, own: &Rank) -> Result<Writer> {
    let writer = stream.write(number)?;
    put_own(&writer, own).and_then(|()| writer.commit()).map(|()| writer)
}

fn read(step: &Step, name: &str, start: u64, count: u64) -> Result<Vec<u64>> {
    let mut rows = vec![0; count as usize];
    step.variable(name)?.read(&mut ArrayViewMut::new(&mut rows, &[count])?, &[start]).map(|()| rows)
}

fn check(step: &Step, size: u32) {
    let rows = (0..size).flat_map(|rank| vec![value(step.number(), rank); ROWS as usize]);
    assert!(step.variable("x").unwrap().to_vec::<u64>().unwrap().into_iter().eq(rows));
}

fn check_all(job: &Job, name: &str, numbers: impl IntoIterator<Item = u64>) {
    let stream = job.open().stream(name).unwrap();
    assert_eq!(stream.steps().unwrap(), Vec::from_iter(numbers));
    stream.steps().unwrap().into_iter().for_each(|number| check(&stream.step(number).unwrap(), job.size));
}

/// As API.md has it. It says where each life resumes, and calls `after` at the end of each iteration.
fn solve(own: &Rank, steps: u64, after: impl Fn(u64, &Writer) -> Result<()>) -> Result<()> {
    let store = own.open()?;
    let heat = store.stream_with("heat", StreamChange::default().keep(Keep::Highest(1)))?;
    let (probes, last) = (store.stream("probes")?, heat.resume()?);
    if let Some(step) = &last {
        let (expected, rows) =
            (value(step.number(), own.rank), step.variable("p")?.region_of_rank(own.rank)?);
        assert_eq!(read(step, "x", ROWS * u64::from(own.rank), ROWS)?, vec![expected; ROWS as usize]);
        assert_eq!(read(step, "p", rows.start[0], rows.count[0])?, vec![expected; own.rank as usize + 1]);
    }
    let done = last.as_ref().map(Step::number);
    own.say(format_args!(
        "{done:?}{}",
        if last.is_some_and(|step| !step.missing().is_empty()) { " own" } else { "" }
    ));
    probes.rewind(done)?;
    for number in done.map_or(0, |done| done + 1)..steps {
        write(&probes, number, own)?;
        after(number, &write(&heat, number, own)?)?;
    }
    store.close()
}

#[test]
fn replayed_writes_take_effect_once() {
    let mut job = Job::new(2, |own| {
        let store = own.open()?;
        let (heat, notes) = (store.stream("heat")?, store.alone().stream(&format!("notes{}", own.rank))?);
        write(&heat, 0, own)?;
        heat.rewind(None)?;
        for number in 0..8 {
            notes.write(number)?.commit()?;
            let writer = heat.write(number)?;
            put_own(&writer, own)?;
            writer
                .reserve(&format!("r{}", own.rank), DType::UInt8, &[100], Layout::new())?
                .with_mut(|bytes| bytes.fill(1u8))?;
            (number == 2).then(|| own.dies_if(0, 1));
            if number == 3 && own.rank == 1 {
                writer.abort("as planned")?
            } else {
                writer.commit()?
            }
            (number == 5).then(|| own.dies_if(0, 2));
            assert_eq!(writer.wait(Until::Committed, None).is_ok(), number != 3);
        }
        let pact = store.transaction(Some("last"))?;
        put_own(&pact.write(&heat, 8)?, own)?;
        pact.commit()?;
        own.dies_if(0, 3);
        heat.finish()?;
        own.dies_if(1, 1);
        store.close()
    });
    job.serve(1);
    job.start();
    job.restart(0);
    let store = job.open();
    let follower = store.stream("heat").unwrap().follow(&Follow::new()).unwrap();
    job.finish();
    let numbers: Vec<_> = follower.map(|step| step.unwrap().number()).collect();
    assert_eq!(numbers, [0, 1, 2, 4, 5, 6, 7, 8]);
    check_all(&job, "heat", numbers);
    assert_eq!(store.stream("notes0").unwrap().steps().unwrap(), Vec::from_iter(0..8));
}

#[test]
fn a_call_without_an_answer_is_made_again() {
    for call in ["open()", "resume()", "rewind(-1)", "write(2)", "commit() of step 1 of \"heat\"", "close()"]
    {
        let mut job = Job::new(2, |own| solve(own, 4, |_, _| Ok(())));
        job.fatal = Some(call);
        job.serve(1);
        job.start();
        job.restart(0);
        job.finish();
        check_all(&job, "heat", [3]);
        check_all(&job, "probes", 0..4);
    }
}

/// Rank 0 stays at step 1 until it is told to go, and the last rank runs ahead to step 5.
fn run_ahead(own: &Rank) -> Result<()> {
    solve(own, 8, |number, writer| {
        match (own.rank == own.size - 1, number) {
            (false, 1) => own.await_signal("go"),
            (true, 1) => writer.wait(Until::Committed, None)?,
            (true, 5) if own.life == 1 => {
                own.say("ahead");
                own.await_signal("never");
            }
            _ => {}
        }
        Ok(())
    })
}

fn await_ahead(job: &Job) {
    until("a rank that is ahead", || job.said(job.size - 1).len() == 2);
    until("the copies of its records", || job.status().servers.iter().any(|server| server.steady));
}

#[test]
fn a_rank_resumes_its_own_part_ahead_of_the_others() {
    let mut job = Job::new(2, run_ahead);
    job.serve(2);
    job.start();
    await_ahead(&job);
    job.kill(1);
    job.restart(1);
    until("the restarted rank", || job.said(1).len() == 3);
    assert_eq!(job.said(1)[2], "Some(5) own");
    assert!(job.path("1.kept").exists());
    job.signal("go");
    job.finish();
    check_all(&job, "heat", [7]);
    check_all(&job, "probes", 0..8);
}

#[test]
fn a_rank_that_is_lost_with_its_node_goes_on_elsewhere() {
    // Server 0 is the root, which takes the rank's votes with it.
    for size in [2, 4] {
        let mut job = Job::new(size, run_ahead);
        job.serve(3);
        job.start();
        await_ahead(&job);
        job.kill(size - 1);
        job.lose_node((size as usize - 1) % 3);
        job.restart(size - 1);
        until("the restarted rank", || job.said(size - 1).len() == 3);
        assert!(["Some(1)", "Some(5) own"].contains(&job.said(size - 1)[2].as_str()));
        job.signal("go");
        job.finish();
        check_all(&job, "heat", [7]);
        check_all(&job, "probes", 0..8);
    }
}

#[test]
fn a_read_beyond_the_own_part_waits_for_the_others() {
    let mut job = Job::new(2, |own| {
        let store = own.open()?;
        let heat = store.stream("heat")?;
        if let Some(step) = heat.resume()? {
            assert_eq!(read(&step, "p", 0, 1).unwrap_err().kind(), ErrorKind::Invalid);
            own.say("reading");
            assert_eq!(read(&step, "x", ROWS - 1, 2)?, [0, 1]);
            return store.close();
        }
        own.await_signal(if own.rank == 0 { "go" } else { "out" });
        write(&heat, 0, own)?;
        own.dies_if(1, 1);
        store.close()
    });
    job.serve(1);
    job.start();
    job.restart(1);
    until("the restarted rank", || !job.said(1).is_empty());
    job.signal("go");
    job.finish();
}

#[test]
fn checkpoints_outlast_a_close_and_not_the_job() {
    let mut job = Job::new(2, |own| {
        solve(own, 4, |_, writer| writer.wait(Until::Drained, None))?;
        if (own.rank, own.life) == (0, 1) {
            own.await_signal("die");
        }
        own.dies_if(0, 1);
        Ok(())
    });
    job.serve(1);
    job.start();
    assert!(job.wait(1).success());
    job.signal("die");
    job.finish();
    assert_eq!(job.said(0), ["None", "Some(3)"]);
    let store = job.open();
    assert_eq!(store.streams().unwrap(), ["heat", "probes"]);
    // What stays is the highest step of each stream.
    until("the snapshots' end", || job.status().servers[0].memory_used < 2 * 2 * 8 * ROWS + 300_000);
    assert_eq!(fs::read_dir(job.path("out/heat")).unwrap().count(), 2);
}

#[test]
fn kills_at_any_moment_change_nothing() {
    let mut job = Job::new(3, |own| {
        solve(own, 60, |number, writer| {
            std::thread::sleep(Duration::from_millis(5 + 3 * u64::from(own.rank)));
            if number % 7 == 0 { writer.wait(Until::Committed, None) } else { Ok(()) }
        })
    });
    job.serve(2);
    job.start();
    job.kill_often();
    job.finish();
    check_all(&job, "heat", [59]);
    check_all(&job, "probes", 0..60);
}

#[test]
fn the_jobs_end_or_the_timeout_ends_the_wait() {
    for timeout in [None, Some("1s")] {
        let mut job = Job::new(2, |own| {
            let heat = own.open()?.stream("heat")?;
            write(&heat, 0, own)?.wait(Until::Committed, None)?;
            own.dies_if(1, 1);
            let failed = write(&heat, 1, own)?.wait(Until::Committed, Some(Duration::from_secs(60)));
            own.say(failed.unwrap_err());
            Ok(())
        });
        timeout.iter().for_each(|timeout| fs::write(job.path("timeout"), timeout).unwrap());
        job.serve(1);
        let _ = fs::remove_file(job.path("timeout"));
        job.start();
        job.wait(1);
        if timeout.is_none() {
            let waits = |text: &String| text.contains("waits for rank 1 (to be started again)");
            until("the wait", || job.status().servers[0].pending.iter().any(waits));
            job.end();
        }
        assert!(job.wait(0).success());
        assert!(job.said(0)[0].contains("died before voting"));
        let follower = job.open().stream("heat").unwrap().follow(&Follow::new().after(0)).unwrap();
        assert_eq!(follower.next_step().err().map(|error| error.kind()), Some(ErrorKind::WriterLost));
        job.restart(1);
        assert_eq!(job.wait(1).code(), Some(engine::STOPPED));
        assert!(job.stop_message(1).contains("has given this rank up"));
    }
}

#[test]
fn the_end_of_another_run_on_the_store_gives_up_no_rank() {
    let mut job = Job::new(2, |own| {
        let heat = own.open()?.stream("heat")?;
        write(&heat, 0, own)?.wait(Until::Committed, None)?;
        own.dies_if(1, 1);
        write(&heat, 1, own)?.wait(Until::Committed, None).map(drop)
    });
    job.serve(1);
    job.start();
    job.wait(1);
    [None, Some(7)].into_iter().for_each(|other| job.end_run(other));
    job.finish();
    check_all(&job, "heat", 0..2);
}

#[test]
fn a_replay_gets_the_answers_of_the_first_life() {
    let mut job = Job::new(1, |own| {
        let store = own.open_alone("out")?;
        let (raw, heat) = (
            store.stream("raw")?,
            store.stream_with("heat", StreamChange::default().keep(Keep::Highest(1)))?,
        );
        let table = store
            .table_with("counts", &TableOptions::new().key(Field::Int64).unique_index("u", Field::Int64))?;
        let (follower, mut seen) = (heat.follow(&Follow::new())?, Vec::new());
        for number in 0..4 {
            write(&heat, number, own)?.wait(Until::Committed, None)?;
            write(&raw, number, own)?.wait(Until::Committed, None)?;
            let (count, pact) = (table.get(0)?, store.transaction(None)?);
            let next = [count.as_ref().map_or(1, |count| count[0] + 1)];
            table.put_with(0, &next, &Put::new().expect(count.as_deref()))?;
            table.put_with(number as i64 + 1, b"", &Put::new().index("u", number as i64))?;
            let claimed = pact.claim(&raw, &Claim::new())?.unwrap();
            let steps = [heat.latest()?.unwrap(), follower.next_step()?.unwrap(), claimed.clone()];
            let values = steps.iter().map(|step| read(step, "x", 7, 1)).collect::<Result<Vec<_>>>()?;
            pact.remove(&claimed)?;
            seen.push(format!(
                "{next:?} {values:?} {:?} {}",
                raw.steps()?,
                table.scan(&ScanOptions::new())?.count()
            ));
            (number == 2).then(|| own.dies_if(0, 1));
            pact.commit()?;
            pact.wait(Until::Committed, None)?;
        }
        own.say(seen.join(", "));
        own.dies_if(0, 2);
        store.close()
    });
    job.serve(1);
    job.start();
    job.finish();
    let each = (0..4).map(|n| format!("[{}] {:?} [{n}] {}", n + 1, [[value(n, 0)]; 3], n + 2));
    assert_eq!(job.said(0), vec![each.collect::<Vec<_>>().join(", "); 2]);
    assert_eq!(job.open().table("counts").unwrap().get(0).unwrap().unwrap()[..], [4]);
}

#[test]
fn a_table_write_that_a_death_interrupts_takes_effect_once() {
    let mut job = Job::new(3, |own| {
        let store = own.open()?;
        let table = store.table_with("counts", &TableOptions::new().key(Field::Int64))?;
        for _ in 0..400 {
            loop {
                let count = table.get(0)?;
                let next =
                    count.as_ref().map_or(0, |count| u32::from_le_bytes(*count.first_chunk().unwrap())) + 1;
                std::thread::sleep(Duration::from_micros(200));
                match table.put_with(0, &next.to_le_bytes(), &Put::new().expect(count.as_deref())) {
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    put => break put?,
                }
            }
        }
        store.close()
    });
    job.serve(2);
    job.start();
    job.kill_often();
    job.finish();
    assert_eq!(job.open().table("counts").unwrap().get(0).unwrap().unwrap()[..], 1200u32.to_le_bytes());
}

#[test]
fn what_cannot_be_replayed_stops_the_job() {
    let cases = [
        ("file", "file(\"notes\")"),
        ("diverge", "has write(0) of \"a\" there"),
        ("thread", "a second thread"),
    ];
    for (case, words) in cases {
        let mut job = Job::new(1, |own| {
            let store = own.open()?;
            match fs::read_to_string(store.path().with_file_name("case")).unwrap().as_str() {
                "file" => store.file("notes", "w")?.close()?,
                "diverge" => store.stream(if own.life == 1 { "a" } else { "b" })?.write(0)?.commit()?,
                _ if own.life == 1 => {}
                _ => drop(std::thread::scope(|scope| scope.spawn(|| store.streams()).join())),
            }
            own.dies_if(0, 1);
            Ok(())
        });
        fs::write(job.path("case"), case).unwrap();
        job.serve(1);
        job.start();
        job.restart(0);
        assert_eq!(job.wait(0).code(), Some(engine::STOPPED));
        assert!(job.stop_message(0).contains(words), "{}", job.stop_message(0));
    }
}
