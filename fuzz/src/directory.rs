//! The directory's JSON: the format, the journal, a step's manifest, a server's card and an epoch's contact.

use std::{fs, path::PathBuf, sync::LazyLock};

use millpond_archive::{Depth, Directory, Disk};
use millpond_log::crc32c;
use millpond_model::{Region, StepKey};

use crate::{Samples, find, messages::look_at, scratch};

const BODY: &[u8] = br#""body":"#;

/// With their contents. All but the first have an envelope.
static FILES: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let own = |name: &str| scratch("out/.millpond").join(name);
    let others =
        [own("format"), scratch("out/heat/1/.millpond"), own("epochs/1/contact"), find(&own("servers"), "")];
    let paths = others.into_iter().chain((1..=5).map(|number| own(&format!("journal/{number}"))));
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
});

pub fn feed(choice: u8, bytes: &[u8]) -> Option<()> {
    let number = usize::from(choice) % FILES.len();
    let (path, original) = &FILES[number];
    let envelope = format!(r#"{{"version":1,"crc32c":{},"#, crc32c(&[b"1", bytes.trim_ascii()].concat()));
    let sealed = [envelope.as_bytes(), BODY, bytes, b"}"].concat();
    fs::write(path, if number == 0 || choice >= 240 { bytes } else { &sealed }).unwrap();
    let outcome = read_all();
    fs::write(path, original).unwrap();
    outcome
}

fn read_all() -> Option<()> {
    let directory = Directory::open(Disk, &scratch("out")).ok()??;
    directory.cards().ok()?.first()?.name();
    directory.newest_epoch().ok()??.contact?.card.name();
    let journal = directory.journal().ok()?;
    journal.has_unfinished().ok()?;
    let contents = journal.contents();
    for table in contents.tables.values() {
        let kinds = table.schema.indexes.iter().map(|index| &index.key).chain([&table.schema.key]);
        kinds.for_each(|kind| _ = (kind.to_string(), kind.decode(&[0; 32])));
    }
    for (name, stream) in &contents.streams {
        for (&number, entry) in &stream.steps {
            read_step(&directory, &StepKey { stream: name.clone(), number, serial: entry.serial })?;
        }
    }
    Some(())
}

/// Both corners of each variable.
fn read_step(directory: &Directory, key: &StepKey) -> Option<()> {
    let step = directory.open_step(key).ok()?;
    look_at(step.meta());
    let errors = step.check(Depth::Contents);
    for (position, variable) in step.meta().variables.iter().enumerate() {
        let whole = Region::whole(&variable.shape);
        let first = whole.slabs(256).next().unwrap_or_else(|| whole.clone());
        let start: Vec<_> = whole.count.iter().zip(&first.count).map(|(len, count)| len - count).collect();
        for region in [Region::new(&start, &first.count), first] {
            let mut bytes = 0;
            step.read(position, &region, &mut |_, piece| bytes += piece.len()).ok()?;
            assert_eq!(bytes, region.elements() as usize * variable.dtype.size());
        }
    }
    errors.is_empty().then_some(())
}

pub fn samples() -> Samples {
    let body = |file: &[u8]| match file.windows(BODY.len()).position(|window| window == BODY) {
        Some(at) => file[at + BODY.len()..file.len() - "}\n".len()].to_vec(),
        None => file.to_vec(),
    };
    (0..).zip(&*FILES).map(|(choice, (_, file))| (choice, body(file))).collect()
}
