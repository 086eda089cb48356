//! What a table's ranges held at one count.

use std::{
    ffi::{c_char, c_int},
    ptr,
};

use millpond::{RangeStats, Result, Table};
use millpond_model::error;

use super::record::Record;
use crate::{
    args::{self, Out, given},
    status::guard,
};

pub struct Stats(Vec<RangeStats>);

fn range_in(stats: Option<&Stats>, range: i64) -> Result<&RangeStats> {
    let ranges = &given(stats, "stats")?.0;
    let found = usize::try_from(range).ok().and_then(|range| ranges.get(range));
    found.ok_or_else(|| error!(Invalid, "`range` is not one of the table's {} ranges", ranges.len()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_stats(table: Option<&Table>, stats: Out<*mut Stats>, ranges: Out<i64>) -> c_int {
    guard(|| {
        let (out, ranges) = (stats.cleared("stats")?, ranges.required("ranges")?);
        ranges.set(0);
        let stats = given(table, "table")?.stats()?;
        ranges.set(stats.len() as i64);
        out.set_handle(Stats(stats));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_stats_range(
    stats: Option<&Stats>,
    range: i64,
    server: Out<*mut c_char>,
    count: Out<i64>,
    min: Out<*mut Record>,
    max: Out<*mut Record>,
) -> c_int {
    guard(|| {
        server.set(ptr::null_mut());
        min.set(ptr::null_mut());
        max.set(ptr::null_mut());
        let range = range_in(stats, range)?;
        if let Some((id, _)) = range.server.as_ref().filter(|_| server.is_wanted()) {
            server.set(args::allocate_text(id)?);
        }
        count.set(range.count as i64);
        for (out, key) in [(min, &range.min), (max, &range.max)] {
            if let Some(key) = key.as_ref().filter(|_| out.is_wanted()) {
                out.set_handle(key.clone().into());
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_stats_close(stats: Option<Box<Stats>>) -> c_int {
    guard(|| {
        drop(stats);
        Ok(())
    })
}
