//! Shows how far a long drain has got: a bar on a terminal, and else a line now and then.

use std::{
    sync::{Mutex, MutexGuard, PoisonError, mpsc},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use millpond::admin::{ServerStatus, units::format_bytes};

use crate::{args::Target, odometer::Odometer, output, serve::spawn};

/// A drain that is over by then has its servers to itself.
const FIRST_LOOK: Duration = Duration::from_millis(100);
const LOOK_PERIOD: Duration = Duration::from_millis(500);
const BAR_AFTER: Duration = Duration::from_secs(1);
/// The time between lines doubles from the one to the other.
const LINE_AFTER: Duration = Duration::from_secs(5);
const LINE_PERIOD_MAX: Duration = Duration::from_secs(60);

/// Whoever draws or prints progress holds this, so none follows the drain's end.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `f`, which drains the store. It never waits for a look at the servers, and fails for none.
pub fn during<T>(store: &Target, f: impl FnOnce() -> T) -> T {
    let (store, (draining, ended)) = (store.clone(), mpsc::channel());
    let _ = spawn(move || watch(&store, &ended));
    let result = f();
    drop(draining);
    bar().take().iter().for_each(ProgressBar::finish_and_clear);
    result
}

/// Takes any bar out of the way while `print` writes to stderr.
pub fn aside(print: impl FnOnce()) {
    match &*bar() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

fn watch(store: &Target, ended: &mpsc::Receiver<()>) {
    let lasts = |time| ended.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
    let (began, on_terminal) = (Instant::now(), output::is_terminal(std::io::stderr()));
    if !lasts(FIRST_LOOK) {
        return;
    }
    let (mut odometer, mut drain, mut line_due) =
        (Odometer::new(&store.servers()), Drain::default(), LINE_AFTER);
    while lasts(LOOK_PERIOD) {
        let servers = store.servers();
        odometer.advance(&servers);
        drain.update(&odometer, ServerStatus::root_among(&servers));
        let (mut bar, time) = (bar(), began.elapsed());
        if !lasts(Duration::ZERO) {
            return;
        } else if on_terminal && time >= BAR_AFTER {
            let bar = bar.get_or_insert_with(new_bar);
            bar.set_length(drain.bytes.max(1));
            bar.set_position(drain.bytes_done);
            bar.set_message(drain.describe(time));
        } else if !on_terminal && time >= line_due {
            output::write_stderr(format!("millpond: draining: {}\n", drain.describe(time)).as_bytes());
            line_due = time + time.min(LINE_PERIOD_MAX);
        }
    }
}

fn new_bar() -> ProgressBar {
    let style =
        ProgressStyle::with_template("draining [{bar:20}] {wide_msg}").expect("the template is sound");
    ProgressBar::no_length().with_style(style.progress_chars("=> "))
}

#[derive(Default)]
struct Drain {
    bytes: u64,
    bytes_done: u64,
    trouble: Option<String>,
}

impl Drain {
    fn update(&mut self, Odometer { counters, .. }: &Odometer, root: Option<&ServerStatus>) {
        if let Some(root) = root {
            self.bytes = counters.bytes_drained.saturating_add(root.undrained_bytes);
            self.trouble = root.drain_error.as_deref().map(millpond_log::printable);
        }
        // A step counts as drained only when it is whole, and one step may be all that there is.
        self.bytes_done = counters.bytes_drained.max(counters.bytes_written).min(self.bytes);
    }

    fn describe(&self, time: Duration) -> String {
        let (done, all, taken) = (self.bytes_done, self.bytes, output::duration(time));
        let rate = done as f64 / time.as_secs_f64();
        let mut text = match all {
            // Tables drain without a count of their bytes.
            0 => format!("for {taken}"),
            _ => format!("{} of {} in {taken}", format_bytes(done), format_bytes(all)),
        };
        if let Some(trouble) = &self.trouble {
            text += &format!("; {trouble}");
        } else if 0 < done && done < all {
            let left = Duration::try_from_secs_f64((all - done) as f64 / rate).unwrap_or(Duration::MAX);
            text += &format!(", {}/s, about {} left", format_bytes(rate as u64), output::duration(left));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use millpond::admin::Counters;

    use super::*;

    #[test]
    fn progress_moves_within_a_step_and_never_passes_the_end() {
        let (mut odometer, mut drain) = (Odometer::new(&[]), Drain::default());
        let mut after = |bytes_written, bytes_drained, undrained_bytes| {
            let counters = Counters { bytes_written, bytes_drained, ..Counters::default() };
            let root = ServerStatus { counters, undrained_bytes, ..ServerStatus::default() };
            odometer.advance(std::slice::from_ref(&root));
            drain.update(&odometer, Some(&root));
            drain.describe(Duration::from_secs(10))
        };
        assert_eq!(after(0, 0, 0), "for 10 s");
        assert_eq!(after(100, 0, 1000), "100 B of 1000 B in 10 s, 10 B/s, about 1 min 30 s left");
        assert_eq!(after(500, 400, 600), "500 B of 1000 B in 10 s, 50 B/s, about 10 s left");
        assert_eq!(after(1300, 400, 600), "1000 B of 1000 B in 10 s");
    }
}
