//! `status`.

use millpond::{
    Result,
    admin::{self, Leftover, units::format_bytes},
};

use crate::{args::Target, output};

pub fn status(store: &Target, json: bool) -> Result<()> {
    let status = admin::status(&store.dir, store.settings())?;
    if json {
        return output::json(&status);
    }
    let field = |name: &str, value: String| output::print(format_args!("{name:11}{value}"));
    if status.servers.is_empty() {
        field(
            "server",
            status.elsewhere.as_ref().map_or("none".into(), |who| format!("none here; last seen as {who}")),
        )?;
    }
    for server in &status.servers {
        let how = if server.embedded { "embedded in process" } else { "process" };
        field("server", format!("{}, {how} {} on {}", server.state, server.pid, server.node))?;
        field("clients", server.clients.to_string())?;
        field("memory", format!("{} of {}", format_bytes(server.memory_used), format_bytes(server.memory)))?;
        if server.overflow_used > 0 {
            field("overflow", format_bytes(server.overflow_used))?;
        }
        server.paths.iter().try_for_each(|path| field("buffer", path.display().to_string()))?;
    }
    field("undrained", format_bytes(status.undrained_bytes))?;
    for server in &status.servers {
        server.drain_error.iter().try_for_each(|error| field("drain", format!("failing: {error}")))?;
        server.pending.iter().try_for_each(|waiting| field("pending", waiting.clone()))?;
    }
    status.leftovers.iter().try_for_each(|leftover| field("leftover", describe(leftover)))
}

/// A leftover buffer, and what removing it would lose.
pub fn describe(leftover: &Leftover) -> String {
    let path = leftover.path.display();
    match (&leftover.unreadable, leftover.undrained_steps) {
        (Some(why), _) => format!("{path}, which cannot be read: {why}"),
        (None, 0) => path.to_string(),
        (None, steps) => {
            let steps = output::count(steps as usize, "undrained step");
            format!("{path}, with {steps} ({})", format_bytes(leftover.undrained_bytes))
        }
    }
}
