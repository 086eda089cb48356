//! `top`: a live view of a store.

mod draw;
mod picture;
mod screen;

use std::{
    io,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use millpond::{Error, Result, admin};
use millpond_log::printable;
use picture::{Camera, HEADINGS, Picture};
use screen::{Event, Screen};

use crate::{
    args::{Target, Top},
    output,
    serve::spawn,
};

/// How soon a new picture, a new size or a signal shows.
const GLANCE: Duration = Duration::from_millis(100);

pub fn top(Top { interval, count, store }: Top) -> Result<i32> {
    match count {
        None if output::is_terminal(io::stdout()) => live(store, interval),
        count => plain(&store, interval, count.unwrap_or(1)).map(|()| 0),
    }
}

/// Rates need two looks, so the first view comes after one interval.
fn plain(store: &Target, interval: Duration, count: u64) -> Result<()> {
    let mut camera = Camera::default();
    let mut take =
        || admin::glance(&store.dir, store.settings()).map(|status| camera.take(status, Instant::now()));
    take()?;
    for number in 0..count {
        thread::sleep(interval);
        let Picture { facts, rows, waits, .. } = take()?;
        if output::reader_has_left() {
            break;
        } else if number > 0 {
            output::print("")?;
        }
        facts.iter().try_for_each(|(name, fact)| output::print(format_args!("{name:11}{fact}")))?;
        if !rows.is_empty() {
            output::table(HEADINGS, rows.into_iter().map(|row| row.cells))?;
        }
        waits.iter().try_for_each(|wait| output::print(format_args!("{:11}{}", wait.kind, wait.text)))?;
    }
    Ok(())
}

/// A thread of its own asks the servers, so that keys work while one of them or the directory hangs.
fn live(store: Target, interval: Duration) -> Result<i32> {
    // Errors and warnings about settings come now, while they can be read.
    admin::check_settings(store.settings())?;
    let (title, (sender, pictures)) = (printable(&store.dir.to_string_lossy()), mpsc::sync_channel(1));
    spawn(move || {
        let mut camera = Camera::default();
        loop {
            let picture = match admin::glance(&store.dir, store.settings()) {
                Ok(status) => camera.take(status, Instant::now()),
                Err(error) => Picture::of_error(&error),
            };
            if sender.send(picture).is_err() {
                return;
            }
            thread::sleep(interval);
        }
    })?;
    let failed = |cause| Error::io("cannot use the terminal", cause);
    let mut screen = Screen::open().map_err(failed)?;
    let (mut picture, mut taken, mut first_row) = (Picture::default(), Instant::now(), 0usize);
    loop {
        if let Ok(newer) = pictures.try_recv() {
            (picture, taken) = (newer, Instant::now());
        }
        let age = Some(taken.elapsed()).filter(|&age| age > interval + admin::STATUS_WAIT_MAX * 2);
        screen.draw(|frame| draw::draw(frame, &title, age, &picture, &mut first_row)).map_err(failed)?;
        match screen.next_event(GLANCE).map_err(failed)? {
            Some(Event::Quit(status)) => return Ok(status),
            Some(Event::Scroll(rows)) => first_row = first_row.saturating_add_signed(rows),
            None => {}
        }
    }
}
