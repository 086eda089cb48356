//! The arguments of the commands that only look.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use millpond::admin::units::parse_duration;

use super::{Flags, Target};

const INTERVAL_MIN: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Top {
    /// Time between two looks at the servers
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    pub interval: Duration,
    /// Print N views as plain text, and exit [default with no terminal: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    #[command(flatten)]
    pub store: Target,
}

fn interval(text: &str) -> Result<Duration, String> {
    match parse_duration(text).map_err(|error| error.to_string())? {
        time if time < INTERVAL_MIN => Err(format!("the least is {INTERVAL_MIN:?}")),
        time => Ok(time),
    }
}

#[derive(Args)]
pub struct Metrics {
    /// Serve /metrics here over HTTP, until SIGINT or SIGTERM. Port 0 takes a free one
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub accept: Option<String>,
    #[command(flatten)]
    pub store: Target,
}

#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// The store's directory, which need not exist yet. Without it, only this node is checked
    pub dir: Option<PathBuf>,
    #[command(flatten)]
    pub flags: Flags,
}
