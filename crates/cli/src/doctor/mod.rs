//! `doctor`: checks a node, and a store on it, and says what to change. It leaves nothing behind.

mod folders;
mod logind;
mod memory;
mod network;
mod preload;
mod servers;
mod settings;
mod trial;

use std::fmt::Display;

use millpond::{Result, admin::probes};
use millpond_log::printable;
use serde::Serialize;

use crate::{FAILURE, args::Doctor, output};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failure,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    text: String,
    /// Only `Ok` has none.
    change: Option<String>,
}

/// Takes the findings of one check after another.
struct Report {
    findings: Vec<Finding>,
    check: &'static str,
    /// Each is then printed at once, so that one can see which check hangs.
    is_text: bool,
}

impl Report {
    fn about(&mut self, check: &'static str) -> &mut Self {
        self.check = check;
        self
    }

    fn ok(&mut self, text: impl Display) {
        self.add(Verdict::Ok, text.to_string(), None);
    }

    fn warn(&mut self, text: impl Display, change: impl Display) {
        self.add(Verdict::Warning, text.to_string(), Some(change.to_string()));
    }

    fn fail(&mut self, text: impl Display, change: impl Display) {
        self.add(Verdict::Failure, text.to_string(), Some(change.to_string()));
    }

    /// For an error that may end in its own way out.
    fn fail_with(&mut self, error: impl Display, otherwise: &str) {
        let message = error.to_string();
        let (text, change) = message.rsplit_once("; ").unwrap_or((&message, otherwise));
        self.fail(text, change);
    }

    fn add(&mut self, verdict: Verdict, text: String, change: Option<String>) {
        if self.is_text {
            let word = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Failure => "FAILURE",
            };
            let advice = change.as_deref().map(|change| format!("\n{:20}-> {}", "", printable(change)));
            // The last line reports a failure to print.
            let _ = output::print(format_args!(
                "{word:9}{:11}{}{}",
                self.check,
                printable(&text),
                advice.unwrap_or_default()
            ));
        }
        self.findings.push(Finding { check: self.check, verdict, text, change });
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }
}

pub fn doctor(Doctor { json, dir, flags }: Doctor) -> Result<i32> {
    let mut report = Report { findings: Vec::new(), check: "", is_text: !json };
    let settings = &settings::check(report.about("settings"), flags.settings());
    let buffer_bytes = memory::check(report.about("memory"), settings);
    memory::check_limits(report.about("limits"));
    folders::check_spill(report.about("spill"), settings);
    let root = dir.and_then(|dir| {
        let failed =
            |error: &_| report.about("store").fail(error, "give the path of a folder, or of one to make");
        probes::canonical(&dir).inspect_err(failed).ok()
    });
    let root = root.filter(|root| folders::check_store(report.about("store"), root, buffer_bytes));
    let running = root.as_ref().map(|root| servers::check(report.about("servers"), root, settings));
    network::check(report.about("network"), settings, &running.unwrap_or_default());
    servers::check_leftovers(report.about("leftovers"), root.as_deref(), settings);
    preload::check(report.about("preload"));

    let (failures, warnings) = (report.count(Verdict::Failure), report.count(Verdict::Warning));
    if json {
        output::json(&report.findings)?;
    } else {
        output::print(format_args!(
            "{}, {}",
            output::count(failures, "failure"),
            output::count(warnings, "warning")
        ))?;
    }
    Ok(if failures > 0 { FAILURE } else { 0 })
}
