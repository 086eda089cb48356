//! Stands in for the preloaded engine. Its log is a file, and its snapshot a place in that.

use std::{fs, io::Write, path::PathBuf, sync::Mutex};

use millpond::replay::Engine;

pub const STOPPED: i32 = 70;

pub struct Mock {
    life: u32,
    path: PathBuf,
    answers: Vec<Vec<u8>>,
    /// Of the next answer, and of the first after the start-up.
    places: Mutex<(usize, Option<usize>)>,
    /// The first life dies instead of logging the answer to this call.
    fatal: Option<String>,
}

pub fn die() -> ! {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    unreachable!()
}

impl Mock {
    pub fn new(path: PathBuf, life: u32, fatal: Option<String>) -> Self {
        let (bytes, mut answers) = (fs::read(&path).unwrap_or_default(), Vec::new());
        let mut rest = &bytes[..];
        while let Some((len, after)) = rest.split_first_chunk()
            && let Some((answer, after)) = after.split_at_checked(usize::from_le_bytes(*len))
        {
            answers.push(answer.to_vec());
            rest = after;
        }
        let file = fs::File::options().create(true).append(true).open(&path).unwrap();
        file.set_len((bytes.len() - rest.len()) as u64).unwrap();
        Self { life, path, answers, places: Mutex::default(), fatal }
    }

    fn kept(&self) -> usize {
        fs::read(self.path.with_extension("kept")).map_or(0, |bytes| place_in(&bytes))
    }
}

fn place_in(snapshot: &[u8]) -> usize {
    usize::from_le_bytes(*snapshot.first_chunk().unwrap())
}

impl Engine for Mock {
    fn life(&self) -> u32 {
        self.life
    }

    fn recall(&self) -> Option<Vec<u8>> {
        let (place, start_up_end) = &mut *self.places.lock().unwrap();
        assert!(
            start_up_end.is_none() || *place >= self.kept(),
            "the replay needs a part of the log that was trimmed"
        );
        *place += 1;
        self.answers.get(*place - 1).cloned()
    }

    fn answer(&self, answer: &[u8]) {
        if self.life == 1 && self.fatal.as_ref().is_some_and(|call| answer.starts_with(call.as_bytes())) {
            die();
        }
        let mut file = fs::File::options().append(true).open(&self.path).unwrap();
        file.write_all(&[&answer.len().to_le_bytes(), answer].concat()).unwrap();
    }

    fn stop(&self, message: &str) -> ! {
        fs::write(self.path.with_extension("stop"), message).unwrap();
        std::process::exit(STOPPED)
    }

    fn resuming(&self) {
        let (place, start_up_end) = &mut *self.places.lock().unwrap();
        assert_eq!(start_up_end.replace(*place), None);
    }

    fn snapshot(&self, out: &mut Vec<u8>) -> bool {
        out.extend(self.places.lock().unwrap().0.to_le_bytes());
        out.resize(out.len() + 300_000, 7);
        true
    }

    fn restore(&self, snapshot: &[u8]) {
        assert_eq!(snapshot[8..], [7; 300_000]);
        self.places.lock().unwrap().0 = place_in(snapshot);
    }

    fn keep(&self, snapshot: &[u8]) {
        assert!(place_in(snapshot) > self.kept());
        fs::write(self.path.with_extension("new"), &snapshot[..8]).unwrap();
        fs::rename(self.path.with_extension("new"), self.path.with_extension("kept")).unwrap();
    }
}
