//! `status`.

use millpond::{
    Result,
    admin::{self, Leftover, units::format_bytes},
};
use millpond_log::printable;

use crate::{args::Target, output};

pub fn status(store: &Target, json: bool) -> Result<()> {
    let status = admin::status(&store.dir, store.settings())?;
    if json {
        return output::json(&status);
    }
    let field = |name: &str, value: String| output::print(format_args!("{name:11}{}", printable(&value)));
    if status.servers.is_empty() {
        field(
            "server",
            status.elsewhere.as_ref().map_or("none".into(), |who| format!("none here; last seen as {who}")),
        )?;
    }
    for server in &status.servers {
        let how = if server.embedded { "embedded in process" } else { "process" };
        let root = if server.root && status.servers.len() > 1 { ", the root" } else { "" };
        field("server", format!("{}, {how} {} on {}{root}", server.state, server.pid, server.node))?;
        field("log", server.log.clone())?;
        if !server.is_reached() {
            continue;
        }
        field("id", server.id.clone())?;
        server.address.iter().try_for_each(|address| field("address", address.clone()))?;
        field("transport", server.transport.clone())?;
        field("clients", server.clients.to_string())?;
        field("memory", format!("{} of {}", format_bytes(server.memory_used), format_bytes(server.memory)))?;
        for (tier, bytes) in [("spill", server.spill_used), ("overflow", server.overflow_used)] {
            if bytes > 0 {
                field(tier, format_bytes(bytes))?;
            }
        }
        server.paths.iter().try_for_each(|path| field("buffer", path.display().to_string()))?;
    }
    field("undrained", format_bytes(status.undrained_bytes))?;
    for server in &status.servers {
        if server.files_written > 0 {
            field("files", format!("{} opened to write", server.files_written))?;
        }
        server.drain_error.iter().try_for_each(|error| field("drain", format!("failing: {error}")))?;
        server.pending.iter().try_for_each(|waiting| field("pending", waiting.clone()))?;
    }
    status.in_doubt.iter().try_for_each(|waiting| field("in doubt", waiting.clone()))?;
    status.leftovers.iter().try_for_each(|leftover| field("leftover", describe(leftover)))
}

/// A leftover buffer, and what removing it would lose.
pub fn describe(leftover: &Leftover) -> String {
    let path = leftover.path.display();
    let tables = (leftover.tables > 0)
        .then(|| format!(", with writes to {}", output::count(leftover.tables as usize, "table")));
    let tables = tables.unwrap_or_default();
    match (&leftover.unreadable, leftover.undrained_steps) {
        (Some(why), _) => format!("{path}, which cannot be read: {why}"),
        (None, 0) => format!("{path}{tables}"),
        (None, steps) => {
            let steps = output::count(steps as usize, "undrained step");
            format!("{path}, with {steps} ({}){tables}", format_bytes(leftover.undrained_bytes))
        }
    }
}
