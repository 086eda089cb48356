//! Times a drain beside a sequential write with fsync: `drain_speed FOLDER [MIB]`.

use std::{error::Error, fs, io::Write, sync::Arc, time::Instant};

use millpond_archive::{Directory, Disk, StepSource};
use millpond_model::{
    Attrs, BufferId, DType, Region, Serial, ServerId, StepKey, StepMeta, StoreId, VariableMeta,
};
use millpond_protocol::journal::{Card, Change, Contact, Reign};

/// One array: the first `len` bytes of `data`.
struct Bytes<'a> {
    data: &'a [u8],
    len: u64,
}

impl StepSource for Bytes<'_> {
    fn meta(&mut self, _: &StepKey) -> millpond_model::Result<Arc<StepMeta>> {
        let (shape, dims) = ([self.len][..].into(), vec!["x".into()]);
        let array =
            VariableMeta { name: "a".into(), dtype: DType::UInt8, shape, dims, fill: None, blocks: vec![] };
        Ok(Arc::new(StepMeta {
            ranks: 1,
            attrs: Attrs::new(),
            variables: vec![array],
            missing: Default::default(),
            original: None,
        }))
    }

    fn read(&mut self, _: &StepKey, _: usize, region: &Region, out: &mut [u8]) -> millpond_model::Result<()> {
        out.copy_from_slice(&self.data[region.start[0] as usize..][..out.len()]);
        Ok(())
    }
}

fn key(number: u64) -> StepKey {
    StepKey { stream: "s".into(), number, serial: Serial { epoch: 1, count: number } }
}

fn timed(what: &str, work: impl FnOnce() -> Result<(), Box<dyn Error>>) -> Result<(), Box<dyn Error>> {
    let start = Instant::now();
    work()?;
    print!("{what} {:.0} ms   ", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let folder = tempfile::tempdir_in(args.next().ok_or("usage: drain_speed FOLDER [MIB]")?)?;
    let len = args.next().map_or(Ok(512), |mib| mib.parse::<u64>())? << 20;
    let data: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
    let mut back = vec![1; data.len()];

    let directory = Directory::create(Disk, &std::path::absolute(folder.path())?, StoreId(1))?;
    let card = Card {
        buffer: BufferId(1),
        server: ServerId(1),
        node: "n01".into(),
        slot: 0,
        host: "n01".into(),
        pid: 1,
        uid: 0,
        path_hash: 0,
        folder: "/dev/shm/x".into(),
        address: None,
        embedded: true,
        standby: false,
    };
    let contact = Contact { epoch: 1, reign: Reign::default(), card };
    let mut epoch = directory.begin_epoch(&contact)?.ok_or("another server won the epoch")?;
    let publish = |number| Change::Publish { step: key(number), bytes: 0, partial: false, prepared: false };
    let retract = |number| Change::Retract { step: key(number), damaged: false };
    let (mut large, mut tiny) = (Bytes { data: &data, len }, Bytes { data: &data, len: 64 });

    for _ in 0..5 {
        let plain = folder.path().join("plain");
        timed("plain", || {
            let mut file = fs::File::create(&plain)?;
            file.write_all(&data)?;
            Ok(file.sync_all()?)
        })?;
        fs::remove_file(plain)?;
        timed("drain", || Ok(epoch.commit(&[publish(0)], &mut large)?))?;
        timed("read", || {
            let mut sink = |at: u64, bytes: &[u8]| back[at as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(directory.open_step(&key(0))?.read(0, &Region::whole(&[len]), &mut sink)?)
        })?;
        assert!(back == data);
        timed("delete", || Ok(epoch.commit(&[retract(0)], &mut large)?))?;
        println!();
    }
    timed("1000 tiny steps in a record", || {
        Ok(epoch.commit(&Vec::from_iter((0..1000).map(publish)), &mut tiny)?)
    })?;
    timed("1000 in a record each", || {
        Ok((0..1000).try_for_each(|n| epoch.commit(&[publish(1000 + n), retract(n)], &mut tiny))?)
    })?;
    println!();
    Ok(epoch.end()?)
}
