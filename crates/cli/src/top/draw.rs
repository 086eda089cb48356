//! Lays a picture out on a screen of any size. What matters least is the first to go.

use std::time::Duration;

use ratatui::{
    Frame,
    layout::{Constraint, Rect},
    style::{Style, Stylize},
    text::{Line, Span},
    widgets::{Paragraph, RenderDirection, Row, Sparkline, Table, Wrap},
};

use super::picture::{HEADINGS, Picture};
use crate::output;

const NAME_WIDTH: u16 = 11;
/// Columns of figures keep their width as the figures change.
const WIDTHS_MIN: [usize; HEADINGS.len()] = [4, 8, 14, 10, 10, 5, 10, 8, 7];
const NODE_WIDTH_MAX: usize = 24;
const CHART_ROWS: u16 = 2;

/// `age` is given if the picture is overdue. `first_row` is brought back within the table.
pub fn draw(frame: &mut Frame, title: &str, age: Option<Duration>, picture: &Picture, first_row: &mut usize) {
    let mut rest = frame.area();
    let hint = age.map_or("q quits".to_owned(), |age| format!("no answer for {}", output::duration(age)));
    let head = Line::from(vec!["millpond ".bold(), title.bold(), "  ".into(), hint.dim()]);
    frame.render_widget(head, cut(&mut rest, 1));
    for (name, fact) in &picture.facts {
        frame.render_widget(named(name, fact.as_str().into()), cut(&mut rest, 1));
    }

    let waits =
        picture.waits.iter().map(|wait| named(wait.kind, Span::styled(&wait.text, alarm(wait.is_trouble))));
    let waits: Vec<_> = waits.collect();
    // Wrapping at words may take one more.
    let rows_of = |line: &Line| match line.width().div_ceil(rest.width.max(1).into()) {
        1 => 1,
        rows => rows + 1,
    };
    let wait_rows = waits.iter().map(rows_of).sum::<usize>();
    let table_rows = picture.rows.len() + usize::from(!picture.rows.is_empty());
    if !picture.rows.is_empty()
        && usize::from(rest.height) >= table_rows + wait_rows + 2 * usize::from(CHART_ROWS) + 3
    {
        cut(&mut rest, 1);
        for (series, name) in ["in", "drained"].into_iter().enumerate() {
            chart(
                frame,
                cut(&mut rest, CHART_ROWS),
                name,
                picture.history.iter().rev().map(|rates| rates[series]),
            );
        }
    }
    let gap = u16::from(usize::from(rest.height) >= table_rows + wait_rows + 2);
    cut(&mut rest, gap);
    if table_rows > 0 {
        let height = usize::from(rest.height);
        let rows = table_rows.min(height - wait_rows.min(height / 2));
        table(frame, cut(&mut rest, rows as u16), picture, first_row);
        cut(&mut rest, gap);
    }
    frame.render_widget(Paragraph::new(waits).wrap(Wrap { trim: false }), rest);
}

/// Takes up to so many rows off the top.
fn cut(rest: &mut Rect, rows: u16) -> Rect {
    let top = Rect { height: rows.min(rest.height), ..*rest };
    (rest.y, rest.height) = (rest.y + top.height, rest.height - top.height);
    top
}

fn named<'a>(name: &str, text: Span<'a>) -> Line<'a> {
    Line::from(vec![format!("{name:0$}", usize::from(NAME_WIDTH)).dim(), text])
}

fn alarm(is_trouble: bool) -> Style {
    if is_trouble { Style::new().red() } else { Style::new() }
}

fn chart(frame: &mut Frame, area: Rect, name: &str, newest_first: impl Iterator<Item = u64>) {
    frame.render_widget(name.dim(), Rect { y: area.bottom() - 1, height: 1, ..area });
    let area = Rect { x: NAME_WIDTH.min(area.width), width: area.width.saturating_sub(NAME_WIDTH), ..area };
    let bars = Sparkline::default().data(newest_first.take(area.width.into()));
    frame.render_widget(bars.direction(RenderDirection::RightToLeft).cyan(), area);
}

/// Columns that do not fit whole are left out, from the right.
fn table(frame: &mut Frame, area: Rect, picture: &Picture, first_row: &mut usize) {
    let (all, room) = (picture.rows.len(), usize::from(area.height).saturating_sub(1));
    // The last line then tells which are shown.
    let shown = if all > room && room > 1 { room - 1 } else { room.min(all) };
    *first_row = (*first_row).min(all - shown);
    let (mut widths, mut used) = (Vec::new(), 0);
    for (column, least) in WIDTHS_MIN.into_iter().enumerate() {
        let widest = picture.rows.iter().map(|row| Span::raw(&row.cells[column]).width()).max().unwrap_or(0);
        let width = widest.clamp(least, NODE_WIDTH_MAX) as u16;
        used += width + 1;
        if column > 0 && used > area.width.saturating_add(1) {
            break;
        }
        widths.push(Constraint::Length(width));
    }
    let row = |cells: [&str; HEADINGS.len()]| {
        Row::new(cells.into_iter().zip(HEADINGS).take(widths.len()).map(|(cell, heading)| {
            let line = Line::raw(cell.to_owned());
            if heading.starts_with('>') { line.right_aligned() } else { line }
        }))
    };
    let rows = picture.rows[*first_row..][..shown].iter();
    let rows = rows.map(|own| row(own.cells.each_ref().map(String::as_str)).style(alarm(!own.is_well)));
    let header = row(HEADINGS.map(|heading| heading.trim_start_matches('>'))).reversed();
    frame.render_widget(Table::new(rows, &widths).header(header), area);
    if shown < room {
        let place = format!("servers {} to {} of {all}; arrows scroll", *first_row + 1, *first_row + shown);
        frame.render_widget(place.dim(), Rect { y: area.bottom() - 1, height: 1, ..area });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use millpond::admin::{ServerStatus, Status};
    use ratatui::{Terminal, backend::TestBackend};

    use super::{super::picture::Camera, *};

    #[test]
    fn every_size_can_be_drawn_and_scrolling_stops_at_the_last_server() {
        let server = |number| ServerStatus { node: format!("池{number}"), ..ServerStatus::default() };
        let (servers, in_doubt) = ((0..9).map(server).collect(), vec!["long ".repeat(9)]);
        let status = Status { undrained_bytes: 0, servers, in_doubt, leftovers: vec![], elsewhere: None };
        let picture = Camera::default().take(status, Instant::now());
        for (width, height) in
            [0, 1, 2, 5, 11, 12, 30, 80].into_iter().flat_map(|w| (0..30).map(move |h| (w, h)))
        {
            let (mut terminal, mut first_row) =
                (Terminal::new(TestBackend::new(width, height)).unwrap(), usize::MAX);
            terminal.draw(|frame| draw(frame, "out", None, &picture, &mut first_row)).unwrap();
            let shows_last = terminal.backend().buffer().content.iter().any(|cell| cell.symbol() == "8");
            assert!(shows_last || width < 5 || height < 10, "{width} by {height}");
        }
    }
}
