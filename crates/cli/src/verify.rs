//! `verify`, and what it shares with `ls`.

use millpond::{
    Error, ErrorKind, Result,
    admin::{Inspection, StreamListing, TableListing, table_named, units::format_bytes},
};

use millpond_model::{bail, names::suggest};

use crate::{FAILURE, args::Target, output};

/// All streams and tables, or the one named, which must exist.
pub fn list(store: &Inspection, name: Option<&str>) -> Result<(Vec<StreamListing>, Vec<TableListing>)> {
    let Some(name) = name else { return Ok((store.list(None)?, store.tables(None)?)) };
    if let Some(table) = table_named(store.store(), name)? {
        return Ok((Vec::new(), store.tables(Some(&table))?));
    }
    let streams = store.list(Some(name))?;
    if streams.is_empty() {
        let known = [store.store().streams()?, store.store().tables()?].concat();
        let hint = suggest(name, &known.iter().map(String::as_str).collect::<Vec<_>>());
        bail!(NotFound, "{} has no stream {name:?}{hint}", store.store().path().display());
    }
    Ok((streams, Vec::new()))
}

/// What is wrong with a step, or `None` if it has been removed since it was listed.
pub fn damage(store: &Inspection, stream: &str, step: u64, contents: bool) -> Result<Option<Vec<String>>> {
    let subject = format!("step {step} of {stream:?}: ");
    let cause = |error: &Error| {
        error.message().split_once(&subject).map_or(error.message(), |split| split.1).to_owned()
    };
    match store.check(stream, step, contents) {
        Ok(errors) => Ok(Some(errors.iter().map(cause).collect())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn print_damage(stream: &str, step: u64, damage: &[String]) -> Result<()> {
    if !damage.is_empty() {
        output::print(format_args!("step {step} of {stream:?} is damaged:\n  {}", damage.join("\n  ")))?;
    }
    Ok(())
}

pub fn verify(store: &Target, stream: Option<&str>) -> Result<i32> {
    let (mut steps, mut damaged, mut bytes) = (0, 0, 0);
    let store = &Inspection::open(&store.dir, store.settings())?;
    let (streams, tables) = list(store, stream)?;
    for TableListing { name, drained_bytes, .. } in &tables {
        bytes += drained_bytes.unwrap_or(0);
        if let Some(damage) = store.check_table(name)? {
            output::print(format_args!("the table {name:?} is damaged:\n  {damage}"))?;
            damaged += 1;
        }
    }
    for stream in streams {
        for step in &stream.steps {
            if let Some(damage) = damage(store, &stream.name, step.number, true)? {
                print_damage(&stream.name, step.number, &damage)?;
                steps += 1;
                damaged += usize::from(!damage.is_empty());
                bytes += step.bytes;
            }
        }
    }
    let tables = if tables.is_empty() {
        String::new()
    } else {
        format!(" and {}", output::count(tables.len(), "table"))
    };
    let checked = format!("checked {}{tables} ({})", output::count(steps, "step"), format_bytes(bytes));
    if damaged == 0 {
        return output::print(format_args!("{checked}: no damage")).map(|()| 0);
    }
    output::print(format_args!("{checked}: {damaged} damaged; `millpond rm DIR NAME [STEP]` removes one"))?;
    Ok(FAILURE)
}
