use std::time::Duration;

/// How to follow a stream.
#[derive(Clone, Debug, Default)]
pub struct Follow {
    pub(super) after: Option<u64>,
    pub(super) name: Option<String>,
    pub(super) skip: bool,
    pub(super) until_finish: bool,
    pub(super) timeout: Option<Duration>,
}

impl Follow {
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives only steps with a higher number.
    pub fn after(self, number: u64) -> Self {
        Self { after: Some(number), ..self }
    }

    /// Keeps the follower's place across restarts. A step counts as had when the next is asked for, or when
    /// the follower is closed.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Lets `keep` displace steps that the follower has not had, and passes over them.
    pub fn skip(self, skip: bool) -> Self {
        Self { skip, ..self }
    }

    /// Goes on past the writers' close, until the stream is finished.
    pub fn until_finish(self, until_finish: bool) -> Self {
        Self { until_finish, ..self }
    }

    /// The longest wait for each step.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
