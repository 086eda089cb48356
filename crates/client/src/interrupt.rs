//! How a program ends a long call.

use std::time::{Duration, Instant};

use millpond_model::{Result, bail};

/// How often a blocked call lets the program interrupt it.
pub(crate) const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// Asks the program, now and then, whether a long call should end.
#[derive(Clone, Copy)]
pub struct Interrupt {
    check: Option<fn() -> bool>,
    asked_at: Option<Instant>,
}

impl Interrupt {
    pub fn new(check: Option<fn() -> bool>) -> Self {
        Self { check, asked_at: None }
    }

    /// The caller holds no lock, since the program's signal handlers may run.
    pub fn check(&mut self) -> Result<()> {
        let Some(check) = self.check else { return Ok(()) };
        if self.asked_at.get_or_insert_with(Instant::now).elapsed() >= INTERRUPT_PERIOD {
            self.asked_at = Some(Instant::now());
            if check() {
                bail!(Interrupted, "the call was interrupted");
            }
        }
        Ok(())
    }
}
