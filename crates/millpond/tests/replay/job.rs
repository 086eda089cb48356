//! Servers and ranks as processes. Each runs this very test again, and there takes its part in [`Job::new`].

use std::{
    env, fs,
    io::Write,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use millpond::{
    OpenOptions, Result, Store,
    admin::{self, Attempt, Server, Settings},
};
use tempfile::TempDir;

use crate::engine::{self, Mock};

pub struct Job {
    pub size: u32,
    /// The call whose answer the first life of rank 0 does not get to log.
    pub fatal: Option<&'static str>,
    servers: Vec<Child>,
    /// Each with its life.
    ranks: Vec<(Child, u32)>,
    folder: TempDir,
}

/// What a rank's program is given.
pub struct Rank {
    pub rank: u32,
    pub size: u32,
    pub life: u32,
    folder: PathBuf,
}

fn settings(folder: &Path) -> Settings {
    let (mut settings, folder) = (Settings::default(), folder.to_str().unwrap());
    let timeout = fs::read_to_string(Path::new(folder).join("timeout")).unwrap_or("60s".to_owned());
    let all =
        [("memory_dir", folder), ("spill_dir", folder), ("failure_timeout", "2s"), ("timeout", &timeout)];
    all.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(90), "waited too long for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

impl Rank {
    pub fn open(&self) -> Result<Store> {
        self.options().group("job", self.rank, self.size).open(self.folder.join("out"))
    }

    pub fn open_alone(&self, name: &str) -> Result<Store> {
        self.options().open(self.folder.join(name))
    }

    fn options(&self) -> OpenOptions {
        OpenOptions::new().settings(&settings(&self.folder))
    }

    pub fn dies_if(&self, rank: u32, life: u32) {
        if (self.rank, self.life) == (rank, life) {
            engine::die()
        }
    }

    pub fn say(&self, line: impl std::fmt::Display) {
        let path = self.folder.join(format!("{}.said", self.rank));
        let mut file = fs::File::options().create(true).append(true).open(path).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn await_signal(&self, name: &str) {
        until(name, || self.folder.join(name).exists());
    }
}

impl Job {
    pub fn new(size: u32, program: impl FnOnce(&Rank) -> Result<()>) -> Self {
        let Ok(part) = env::var("PART") else {
            let (servers, ranks, folder) = (Vec::new(), Vec::new(), tempfile::tempdir().unwrap());
            return Self { size, fatal: None, servers, ranks, folder };
        };
        let folder = PathBuf::from(env::var("FOLDER").unwrap());
        let (kind, numbers) = part.split_once(' ').unwrap();
        let [index, number] = numbers.split(' ').map(|own| own.parse().unwrap()).collect::<Vec<u32>>()[..]
        else {
            panic!("{part:?} is no part")
        };
        if kind == "server" {
            let server =
                Server::start(&folder.join("out"), &settings(&folder), Some(index), number, false).unwrap();
            fs::write(folder.join(format!("server{index}")), "").unwrap();
            server.wait().unwrap();
        } else {
            let fatal = env::var("FATAL").ok().filter(|_| index == 0);
            millpond::replay::inject(Box::new(Mock::new(folder.join(format!("{index}.log")), number, fatal)));
            let size = env::var("SIZE").unwrap().parse().unwrap();
            program(&Rank { rank: index, size, life: number, folder }).unwrap();
        }
        std::process::exit(0)
    }

    fn spawn(&self, part: String) -> Child {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).stdout(Stdio::null());
        command
            .env("PART", part)
            .env("FOLDER", self.folder.path())
            .envs(self.fatal.map(|call| ("FATAL", call)));
        command.env("SIZE", self.size.to_string()).spawn().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn serve(&mut self, count: u32) {
        for slot in 0..count {
            self.servers.push(self.spawn(format!("server {slot} {count}")));
            until("a server", || self.path(&format!("server{slot}")).exists());
        }
        until("steady servers", || self.status().servers.iter().any(|server| server.steady));
    }

    pub fn status(&self) -> admin::Status {
        admin::status(&self.path("out"), &settings(self.folder.path())).unwrap()
    }

    pub fn start(&mut self) {
        self.ranks = (0..self.size).map(|rank| (self.spawn(format!("rank {rank} 1")), 1)).collect();
    }

    pub fn wait(&mut self, rank: u32) -> ExitStatus {
        let child = &mut self.ranks[rank as usize].0;
        until("a rank's end", || child.try_wait().unwrap().is_some());
        child.wait().unwrap()
    }

    pub fn kill(&mut self, rank: u32) {
        self.ranks[rank as usize].0.kill().unwrap();
    }

    /// Waits for its death first.
    pub fn restart(&mut self, rank: u32) {
        assert_eq!(self.wait(rank).signal(), Some(9));
        let life = self.ranks[rank as usize].1 + 1;
        self.ranks[rank as usize] = (self.spawn(format!("rank {rank} {life}")), life);
    }

    /// Restarts the ranks that have been killed. True once all have ended well.
    pub fn supervise(&mut self) -> bool {
        let size = self.size;
        let mut has_ended = |rank: u32| match self.ranks[rank as usize].0.try_wait().unwrap() {
            Some(status) if status.signal() == Some(9) => {
                self.restart(rank);
                false
            }
            Some(status) => {
                assert!(status.success(), "rank {rank} ended with {status}: {}", self.stop_message(rank));
                true
            }
            None => false,
        };
        (0..size).filter(|&rank| !has_ended(rank)).count() == 0
    }

    pub fn kill_often(&mut self) {
        for kill in 0..30u32 {
            thread::sleep(Duration::from_millis(u64::from(kill * 37 % 61)));
            self.supervise();
            self.kill(kill * 7 % self.size);
        }
    }

    /// Its server dies, and its folders go.
    pub fn lose_node(&mut self, slot: usize) {
        let own = self.status().servers.into_iter().find(|own| own.pid == self.servers[slot].id()).unwrap();
        self.servers[slot].kill().unwrap();
        self.servers[slot].wait().unwrap();
        own.paths.iter().for_each(|path| drop(fs::remove_dir_all(path)));
    }

    pub fn end(&self) {
        self.end_run(Some(0));
    }

    pub fn end_run(&self, job: Option<u64>) {
        admin::attempt(&self.path("out"), &settings(self.folder.path()), Attempt::Over, job).unwrap();
    }

    pub fn finish(&mut self) {
        until("the job's end", || self.supervise());
        self.end();
    }

    pub fn signal(&self, name: &str) {
        fs::write(self.path(name), "").unwrap();
    }

    pub fn said(&self, rank: u32) -> Vec<String> {
        let text = fs::read_to_string(self.path(&format!("{rank}.said"))).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }

    pub fn stop_message(&self, rank: u32) -> String {
        fs::read_to_string(self.path(&format!("{rank}.stop"))).unwrap_or_default()
    }

    pub fn open(&self) -> Store {
        OpenOptions::new().settings(&settings(self.folder.path())).open(self.path("out")).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for child in self.ranks.iter_mut().map(|rank| &mut rank.0).chain(&mut self.servers) {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
