//! Passes signals on to the program that `run` runs.
#![allow(unsafe_code)]

use std::{
    io,
    process::{Child, ExitStatus},
    time::Duration,
};

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithRawSiginfo};

pub struct Forwarder {
    signals: SignalsInfo<WithRawSiginfo>,
    stop: Option<i32>,
    on_termination: Box<dyn Fn() + Send>,
}

impl Forwarder {
    pub fn new(on_termination: impl Fn() + Send + 'static) -> io::Result<Self> {
        // What is ignored, as under nohup, must stay so for the program. Batch systems warn of a job's end
        // with the user signals.
        let optional = [SIGHUP, SIGUSR1, SIGUSR2].into_iter().filter(|&signal| !is_ignored(signal));
        let signals = SignalsInfo::new(optional.chain([SIGINT, SIGTERM, SIGCHLD]))?;
        Ok(Self { signals, stop: None, on_termination: Box::new(on_termination) })
    }

    /// `look` is called whenever another child may have ended.
    pub fn wait_for(&mut self, child: &mut Child, mut look: impl FnMut()) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            look();
            for info in self.signals.wait() {
                self.notice(info.si_signo);
                // The terminal sent Ctrl-C to the program too, and mpirun takes a second one as "abort now".
                let has_it = info.si_signo == SIGINT && info.si_code == libc::SI_KERNEL;
                if let Some(signal) = Signal::from_named_raw(info.si_signo)
                    && signal != Signal::CHILD
                    && !has_it
                {
                    // The child has not been waited for, so its id is still its own.
                    let _ = kill_process(Pid::from_child(child), signal);
                }
            }
        }
    }

    /// The signal by which the user has asked to stop, if any.
    pub fn stop_request(&mut self) -> Option<i32> {
        self.signals.pending().for_each(|info| self.notice(info.si_signo));
        self.stop
    }

    /// Runs `f`, during which SIGINT ends this process. Other signals wait: a job that ends kills its server.
    pub fn unless_interrupted<T>(&mut self, last_words: &str, f: impl FnOnce() -> T) -> T {
        self.stop_request();
        let handle = self.signals.handle();
        std::thread::scope(|scope| {
            let _ = std::thread::Builder::new().spawn_scoped(scope, || {
                while let Some(info) = self.signals.forever().next() {
                    if info.si_signo == SIGINT {
                        crate::output::note(last_words);
                        std::process::exit(128 + SIGINT);
                    }
                    self.notice(info.si_signo);
                }
            });
            let result = f();
            handle.close();
            result
        })
    }

    fn notice(&mut self, signal: i32) {
        if [SIGINT, SIGTERM, SIGHUP].contains(&signal) {
            self.stop = Some(signal);
        }
        if signal == SIGTERM {
            (self.on_termination)();
        }
    }
}

/// Has [`Forwarder::wait_for`] look.
pub fn wake() {
    let _ = signal_hook::low_level::raise(SIGCHLD);
}

pub fn wake_every(period: Duration) -> millpond::Result<()> {
    crate::serve::spawn(move || {
        loop {
            std::thread::sleep(period);
            wake();
        }
    })
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a `sigaction`, and a null new action changes nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
