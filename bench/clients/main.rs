//! Some ranks of one group, each with a client of its own: `clients DIR FIRST COUNT SIZE BYTES`.
//!
//! It reads lines of `COMMAND NUMBER`, and answers each with three times: when it began, when its last call that
//! waits for nobody had returned, and when it was done.

mod streaming;

use std::{hint::black_box, io::BufRead, time::Duration};

use millpond::{
    ArrayView, ArrayViewMut, DrainMode, Keep, Layout, OpenOptions, Result, Service, Store, Stream,
    StreamChange, Transaction, Until, Writer,
};

const SERVICE: &str = "analysis";
const LONE_COMMITS: u64 = 200;

#[derive(Default)]
struct Clients {
    path: String,
    first: u32,
    count: u32,
    size: u32,
    /// What each rank writes, and as much warm memory for each to copy it to.
    array: Vec<u64>,
    copies: Vec<u64>,
    streams: Vec<Stream>,
    transactions: Vec<Transaction>,
    /// By address.
    services: Vec<Service>,
    streaming: streaming::Streaming,
}

fn now() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [first, count, size, bytes] = [2, 3, 4, 5].map(|at| arguments[at].parse().expect("it is a number"));
    let array = vec![1; bytes as usize / 8];
    let mut clients = Clients { path: arguments[1].clone(), first, count, size, array, ..Clients::default() };
    for line in std::io::stdin().lock().lines().map_while(|line| line.ok()) {
        let (command, number) = line.split_once(' ').expect("a command has a number");
        let began = now();
        let returned = clients.carry_out(command, number.parse().expect("it is a number"))?;
        let done = now();
        println!("{began:.9} {:.9} {done:.9}", returned.unwrap_or(done));
    }
    Ok(())
}

impl Clients {
    fn carry_out(&mut self, command: &str, number: u64) -> Result<Option<f64>> {
        match command {
            "open" => self.open()?,
            "warm-copy" => self.copies = self.array.repeat(self.count as usize),
            "memcpy" => self
                .copies
                .chunks_mut(self.array.len())
                .for_each(|to| black_box(to).copy_from_slice(&self.array)),
            "write" => return self.write(number).map(Some),
            "check" => self.check(number)?,
            "lone" => return self.write_alone(number, 50).map(Some),
            "lone-slowest" => return self.write_alone(number, 99).map(Some),
            "close" => self.streams.iter().try_for_each(|stream| stream.store().close())?,
            "begin" | "offer" | "vote" | "asked" | "emptied" | "outcome" | "stop" => {
                self.reconfigure(command, number)?
            }
            _ => return self.stream(command, number),
        }
        Ok(None)
    }

    fn open(&mut self) -> Result<()> {
        for rank in self.first..self.first + self.count {
            let options = if self.size > 1 {
                OpenOptions::new().group("bench", rank, self.size).run("0")
            } else {
                OpenOptions::new()
            };
            let change = StreamChange::default().keep(Keep::Highest(1)).drain(DrainMode::Lazy);
            self.streams.push(
                options.open(&self.path)?.stream_with(&format!("of-{}", 8 * self.array.len()), change)?,
            );
        }
        Ok(())
    }

    fn vote(&mut self, number: u64) -> Result<Vec<Writer>> {
        let (len, mut writers) = (self.array.len() as u64, Vec::new());
        for (stream, rank) in self.streams.iter().zip(u64::from(self.first)..) {
            self.array[0] = number << 32 | rank;
            let (writer, shape, start) = (stream.write(number)?, [len * u64::from(self.size)], [len * rank]);
            writer.put(
                "a",
                &ArrayView::new(&self.array, &[len])?,
                Layout::new().shape(&shape).start(&start),
            )?;
            writer.commit()?;
            writers.push(writer);
        }
        Ok(writers)
    }

    /// Returns when the last rank had voted.
    fn write(&mut self, number: u64) -> Result<f64> {
        let (writers, voted) = (self.vote(number)?, now());
        // The first to vote is the first to hear, so this order spares most of the waits.
        writers.iter().rev().try_for_each(|writer| writer.wait(Until::Committed, None)).map(|()| voted)
    }

    /// Its second time is as far from its first as this percentile of the steps takes from `write` to its outcome.
    fn write_alone(&mut self, round: u64, percentile: usize) -> Result<f64> {
        let (began, mut times) = (now(), Vec::new());
        for number in round * LONE_COMMITS..(round + 1) * LONE_COMMITS {
            let start = now();
            self.write(number)?;
            times.push(now() - start);
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check((round + 1) * LONE_COMMITS - 1)?;
        times.sort_by(f64::total_cmp);
        Ok(began + times[(times.len() * percentile).div_ceil(100) - 1])
    }

    /// Reads the first and the last block of this process's ranks back.
    fn check(&self, number: u64) -> Result<()> {
        let (variable, mut found) =
            (self.streams[0].step(number)?.variable("a")?, vec![0u64; self.array.len()]);
        for rank in [self.first, self.first + self.count - 1].map(u64::from) {
            let len = found.len() as u64;
            variable.read(&mut ArrayViewMut::new(&mut found, &[len])?, &[len * rank])?;
            assert!(
                found[0] == number << 32 | rank && found[1..] == self.array[1..],
                "the data came back wrong"
            );
        }
        Ok(())
    }

    /// One phase of the transaction that puts provider `number` in the place of the one before.
    fn reconfigure(&mut self, phase: &str, number: u64) -> Result<()> {
        let stores = self.streams.iter().map(Stream::store);
        let (new, old) = (number.to_string(), number.checked_sub(1).map(|old| old as usize));
        let old_service = old.and_then(|old| self.services.get(old));
        match phase {
            "begin" => {
                self.transactions =
                    stores.map(|store| store.transaction(Some("replace"))).collect::<Result<_>>()?;
                if self.first == 0 {
                    self.transactions[0].add_service(SERVICE, &new)?;
                    old.iter()
                        .try_for_each(|old| self.transactions[0].retire_service(SERVICE, &old.to_string()))?;
                }
            }
            "offer" => {
                let store = self.services.is_empty().then(|| Store::open(&self.path)).transpose()?;
                let service =
                    store.as_ref().unwrap_or_else(|| self.services[0].store()).service(SERVICE, &new)?;
                service.ready()?;
                self.services.push(service);
            }
            "vote" => self.transactions.iter().try_for_each(Transaction::commit)?,
            "asked" => {
                while old_service.map(Service::retiring).transpose()? == Some(false) {
                    std::thread::sleep(Duration::from_micros(200));
                }
            }
            "emptied" => old_service.iter().try_for_each(|old| old.emptied())?,
            "outcome" => {
                self.transactions.iter().rev().try_for_each(|own| own.wait(Until::Committed, None))?
            }
            "stop" => {
                assert_ne!(old_service.map(|old| old.wait_stop(None)).transpose()?, Some(false));
                assert_eq!(self.services[0].store().lookup(SERVICE)?, [new]);
            }
            other => unreachable!("{other:?} is no phase"),
        }
        Ok(())
    }
}
