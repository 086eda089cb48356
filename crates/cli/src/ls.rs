//! `ls`.

use std::path::PathBuf;

use millpond::{
    DType, DrainMode, FileInfo, Keep, Result,
    admin::{Flow, Inspection, StreamListing, TableListing, units::format_bytes},
};
use serde::Serialize;

use crate::{args::Target, output, verify};

/// How much `ls` reads to look for damage. Of other steps it checks the files' sizes and times.
const READ_BYTES_MAX: u64 = 256 << 20;
/// What opening a step's files costs, in bytes that could have been read meanwhile.
const STEP_COST_BYTES_MIN: u64 = 256 << 10;

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Listed<'a> {
    Stream(&'a Stream),
    Table(&'a TableListing),
    File(&'a File),
}

#[derive(Serialize)]
struct File {
    name: String,
    bytes: u64,
    writing: bool,
    drained: bool,
}

#[derive(Serialize)]
struct Stream {
    name: String,
    keep: Option<u64>,
    drain: DrainMode,
    priority: i64,
    state: &'static str,
    steps: Vec<Step>,
    /// Those of the highest step, when one stream was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    variables: Option<Vec<Variable>>,
}

#[derive(Serialize)]
struct Step {
    number: u64,
    bytes: u64,
    /// It lacks some ranks.
    partial: bool,
    buffered: bool,
    drained: bool,
    /// Every byte was read.
    verified: bool,
    damage: Vec<String>,
}

#[derive(Serialize)]
struct Variable {
    name: String,
    dtype: DType,
    shape: Vec<u64>,
    dims: Vec<String>,
}

pub fn ls(store: &Target, name: Option<&str>, json: bool) -> Result<()> {
    let (dir, store) = (store.dir.display(), &Inspection::open(&store.dir, store.settings())?);
    let (streams, tables) = verify::list(store, name)?;
    let mut streams: Vec<_> = streams.into_iter().map(Stream::from).collect();
    choose_steps_to_read(&mut streams);
    for stream in &mut streams {
        for mut step in std::mem::take(&mut stream.steps) {
            if let Some(damage) = verify::damage(store, &stream.name, step.number, step.verified)? {
                step.damage = damage;
                stream.steps.push(step);
            }
        }
        if let (Some(name), Some(step)) = (name, stream.steps.last()) {
            // A step that cannot be opened has been reported as damaged, or has just been displaced.
            stream.variables = variables(store, name, step.number).ok();
        }
    }
    let files = if name.is_none() { files(store)? } else { Vec::new() };
    if json {
        let listed = streams.iter().map(Listed::Stream).chain(tables.iter().map(Listed::Table));
        return output::json(&listed.chain(files.iter().map(Listed::File)).collect::<Vec<_>>());
    }
    match (name, &streams[..]) {
        (_, []) if tables.is_empty() && files.is_empty() => {
            output::print(format_args!("{dir} has no streams"))?
        }
        (_, []) => {}
        (Some(_), [stream]) => print_steps(stream)?,
        _ => print_streams(&streams)?,
    }
    if !tables.is_empty() {
        streams.iter().take(1).try_for_each(|_| output::print(""))?;
        print_tables(&tables)?;
    }
    if !files.is_empty() {
        if streams.len() + tables.len() > 0 {
            output::print("")?;
        }
        print_files(&files)?;
    }
    print_findings(&streams)
}

fn files(store: &Inspection) -> Result<Vec<File>> {
    let describe = |(path, info): (PathBuf, FileInfo)| File {
        name: path.to_string_lossy().into_owned(),
        bytes: info.size,
        writing: info.writing,
        drained: !info.buffered,
    };
    Ok(store.files()?.into_iter().map(describe).collect())
}

fn print_files(files: &[File]) -> Result<()> {
    let rows = files.iter().map(|File { name, bytes, writing, drained }| {
        let state = match (writing, drained) {
            (true, _) => "being written",
            (false, false) => "undrained",
            (false, true) => "drained",
        };
        let name = if name.contains(char::is_control) { format!("{name:?}") } else { name.clone() };
        [name, format_bytes(*bytes), state.into()]
    });
    output::table(["FILE", ">SIZE", "STATE"], rows)
}

fn print_tables(tables: &[TableListing]) -> Result<()> {
    let rows = tables.iter().map(|TableListing { name, key, indexes, drained_records, drained_bytes }| {
        let cells =
            [key.clone(), drained_records.map(|count| count.to_string()), drained_bytes.map(format_bytes)];
        let [key, records, bytes] = cells.map(|cell| cell.unwrap_or("-".into()));
        [name.clone(), key, records, bytes, indexes.join(", ")]
    });
    output::table(["TABLE", "KEY", ">DRAINED RECORDS", ">SIZE", "INDEXES"], rows)
}

impl From<StreamListing> for Stream {
    fn from(listing: StreamListing) -> Self {
        let StreamListing { name, options, flow, steps, .. } = listing;
        let keep = match options.keep {
            Keep::All => None,
            Keep::Highest(count) => Some(count),
        };
        let state = match flow {
            Flow::Unwritten => "unwritten",
            Flow::Open => "open",
            Flow::Closed => "closed",
            Flow::Lost => "lost",
            Flow::Finished => "finished",
        };
        let steps = steps.into_iter().map(|step| Step {
            number: step.number,
            bytes: step.bytes,
            partial: step.partial,
            buffered: step.buffered,
            drained: step.drained,
            verified: false,
            damage: Vec::new(),
        });
        let (drain, priority) = (options.drain, options.priority);
        Self { name, keep, drain, priority, state, steps: steps.collect(), variables: None }
    }
}

/// Each stream's highest step comes first, since a restart would use it.
fn choose_steps_to_read(streams: &mut [Stream]) {
    let mut by_age: Vec<_> =
        streams.iter_mut().flat_map(|stream| stream.steps.iter_mut().rev().enumerate()).collect();
    by_age.sort_by_key(|(age, _)| *age);
    let mut left = READ_BYTES_MAX;
    for (_, step) in by_age {
        if let Some(rest) = left.checked_sub(step.bytes.max(STEP_COST_BYTES_MIN)) {
            (left, step.verified) = (rest, true);
        }
    }
}

fn variables(store: &Inspection, stream: &str, number: u64) -> Result<Vec<Variable>> {
    let step = store.store().stream(stream)?.step(number)?;
    let describe = |name: &str| {
        let found = step.variable(name)?;
        Ok(Variable {
            name: name.into(),
            dtype: found.dtype(),
            shape: found.shape().into(),
            dims: found.dims().into(),
        })
    };
    step.keys().map(describe).collect()
}

fn print_streams(streams: &[Stream]) -> Result<()> {
    let rows = streams.iter().map(|stream| {
        let number = |step: Option<&Step>| step.map_or("-".into(), |step| step.number.to_string());
        [
            stream.name.clone(),
            stream.steps.len().to_string(),
            number(stream.steps.first()),
            number(stream.steps.last()),
            format_bytes(stream.steps.iter().map(|step| step.bytes).sum()),
            stream.steps.iter().filter(|step| !step.drained).count().to_string(),
            stream.keep.map_or("all".into(), |count| count.to_string()),
            stream.state.replace("lost", "writers lost"),
        ]
    });
    output::table(["STREAM", ">STEPS", ">FIRST", ">LAST", ">SIZE", ">UNDRAINED", ">KEEP", "STATE"], rows)
}

fn print_steps(stream: &Stream) -> Result<()> {
    let Some(highest) = stream.steps.last() else {
        return output::print(format_args!("{:?} has no steps", stream.name));
    };
    let rows = stream.steps.iter().map(|step| {
        let place = match (step.buffered, step.drained) {
            (true, true) => "buffer, directory",
            (_, false) => "buffer",
            (false, true) => "directory",
        };
        let check = match (step.damage.is_empty(), step.verified) {
            (false, _) => "DAMAGED",
            (true, true) if step.partial => "ok, lacks ranks",
            (true, true) => "ok",
            (true, false) => "not read",
        };
        [step.number.to_string(), format_bytes(step.bytes), place.into(), check.into()]
    });
    output::table([">STEP", ">SIZE", "WHERE", "CHECK"], rows)?;
    let Some(variables) = stream.variables.as_ref().filter(|all| !all.is_empty()) else { return Ok(()) };
    let rows = variables.iter().map(|Variable { name, dtype, shape, dims }| {
        let lens: Vec<_> = shape.iter().map(u64::to_string).collect();
        let shape = if lens.is_empty() { "scalar".into() } else { lens.join(" x ") };
        [name.clone(), dtype.to_string(), shape, dims.join(", ")]
    });
    output::print("")?;
    output::table([&format!("IN STEP {}", highest.number), "TYPE", "SHAPE", "DIMENSIONS"], rows)
}

fn print_findings(streams: &[Stream]) -> Result<()> {
    let steps = || streams.iter().flat_map(|stream| stream.steps.iter().map(|step| (&stream.name, step)));
    if steps().any(|(_, step)| !step.verified || !step.damage.is_empty()) {
        output::print("")?;
    }
    steps().try_for_each(|(stream, step)| verify::print_damage(stream, step.number, &step.damage))?;
    match steps().filter(|(_, step)| !step.verified).count() {
        0 => Ok(()),
        unread => output::print(format_args!(
            "{} not read, only checked for missing or changed files; `millpond verify` reads every byte",
            output::count(unread, "step")
        )),
    }
}
