//! Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;

use millpond::admin::{ServerStatus, Status};

/// A name, its help and its value. By Prometheus's rule the names of counters end in `_total`.
type Metric = (&'static str, &'static str, fn(&ServerStatus) -> u64);

const STATES: [&str; 6] = ["standby", "joining", "up", "adrift", "stopping", "unreachable"];

const OF_ROOT: [Metric; 10] = [
    ("committed_steps_total", "Steps committed.", |root| root.totals.steps_committed),
    ("committed_bytes_total", "Bytes of the steps committed.", |root| root.totals.bytes_committed),
    ("committed_file_bytes_total", "Bytes committed to files.", |root| root.totals.file_bytes_committed),
    ("aborted_transactions_total", "Steps and other transactions aborted.", |root| root.totals.aborted),
    ("pending_transactions", "Transactions with a vote and no outcome.", |root| root.undecided),
    ("in_doubt", "1 while a transaction with another store is not settled.", |root| {
        (!root.in_doubt.is_empty()).into()
    }),
    ("undrained_steps", "Committed steps that the directory lacks.", |root| root.undrained_steps),
    ("drain_failing", "1 while the drain fails.", |root| root.drain_error.is_some().into()),
    ("steady", "1 if every member answers and all data has its copies.", |root| root.steady.into()),
    ("epoch", "Rises with each new root.", |root| root.epoch),
];

const OF_SERVER: [Metric; 15] = [
    ("server_root", "1 on the root.", |server| server.root.into()),
    ("server_clients", "Clients that it serves.", |server| server.clients),
    ("server_memory_size_bytes", "Size of its buffer.", |server| server.memory),
    ("server_memory_used_bytes", "Data in its buffer.", |server| server.memory_used),
    ("server_spill_size_bytes", "Size of its spill tier.", |server| server.spill),
    ("server_spill_used_bytes", "Data in its spill tier.", |server| server.spill_used),
    ("server_overflow_used_bytes", "Data that it has parked in the directory.", |server| {
        server.overflow_used
    }),
    ("server_taken_in_bytes_total", "Bytes from clients.", |server| server.counters.bytes_taken_in),
    ("server_copied_bytes_total", "Bytes from other servers.", |server| server.counters.bytes_copied),
    ("server_spilled_bytes_total", "Bytes written to its spill tier.", |server| {
        server.counters.bytes_spilled
    }),
    ("server_overflowed_bytes_total", "Bytes parked in the directory.", |server| {
        server.counters.bytes_overflowed
    }),
    ("server_written_bytes_total", "Its share of the bytes that drains write.", |server| {
        server.counters.bytes_written
    }),
    ("server_drained_bytes_total", "Bytes drained while it was the root.", |server| {
        server.counters.bytes_drained
    }),
    ("server_drained_steps_total", "Steps drained while it was the root.", |server| {
        server.counters.steps_drained
    }),
    ("server_fabric_bytes_total", "Bytes fetched by remote reads.", |server| server.fabric_bytes),
];

pub fn render(store: &str, status: &Status) -> String {
    let mut page = Page { text: String::new(), store: label("store", store) };
    let whole = |value| [(String::new(), value)];
    let root = ServerStatus::root_among(&status.servers);
    page.add("has_root", "1 while the store has a root, and so can commit.", whole(root.is_some().into()));
    page.add("undrained_bytes", "Committed bytes that the directory lacks.", whole(status.undrained_bytes));
    let count = |state: &str| status.servers.iter().filter(|server| server.state == state).count() as u64;
    page.add(
        "servers",
        "Servers by state.",
        STATES.map(|state| (format!(",{}", label("state", state)), count(state))),
    );
    for (name, help, value) in OF_ROOT {
        page.add(name, help, root.map(|root| (String::new(), value(root))));
    }

    // Another user's card may name the same node, and no series may come twice.
    let mut nodes = BTreeMap::<String, &ServerStatus>::new();
    for server in &status.servers {
        let known = nodes.entry(format!(",{}", label("node", &server.node))).or_insert(server);
        *known = if known.is_reached() { known } else { server };
    }
    let answers = nodes.iter().map(|(node, server)| (node.clone(), server.is_reached().into()));
    page.add("server_reachable", "1 if it answers.", answers);
    nodes.retain(|_, server| server.is_reached());
    for (name, help, value) in OF_SERVER {
        page.add(name, help, nodes.iter().map(|(node, server)| (node.clone(), value(server))));
    }
    page.text
}

struct Page {
    text: String,
    store: String,
}

impl Page {
    /// Each sample comes with the labels that follow the store's.
    fn add(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let mut head = format!("# HELP millpond_{name} {help}\n# TYPE millpond_{name} {kind}\n");
        for (labels, value) in samples {
            self.text +=
                &format!("{}millpond_{name}{{{}{labels}}} {value}\n", std::mem::take(&mut head), self.store);
        }
    }
}

/// Control characters are spelled out first, since the page may go to a terminal.
fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", millpond_log::printable(value).replace('\\', r"\\").replace('"', "\\\""))
}
