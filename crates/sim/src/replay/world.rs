//! What all tasks of one run share.

use std::{
    cell::{Cell, RefCell},
    fmt::Display,
    rc::Rc,
    task::Poll,
};

use super::{
    Probe, Report, Sabotage,
    check::{Checker, Past},
    job::Job,
    logs::{Logs, Stored},
    site::Site,
};
use crate::rng::Rng;

pub struct World {
    pub rng: Rng,
    pub job: Job,
    pub sabotage: Option<Sabotage>,
    /// The present generation of each.
    pub sites: RefCell<Vec<Rc<Site>>>,
    /// By rank.
    pub store: RefCell<Vec<Stored>>,
    pub checker: RefCell<Checker>,
    pub report: RefCell<Report>,
    pub is_over: Cell<bool>,
    is_traced: bool,
}

/// Here any other task may run, and this one may be killed.
pub async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| {
        if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await
}

pub async fn until(is_true: impl Fn() -> bool) {
    while !is_true() {
        pause().await;
    }
}

impl World {
    pub fn new(seed: u64, is_traced: bool, sabotage: Option<Sabotage>) -> Self {
        let rng = Rng::new(seed);
        let job = Job::draw(&rng);
        let store: Vec<_> = job.sites.iter().map(|_| Stored::default()).collect();
        let sites = (0..job.site_count()).map(|site| Rc::new(Site::restore(&job, site, &store))).collect();
        Self {
            sites: RefCell::new(sites),
            store: store.into(),
            checker: Checker::new(job.size()).into(),
            report: RefCell::default(),
            is_over: false.into(),
            rng,
            job,
            sabotage,
            is_traced,
        }
    }

    pub fn site_of(&self, rank: u32) -> Rc<Site> {
        self.sites.borrow()[self.job.sites[rank as usize]].clone()
    }

    pub fn logs_of(&self, rank: u32) -> Rc<Logs> {
        self.site_of(rank).logs[&rank].clone()
    }

    pub fn reach(&self, probe: Probe) {
        self.report.borrow_mut().probes.insert(probe);
    }

    pub fn trace(&self, line: impl Display) {
        if self.is_traced {
            self.report.borrow_mut().trace.push(line.to_string());
        }
    }

    /// The first violation ends the run.
    pub fn require(&self, verdict: Result<(), String>) {
        if let Err(violation) = verdict
            && !self.is_over.replace(true)
        {
            self.trace(format_args!("VIOLATION: {violation}"));
            self.report.borrow_mut().violation = Some(violation);
        }
    }

    /// Something with this past is out of its site's hands. A job's only site is never lost.
    pub fn let_out(&self, what: impl Display, past: &Past) {
        if self.job.site_count() > 1 {
            self.require(self.checker.borrow_mut().handle_exit(what, past, &self.store.borrow()));
        }
    }
}
