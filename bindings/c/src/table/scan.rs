//! Scans of tables and indexes.

use std::ffi::c_int;

use millpond::{Result, ScanOptions, Table};
use parking_lot::Mutex;

use super::{key_in, memory::Source, record::Record};
use crate::{
    args::{Out, Text, given},
    options,
    status::guard,
};

pub struct ScanHandle(Mutex<Box<dyn Iterator<Item = Result<Record>> + Send>>);

impl ScanHandle {
    fn new<T: Into<Record>>(scan: impl Iterator<Item = Result<T>> + Send + 'static) -> Self {
        Self(Mutex::new(Box::new(scan.map(|found| found.map(Into::into)))))
    }
}

fn parse(start: (&Text, &Source), stop: (&Text, &Source), text: &Text) -> Result<ScanOptions> {
    let mut scan = ScanOptions::new();
    if let Some(key) = key_in::optional(start.0, start.1, "start")? {
        scan = scan.start(key);
    }
    if let Some(key) = key_in::optional(stop.0, stop.1, "stop")? {
        scan = scan.stop(key);
    }
    options::pairs(text)?.iter().try_fold(scan, |scan, (key, value)| match key.as_str() {
        "reverse" => Ok(scan.reverse(options::boolean(key, value)?)),
        "limit" => Ok(scan.limit(options::integer(key, value)?)),
        _ => Err(options::unknown(key, "a scan", &["reverse", "limit"])),
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_scan(
    table: Option<&Table>,
    start_kind: Text,
    start: Source,
    stop_kind: Text,
    stop: Source,
    options: Text,
    scan: Out<*mut ScanHandle>,
) -> c_int {
    guard(|| {
        let (out, table) = (scan.cleared("scan")?, given(table, "table")?);
        let options = parse((&start_kind, &start), (&stop_kind, &stop), &options)?;
        out.set_handle(ScanHandle::new(table.scan(&options)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_index_scan(
    table: Option<&Table>,
    index: Text,
    start_kind: Text,
    start: Source,
    stop_kind: Text,
    stop: Source,
    options: Text,
    scan: Out<*mut ScanHandle>,
) -> c_int {
    guard(|| {
        let (out, index) = (scan.cleared("scan")?, given(table, "table")?.index(index.get("index")?)?);
        let options = parse((&start_kind, &start), (&stop_kind, &stop), &options)?;
        out.set_handle(ScanHandle::new(index.scan(&options)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_index_box(
    table: Option<&Table>,
    index: Text,
    low_kind: Text,
    low: Source,
    high_kind: Text,
    high: Source,
    scan: Out<*mut ScanHandle>,
) -> c_int {
    guard(|| {
        let (out, index) = (scan.cleared("scan")?, given(table, "table")?.index(index.get("index")?)?);
        let (low, high) = (key_in::one(&low_kind, &low, "low")?, key_in::one(&high_kind, &high, "high")?);
        out.set_handle(ScanHandle::new(index.within(low, high)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_scan_next(scan: Option<&ScanHandle>, record: Out<*mut Record>) -> c_int {
    guard(|| {
        let out = record.cleared("record")?;
        if let Some(record) = given(scan, "scan")?.0.lock().next().transpose()? {
            out.set_handle(record);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_scan_close(scan: Option<Box<ScanHandle>>) -> c_int {
    guard(|| {
        drop(scan);
        Ok(())
    })
}
