//! Servers on other hosts: a launcher's process here, and a station there.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    path::PathBuf,
    process::{Child, Stdio},
    sync::mpsc,
    time::{Duration, Instant},
};

use millpond::{Error, Result, admin::settings::KNOWN};
use millpond_model::{bail, error};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{
    child::{self, Tie},
    node_of,
    plan::Plan,
    running,
    station::{Report, STAY},
    way::{self, Kind},
};
use crate::{
    args::{Target, variable},
    output,
    serve::spawn,
};

/// A host gets this many times `failure_timeout` to start the command.
const PATIENCE: u32 = 3;
const LOOK_PERIOD: Duration = Duration::from_millis(200);
/// For a launcher to end by itself, and again after SIGTERM.
const END_WAIT: Duration = Duration::from_secs(2);
const LAST_WORDS_MAX: usize = 12;
const NAMED_HOSTS_MAX: usize = 8;

pub struct Remote<'a> {
    store: &'a Target,
    this_command: &'a [OsString],
    /// A folder in the store that only this command can have made.
    witness: PathBuf,
    pub plan: Plan,
    links: Vec<Link>,
    /// What each host's servers call their node.
    nodes: BTreeMap<String, String>,
    lines: (mpsc::Sender<Line>, mpsc::Receiver<Line>),
}

/// A link's position, and what it printed or `None` at its end.
type Line = (usize, Option<String>);

/// One process of the launcher.
struct Link {
    /// It is waited for last, so that its id stays that of the launcher's process group.
    leader: Child,
    /// The newest from each host.
    reports: BTreeMap<String, Option<Report>>,
    last_words: Vec<String>,
    has_ended: bool,
}

impl<'a> Remote<'a> {
    pub fn new(store: &'a Target, plan: Plan, witness: PathBuf, this_command: &'a [OsString]) -> Self {
        Self {
            store,
            this_command,
            witness,
            plan,
            links: Vec::new(),
            nodes: BTreeMap::new(),
            lines: mpsc::channel(),
        }
    }

    pub fn is_used(&self) -> bool {
        !self.links.is_empty()
    }

    /// On all hosts or on none.
    pub fn start(&mut self) -> Result<()> {
        let started = self.launch(self.plan.serving.keys().cloned().collect(), true).and_then(|mut failures| {
            if failures.is_empty() {
                let (began, limit) = (Instant::now(), self.store.full_settings().failure_timeout());
                while !self.unreached().is_empty() && began.elapsed() < limit {
                    self.listen(LOOK_PERIOD);
                }
                let advice = "its server runs, and cannot be reached from here; set listen to a network that all hosts share";
                failures.extend(self.unreached().into_iter().map(|host| (host, advice.to_owned())));
            }
            let Some((_, why)) = failures.first() else { return Ok(()) };
            let hosts: Vec<_> = failures.iter().take(NAMED_HOSTS_MAX).map(|(host, _)| host.as_str()).collect();
            let more = if failures.len() > hosts.len() { " and others" } else { "" };
            bail!(Unavailable, "cannot start a server on {}{more}: {why}", hosts.join(", "))
        });
        started.inspect_err(|_| _ = self.stop())
    }

    /// The hosts that should have a server, and have none that answers.
    pub fn unreached(&self) -> Vec<String> {
        let running = running(self.store);
        let reached: BTreeSet<_> = running.iter().map(node_of).collect();
        let is_reached = |host: &String| self.nodes.get(host).is_some_and(|node| reached.contains(&**node));
        self.plan.serving.keys().filter(|host| !is_reached(host)).cloned().collect()
    }

    /// Starts servers where they are missing. A host on which that fails is lost.
    pub fn mend(&mut self) -> Result<()> {
        let mut lost: Vec<_> = self
            .plan
            .taken_away()
            .into_iter()
            .map(|host| (host, "Slurm has taken it from the job".into()))
            .collect();
        let mut tried = BTreeSet::new();
        loop {
            for (host, why) in lost {
                output::note(format_args!("going on without {host}: {why}"));
                self.plan.lose(&host);
            }
            let missing: Vec<_> = if self.is_used() { self.unreached() } else { Vec::new() };
            let missing: Vec<_> = missing.into_iter().filter(|host| tried.insert(host.clone())).collect();
            if missing.is_empty() {
                return Ok(());
            }
            lost = self.launch(missing, false)?;
        }
    }

    /// Returns the hosts on which that failed, each with the reason.
    fn launch(&mut self, hosts: Vec<String>, together: bool) -> Result<Vec<(String, String)>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for host in hosts {
            let own = (!together || self.plan.way.kind != Kind::Srun).then(|| host.clone());
            groups.entry((self.plan.serving[&host], own)).or_default().push(host);
        }
        let first = self.links.len();
        groups.into_iter().try_for_each(|((count, _), hosts)| self.open_link(hosts, count))?;
        let (began, settings) = (Instant::now(), self.store.full_settings());
        let limits = (settings.failure_timeout() * PATIENCE, settings.timeout());
        loop {
            let waited = began.elapsed();
            let outcomes = self.links[first..].iter().flat_map(|link| {
                link.reports.iter().map(move |(host, report)| (host, link.outcome(report, waited, limits)))
            });
            let (mut failures, mut is_pending) = (Vec::new(), false);
            for (host, outcome) in outcomes {
                is_pending |= outcome.is_none();
                failures.extend(outcome.and_then(Result::err).map(|why| (host.clone(), why)));
            }
            if !is_pending || (together && !failures.is_empty()) {
                let failed =
                    self.links[first..].iter_mut().filter(|link| link.reports.values().all(Option::is_none));
                failed.for_each(|link| link.signal(Signal::TERM));
                return Ok(failures);
            }
            self.listen(LOOK_PERIOD);
        }
    }

    fn open_link(&mut self, hosts: Vec<String>, count: u32) -> Result<()> {
        let way = &self.plan.way;
        let failed = |cause| Error::io(format_args!("cannot run {}", way.name), cause);
        let mut command = way.command(&hosts, &self.station_command(count).map_err(failed)?);
        command.env_remove(variable("node")).stdin(Stdio::piped());
        let (leader, messages) = child::spawn(command, Tie::Orphan).map_err(failed)?;
        let (position, sender) = (self.links.len(), self.lines.0.clone());
        let reports = hosts.into_iter().map(|host| (host, None)).collect();
        self.links.push(Link { leader, reports, last_words: Vec::new(), has_ended: false });
        spawn(move || {
            for line in BufReader::new(messages).split(b'\n').map_while(io::Result::ok) {
                let line = String::from_utf8_lossy(&line).into_owned();
                if line.starts_with("millpond: ") {
                    output::relay(format!("{line}\n").as_bytes());
                } else {
                    let _ = sender.send((position, Some(line)));
                }
            }
            let _ = sender.send((position, None));
        })
    }

    /// It brings its settings along, since ssh passes on no variables. Each host has its own name for its node.
    fn station_command(&self, count: u32) -> io::Result<Vec<OsString>> {
        let mut variables: BTreeMap<_, _> = way::inherited_variables().collect();
        variables.insert(variable("listen"), "0.0.0.0".into());
        let inherited =
            KNOWN.iter().filter_map(|(name, _)| Some((variable(name), std::env::var_os(variable(name))?)));
        variables
            .extend(inherited.filter(|(_, value)| !value.is_empty()).chain(self.store.flags.variables()));
        variables.remove(&variable("node"));
        let assignments = variables
            .into_iter()
            .map(|(name, value)| [name.into(), value].join("=".as_ref() as &std::ffi::OsStr));
        // `env` would take a program with a `=` in its path for a variable.
        let shell = ["sh", "-c", "exec \"$@\"", "sh"].map(OsString::from);
        let order = ["serve", "--among", &count.to_string(), "--station"].map(OsString::from);
        let places = [self.witness.clone().into(), "--".into(), self.store.dir.canonicalize()?.into()];
        let program = shell.into_iter().chain(self.this_command.iter().cloned()).chain(order).chain(places);
        Ok(["env".into()].into_iter().chain(assignments).chain(program).collect())
    }

    fn listen(&mut self, limit: Duration) {
        let first = self.lines.1.recv_timeout(limit).ok();
        for (position, line) in first.into_iter().chain(self.lines.1.try_iter()) {
            let link = &mut self.links[position];
            let Some(line) = line else {
                link.has_ended = true;
                continue;
            };
            let Some((named, report)) = Report::parse(&line) else {
                if link.last_words.len() < LAST_WORDS_MAX && line.contains(char::is_alphanumeric) {
                    link.last_words.push(line.trim().to_owned());
                }
                continue;
            };
            let only = link.reports.keys().next().filter(|_| link.reports.len() == 1);
            let host = only.map_or(named, String::as_str).to_owned();
            if let Report::Ready(node) = &report {
                self.nodes.insert(host.clone(), node.clone());
            }
            link.reports.entry(host).and_modify(|newest| *newest = Some(report));
        }
    }

    /// Leaves the servers running until `millpond down`.
    pub fn detach(self) -> Result<()> {
        let told = self
            .links
            .into_iter()
            .filter_map(|link| link.leader.stdin)
            .map(|mut input| writeln!(input, "{STAY}"));
        // A station ends at once if its host had its servers already.
        let mut failures =
            told.filter_map(io::Result::err).filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe);
        failures
            .next()
            .map_or(Ok(()), |cause| Err(error!(Unavailable, "cannot leave the servers running: {cause}")))
    }

    /// Has them hand over or drain, and ends the launchers. False if a server has reported a failure.
    pub fn stop(&mut self) -> bool {
        self.links.iter_mut().for_each(|link| drop(link.leader.stdin.take()));
        let mut last_life = Instant::now();
        let patience = self.store.full_settings().failure_timeout() * PATIENCE;
        // A lost host will never report, and srun may wait for it for minutes.
        while last_life.elapsed() < patience && self.links.iter().any(|link| link.is_busy(&self.plan)) {
            self.listen(LOOK_PERIOD);
            if last_life.elapsed() > patience / 2
                && running(self.store).iter().any(|server| server.state == "stopping")
            {
                last_life = Instant::now();
            }
        }
        for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
            self.links.iter_mut().for_each(|link| signal.into_iter().for_each(|signal| link.signal(signal)));
            let began = Instant::now();
            while began.elapsed() < END_WAIT && !self.links.iter().all(|link| link.has_ended) {
                self.listen(LOOK_PERIOD);
            }
        }
        self.links.iter_mut().for_each(|link| _ = link.leader.wait());
        self.lines = mpsc::channel();
        let reports = self.links.drain(..).flat_map(|link| link.reports.into_values());
        reports.flatten().all(|report| report != Report::Failed)
    }
}

impl Link {
    /// `None` while the host may yet get ready. The limits are for beginning, and for that.
    fn outcome(
        &self,
        report: &Option<Report>,
        waited: Duration,
        limits: (Duration, Duration),
    ) -> Option<Result<(), String>> {
        let explained = |what: String| {
            Some(Err([what].into_iter().chain(self.last_words.clone()).collect::<Vec<_>>().join("\n    ")))
        };
        match report {
            Some(Report::Refused(why)) => Some(Err(why.clone())),
            Some(Report::Ready(_) | Report::Stopped | Report::Failed) => Some(Ok(())),
            _ if self.has_ended => explained("the launcher has failed".into()),
            None if waited > limits.0 => explained(format!("it has not answered in {:?}", limits.0)),
            _ if waited > limits.1 => explained(format!("its server is not ready after {:?}", limits.1)),
            _ => None,
        }
    }

    fn is_busy(&self, plan: &Plan) -> bool {
        let runs = |report: &Option<Report>| matches!(report, Some(Report::Begun | Report::Ready(_)));
        !self.has_ended
            && self.reports.iter().any(|(host, report)| runs(report) && plan.serving.contains_key(host))
    }

    fn signal(&mut self, signal: Signal) {
        if !self.has_ended {
            let _ = kill_process_group(Pid::from_child(&self.leader), signal);
        }
    }
}
