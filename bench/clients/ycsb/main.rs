//! The YCSB workloads on one database: `ycsb millpond DIR`, `redis ADDRESS`, `cassandra ADDRESS` or `rocksdb DIR`.
//!
//! It reads one command from each line, and answers with one number, which is a rate unless it says otherwise:
//!
//! - `load RECORDS THREADS`
//! - `run WORKLOAD uniform|zipfian THREADS SECONDS`
//! - `bulk-put RECORDS`, `bulk-get RECORDS`: one call each, on a table of their own, for Millpond alone
//! - `share SERVERS`: the largest server's part of Millpond's records, over the mean

mod cassandra;
mod pond;
mod redis;
mod rocksdb;
mod workload;

use std::{
    io::BufRead,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use workload::{Records, Workload};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// One thread's way to a database. Each call returns when the database has answered.
trait Session: Send {
    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>>;
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;
    /// Of a key that is new.
    fn insert(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.put(key, value)
    }
    /// The values of at most `limit` records from this one on.
    fn scan(&mut self, key: &str, limit: u32, visit: &mut dyn FnMut(&[u8])) -> Result<()>;
}

type Connect = Box<dyn Fn() -> Result<Box<dyn Session>>>;

/// The sum of what the threads return, for each second.
fn rate(
    connect: &Connect,
    threads: u64,
    work: impl Fn(&mut dyn Session) -> Result<u64> + Sync,
) -> Result<f64> {
    let mut sessions = (0..threads).map(|_| connect()).collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    let done = std::thread::scope(|scope| {
        let threads: Vec<_> =
            sessions.iter_mut().map(|session| scope.spawn(|| work(&mut **session))).collect();
        threads.into_iter().map(|thread| thread.join().expect("it has not panicked")).sum::<Result<u64>>()
    })?;
    Ok(done as f64 / began.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let [_, kind, place]: [String; 3] =
        std::env::args().collect::<Vec<_>>().try_into().map_err(|_| "give a kind and a place")?;
    let pond = (kind == "millpond").then(|| pond::Pond::open(&place)).transpose()?;
    let connect = match (&*kind, &pond) {
        (_, Some(pond)) => pond.connector(),
        ("redis", _) => redis::connector(place),
        ("cassandra", _) => cassandra::connector(place)?,
        ("rocksdb", _) => rocksdb::connector(&place)?,
        _ => return Err(format!("there is no database {kind:?}").into()),
    };
    let mut records = Records::new(0);
    for line in std::io::stdin().lock().lines() {
        let line = line?;
        let figure = match (&line.split(' ').collect::<Vec<_>>()[..], &pond) {
            (["load", count, threads], _) => {
                let (count, next) = (count.parse()?, AtomicU64::new(0));
                records = Records::new(count);
                rate(&connect, threads.parse()?, |session| {
                    let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                        .take_while(|&number| number < count);
                    numbers
                        .map(|number| {
                            session.insert(&workload::key(number), &workload::value(number)).map(|()| 1)
                        })
                        .sum()
                })?
            }
            (["run", name, spread, threads, seconds], _) => {
                let (workload, time) =
                    (Workload::new(name, spread)?, Duration::from_secs_f64(seconds.parse()?));
                let rate = rate(&connect, threads.parse()?, |session| workload.run(session, &records, time))?;
                records = records.settled();
                rate
            }
            (["bulk-put", count], Some(pond)) => pond.put_many(count.parse()?)?,
            (["bulk-get", count], Some(pond)) => pond.get_many(count.parse()?)?,
            (["share", servers], Some(pond)) => pond.largest_share(servers.parse()?)?,
            _ => return Err(format!("there is no command {line:?}").into()),
        };
        println!("{figure}");
    }
    Ok(())
}
