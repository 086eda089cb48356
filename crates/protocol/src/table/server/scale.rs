//! Weighs a range now and then, a page at a time, and finds its middle.

use std::time::Duration;

use millpond_model::{
    Result,
    cells::{Bytes, Span, View},
};

use crate::table::call::{PAGE_BYTES, weight};

const MARKS_MAX: usize = 128;
/// A range that is no longer written is weighed once more after this, for the balance among servers.
const REST_TIME: Duration = Duration::from_millis(500);
const WRITTEN_BYTES_MIN: u64 = 32 << 10;

#[derive(Default)]
pub(super) struct Scale {
    /// At the last weighing.
    bytes: Option<u64>,
    middle: Option<Bytes>,
    /// Since that began.
    written: u64,
    written_at: Duration,
    /// What had been written before it, and how much of that had made the range larger.
    growth: Option<(u64, u64)>,
    weighing: Option<Weighing>,
}

struct Weighing {
    rest: Span,
    bytes: u64,
    written: u64,
    /// Keys about `step` apart, each with the bytes before it.
    marks: Vec<(Bytes, u64)>,
    step: u64,
}

impl Scale {
    pub fn note(&mut self, bytes: usize, now: Duration) {
        (self.written, self.written_at) = (self.written + bytes as u64, now);
    }

    pub fn estimate(&self) -> Option<u64> {
        let written = self.written + self.weighing.as_ref().map_or(0, |weighing| weighing.written);
        let grown =
            self.growth.map_or(written, |(all, grown)| (written as f64 * grown as f64 / all as f64) as u64);
        Some(self.bytes? + grown)
    }

    pub fn middle_above(&self, limit: u64) -> Option<Bytes> {
        self.middle.clone().filter(|_| self.bytes > Some(limit))
    }

    pub fn is_due(&self, limit: u64, now: Duration) -> bool {
        let Some(bytes) = self.bytes.filter(|_| self.weighing.is_none()) else { return true };
        self.written > bytes / 2 + WRITTEN_BYTES_MIN.min(limit / 4)
            || (self.written > bytes / 32 && now - self.written_at >= REST_TIME)
    }

    /// True when that was the last page.
    pub fn weigh_page(&mut self, view: &mut dyn View, span: &Span) -> Result<bool> {
        let begin = || Weighing {
            rest: span.clone(),
            bytes: 0,
            written: std::mem::take(&mut self.written),
            marks: Vec::new(),
            step: 1,
        };
        let mut own = self.weighing.take().unwrap_or_else(begin);
        let (end, mut last) = (own.bytes + PAGE_BYTES as u64 / 4, None);
        view.scan(&own.rest.clone(), false, &mut |key, value| {
            if own.bytes >= own.marks.last().map_or(0, |mark| mark.1) + own.step {
                own.marks.push((Bytes::copy_from_slice(key), own.bytes));
            }
            if own.marks.len() > MARKS_MAX {
                own.step = own.bytes * 2 / MARKS_MAX as u64;
                own.marks = own.marks.drain(..).step_by(2).collect();
            }
            own.bytes += weight(key, value) as u64;
            last = (own.bytes >= end).then(|| own.rest.past(key, false));
            last.is_none()
        })?;
        if let Some(rest) = last {
            self.weighing = Some(Weighing { rest, ..own });
            return Ok(false);
        }
        let grown = |before: u64| (own.written, own.bytes.saturating_sub(before).min(own.written));
        self.growth = self.bytes.replace(own.bytes).filter(|_| own.written > 0).map(grown);
        self.middle =
            own.marks.into_iter().min_by_key(|mark| mark.1.abs_diff(own.bytes / 2)).map(|mark| mark.0);
        Ok(true)
    }
}
