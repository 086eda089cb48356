//! Runs the rank's program until it has finished, and stays until the job has.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{OsStr, OsString},
    io::IsTerminal,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, Command, ExitStatus},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    time::{Duration, Instant},
};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use millpond_carrier::{
    Ask, Board, LIFE_VARIABLE, Line, Outlets, RANK_VARIABLE, Reply, SITE_VARIABLE, SUPERVISOR_VARIABLE, Stage,
};
use millpond_model::{Address, Error, Result};
use millpond_net::Listener;
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::FlockOperation,
    process::{Pid, Signal, kill_process_group},
};

use crate::{
    adoption,
    joining::is_identity,
    post::{FAILURE, Post, lock, locked, note},
    records::{Joined, Kept, Listening, ONLY},
    relay::Relay,
    together, warden,
};

const LOOK_PERIOD: Duration = Duration::from_millis(20);
/// For a rank that has finalized, or has been asked to stop, when the job ends.
const GRACE: Duration = Duration::from_secs(2);
/// In a row: deaths at one call, and deaths that got no further than an earlier life.
const DEATHS_AT_A_POINT_MAX: u32 = 4;
const DEATHS_IN_VAIN_MAX: u32 = 20;
/// The launcher's variables begin so, and a program's own, such as `HYDRO_MESH`, must not.
const LAUNCHERS: [&str; 10] =
    ["PMI_", "PMI2_", "PMIX_", "OMPI_", "PRTE", "HYD_", "HYDI_", "HYDRA_", "MPI_LOCAL", "SLURM_STEP"];

pub fn run(post: Arc<Post>) -> u8 {
    let (is_supervising, supervision) = mpsc::channel();
    let supervised = post
        .spawn("deadline", move |post| exit_once_removed(post, &supervision))
        .and_then(|()| Lives::begin(&post)?.run());
    supervised.unwrap_or_else(|error| post.fail_or_abandon(error));
    drop(is_supervising);
    let _ = lock(&post.presence, FlockOperation::Unlock);
    adoption::await_adopted();
    together::take_leave(&post);
    if !warden::is_attended(&post.site) {
        post.site.remove();
    }
    post.site.board.status().unwrap_or(FAILURE)
}

/// `run` removes the site's folder and then stops the store, for which any other thread may be waiting.
fn exit_once_removed(post: &Post, supervision: &mpsc::Receiver<()>) -> Result<()> {
    let lasts = |time| supervision.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
    while lasts(GRACE / 4) {
        if post.site.is_removed() && lasts(2 * GRACE) {
            post.site.remove();
            std::process::exit(if post.site.plan.is_alone() { FAILURE.into() } else { 0 });
        }
    }
    Ok(())
}

struct Lives<'a> {
    post: &'a Arc<Post>,
    relay: Arc<Relay>,
    signals: mpsc::Receiver<i32>,
    /// Where the last life died, and how many in a row did there.
    last_death: (u64, u32),
    deaths_in_vain: u32,
}

impl<'a> Lives<'a> {
    fn begin(post: &'a Arc<Post>) -> Result<Self> {
        let mut caught =
            signal_hook::iterator::Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2])
                .map_err(|cause| Error::io("cannot handle signals", cause))?;
        let (sender, signals) = mpsc::channel();
        post.spawn("signals", move |_| {
            let _ = caught.forever().try_for_each(|signal| sender.send(signal));
            Ok(())
        })?;
        let relay = Arc::new(Relay::new(post)?);
        let _ = std::fs::remove_file(post.site.socket(post.rank));
        let (listener, shared) = (Listener::bind(&post.site.socket(post.rank))?, relay.clone());
        post.spawn("listen", move |post| listen(post, &shared, &listener))?;
        let shared = relay.clone();
        post.spawn("output", move |post| shared.run(post))?;
        post.spawn("warden", warden::run)?;
        Ok(Self { post, relay, signals, last_death: (0, 0), deaths_in_vain: 0 })
    }

    fn run(&mut self) -> Result<()> {
        let (post, is_over) = (self.post, || self.post.site.board.status().is_some());
        if post.board.lives.load(Relaxed) > 0 && together::is_starting(post)? {
            post.end(FAILURE, Some(format!("rank {} was lost {}", post.rank, together::TOO_EARLY)));
        }
        while post.board.stage() < Stage::Finished && !is_over() {
            let status = self.live()?;
            let verdict = if is_over() { Verdict::Over } else { self.judge(status)? };
            self.relay.pass_on(post, !matches!(verdict, Verdict::Again))?;
            // A site that has been abandoned must not overwrite its successor's.
            if post.site.board.status() != Some(0) {
                post.store_tally()?;
            }
            match verdict {
                Verdict::Again => self.relay.go_to(post, [0; 2])?,
                Verdict::Finished(stage) => post.board.set_stage(stage),
                Verdict::Failed(status, why) => post.end(status, Some(format!("rank {} {why}", post.rank))),
                Verdict::Over => {}
            }
        }
        // Others may still replay from its log.
        let (asking, failing) = (post.clone(), post.clone());
        let locate = move |rank| locate(&asking, rank).ok().flatten();
        let _outlets =
            Outlets::start(post.site.clone(), post.rank, locate, move |error| failing.fail(error))?;
        while !is_over() {
            self.await_signal(None);
        }
        Ok(())
    }

    /// Passes it on to the program.
    fn await_signal(&self, program: Option<&Child>) {
        let Ok(signal) = self.signals.recv_timeout(LOOK_PERIOD) else { return };
        if let (Some(program), Some(signal)) = (program, Signal::from_named_raw(signal))
            && signal != Signal::CHILD
        {
            let _ = kill_process_group(Pid::from_child(program), signal);
        }
        if [SIGHUP, SIGINT, SIGTERM].contains(&signal) {
            self.post.end(128 + signal as u8, None);
        }
    }

    fn live(&self) -> Result<ExitStatus> {
        let (post, board) = (self.post, &self.post.board);
        board.furthest.fetch_max(board.tick.swap(0, Relaxed), Relaxed);
        board.born_nanos.store(Board::now_nanos(), Relaxed);
        board.set_stage(Stage::Starting);
        let life = board.lives.fetch_add(1, Relaxed) + 1;
        if life > 1 {
            post.store_tally()?;
        }
        let mut command = command(post, life);
        self.relay.connect(&mut command)?;
        let failed =
            |cause| Error::io(format_args!("cannot run {}", post.member.command[0].display()), cause);
        let mut program = command.spawn().map_err(failed)?;
        let (relay, stdin) = (self.relay.clone(), program.stdin.take().expect("it is piped"));
        post.spawn("input", move |post| relay.feed(post, stdin))?;
        let (group, mut ended) = (Pid::from_child(&program), None);
        while !has_exited(group) {
            self.await_signal(Some(&program));
            if post.site.board.status().is_some() {
                if ended.is_none() && board.stage() < Stage::Finalized && !together::may_be_connecting(post) {
                    let _ = kill_process_group(group, Signal::TERM);
                }
                if ended.get_or_insert_with(Instant::now).elapsed() > GRACE {
                    break;
                }
            }
        }
        // If the program is a script, the rank may have outlived it. The id stays the group's until the wait.
        let _ = kill_process_group(group, Signal::KILL);
        program.wait().map_err(failed)
    }

    fn judge(&mut self, status: ExitStatus) -> Result<Verdict> {
        let board = &self.post.board;
        // A shell tells so of a child that was killed.
        let by_script = status.code().filter(|code| (129..=192).contains(code)).map(|code| code - 128);
        let Some(signal) = status.signal().or(by_script) else {
            return Ok(match (status.code().unwrap_or_default() as u8, board.stage()) {
                (0, Stage::Starting) if board.furthest.load(Relaxed) == 0 => {
                    Verdict::Finished(Stage::Bypassed)
                }
                (0, Stage::Finalized) => Verdict::Finished(Stage::Finished),
                (0, _) => Verdict::Failed(FAILURE, "exited without MPI_Finalize".into()),
                (status, _) => Verdict::Failed(status, format!("exited with status {status}")),
            });
        };
        let tick = board.tick.load(Relaxed);
        self.last_death = (tick, if self.last_death.0 == tick { self.last_death.1 + 1 } else { 1 });
        self.deaths_in_vain = if tick > board.furthest.load(Relaxed) { 0 } else { self.deaths_in_vain + 1 };
        let status = 128 + signal as u8;
        Ok(if together::is_starting(self.post)? {
            Verdict::Failed(status, format!("died by signal {signal} {}", together::TOO_EARLY))
        } else if self.last_death.1 == DEATHS_AT_A_POINT_MAX {
            Verdict::Failed(
                status,
                format!("died {DEATHS_AT_A_POINT_MAX} times at the same point, by signal {signal}"),
            )
        } else if self.deaths_in_vain == DEATHS_IN_VAIN_MAX {
            Verdict::Failed(
                status,
                format!("died {DEATHS_IN_VAIN_MAX} times and got no further, by signal {signal}"),
            )
        } else {
            note(format_args!("rank {} died by signal {signal}; it starts again alone", self.post.rank));
            Verdict::Again
        })
    }
}

enum Verdict {
    Again,
    Finished(Stage),
    Failed(u8, String),
    Over,
}

fn has_exited(child: Pid) -> bool {
    use rustix::process::{WaitId, WaitIdOptions, waitid};
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::Pid(child), options), Ok(None) | Err(rustix::io::Errno::INTR))
}

fn command(post: &Post, life: u64) -> Command {
    let words = &post.member.command;
    let mut command = Command::new(&words[0]);
    command.arg0(&words[1]).args(&words[2..]).current_dir(&post.member.folder).process_group(0);
    let is_together = life == 1 && together::is_wanted(post);
    command.envs(is_together.then_some((together::VARIABLE, "1")));
    for (name, value) in env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))) {
        let is_launchers = LAUNCHERS.iter().any(|start| name.starts_with(start));
        if is_identity(&name) || is_launchers && !name.starts_with("OMPI_ALLOW_") {
            command.envs(is_together.then(|| (format!("{}_{name}", together::VARIABLE), value)));
            command.env_remove(name);
        }
    }
    let before = env::var_os("LD_PRELOAD");
    let mut preloads: Vec<OsString> = before.iter().flat_map(env::split_paths).map(Into::into).collect();
    // A call on a file that a replay skips must not reach the buffer.
    let buffer = preloads.iter().position(|it| it.as_encoded_bytes().ends_with(b"libmillpond_posix.so"));
    preloads.insert(buffer.unwrap_or(preloads.len()), post.job.layer.clone());
    command.envs(post.member.identity.iter().cloned()).env("LD_PRELOAD", preloads.join(OsStr::new(":")));
    command.env_remove(SUPERVISOR_VARIABLE).env(SITE_VARIABLE, post.site.path());
    command.env(RANK_VARIABLE, post.rank.to_string()).env(LIFE_VARIABLE, life.to_string());
    // What these keep in buffers of their own at a checkpoint would be lost with the process.
    command.env("PYTHONUNBUFFERED", "1").env("GFORTRAN_UNBUFFERED_PRECONNECTED", "y");
    // UCX else takes 0.4 s to load, for hooks that an MPI with no peers has no use for.
    command.env("UCX_MEM_EVENTS", env::var_os("UCX_MEM_EVENTS").unwrap_or("no".into()));
    // SAFETY: the closure makes one system call, which takes no pointer and is allowed after a fork.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

fn locate(post: &Post, rank: u32) -> Result<Option<Address>> {
    Ok(post.records.get((rank, 0))?.map(|Listening(address)| address))
}

fn listen(post: &Arc<Post>, relay: &Arc<Relay>, listener: &Listener) -> Result<()> {
    loop {
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
        while let Some(connection) = listener.accept()? {
            let relay = relay.clone();
            post.spawn("answer", move |post| {
                let _ = Line::new(connection).serve(|ask| answer(post, &relay, ask));
                Ok(())
            })?;
        }
    }
}

fn answer(post: &Post, relay: &Relay, ask: Ask) -> Result<Reply> {
    match ask {
        Ask::Start(address) => {
            post.board.set_stage(Stage::Initialized);
            address.map_or(Ok(()), |address| post.records.put((post.rank, 0), &Listening(address)))?;
            return Ok(Reply::Terminal(std::io::stdout().is_terminal()));
        }
        Ask::Joined => post.records.put(ONLY, &Joined)?,
        Ask::Stabilize => post.stabilize()?,
        Ask::Locate(rank) => return locate(post, rank).map(Reply::At),
        Ask::Printed => return relay.pass_on(post, true).map(Reply::Printed),
        Ask::GoTo(printed) => relay.go_to(post, printed)?,
        Ask::Keep { needs, unused_events } => {
            let (plan, old) = (&post.site.plan, post.records.get::<Kept>((post.rank, 0))?);
            let kept = Kept { generation: plan.generation, needs: Some(needs), unused_events };
            if old.as_ref().is_some_and(|old| old.generation > plan.generation)
                || !post.records.replace((post.rank, 0), old.as_ref(), &kept)?
            {
                return Err(post.taken_over());
            }
            if post.rank == plan.site && !plan.is_alone() {
                locked(&post.cutter).sweep(&post.site, &post.records)?;
            }
        }
        Ask::Needs(ranks) => {
            let mut needs = std::collections::BTreeMap::new();
            for rank in ranks {
                if let Some(Kept { needs: Some(all), .. }) = post.records.get((rank, 0))? {
                    needs.insert(rank, all.get(&post.rank).copied().unwrap_or_default());
                }
            }
            return Ok(Reply::Needs(needs));
        }
        Ask::Finish(counts) => {
            *locked(&post.counts) = counts;
            post.board.set_stage(Stage::Finalized);
        }
        Ask::Stop { status, message, counts } => {
            *locked(&post.counts) = counts;
            post.store_tally()?;
            post.end(status, Some(format!("rank {}: {message}", post.rank)));
        }
    }
    Ok(Reply::Done)
}
