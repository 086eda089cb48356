//! The terminal while `top` has it. It is given back as it was found, however `top` ends.

use std::{
    fs::File,
    io::{self, BufWriter, Stdout, Write},
    mem::ManuallyDrop,
    os::fd::AsFd,
    time::Duration,
};

use ratatui::{
    Frame, Terminal,
    backend::TermionBackend,
    termion::{
        clear, cursor,
        raw::{IntoRawMode, RawTerminal},
        screen::{ToAlternateScreen, ToMainScreen},
    },
};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP},
    iterator::Signals,
    low_level::raise,
};

const CTRL_C: u8 = 0x03;
const CTRL_Z: u8 = 0x1a;
const ESCAPE: u8 = 0x1b;
const PAGE_ROWS: isize = 10;

pub enum Event {
    /// With the exit status.
    Quit(i32),
    Scroll(isize),
}

pub struct Screen {
    /// Its own drop would panic on a terminal that has hung up.
    terminal: ManuallyDrop<Terminal<TermionBackend<BufWriter<Stdout>>>>,
    modes: RawTerminal<Stdout>,
    /// The same terminal, whatever stdin is.
    keys: File,
    signals: Signals,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP])?;
        let keys =
            File::open("/dev/tty").or_else(|_| io::stdout().as_fd().try_clone_to_owned().map(File::from))?;
        let terminal = ManuallyDrop::new(Terminal::new(TermionBackend::new(BufWriter::new(io::stdout())))?);
        let mut screen = Self { terminal, modes: io::stdout().into_raw_mode()?, keys, signals };
        screen.take_over().map(|()| screen)
    }

    fn take_over(&mut self) -> io::Result<()> {
        self.modes.activate_raw_mode()?;
        write!(self.modes, "{ToAlternateScreen}{}", clear::All)?;
        // With both of its buffers blank, the next frame is drawn whole.
        self.terminal.swap_buffers();
        self.modes.flush()
    }

    fn give_back(&mut self) -> io::Result<()> {
        write!(self.modes, "{ToMainScreen}{}", cursor::Show)?;
        self.modes.flush().and(self.modes.suspend_raw_mode())
    }

    /// It follows the terminal's size, and writes only what has changed.
    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.terminal.draw(draw).map(drop)
    }

    pub fn next_event(&mut self, wait: Duration) -> io::Result<Option<Event>> {
        let wait = wait.try_into().map_err(io::Error::other)?;
        let has_keys = poll(&mut [PollFd::new(&self.keys, PollFlags::IN)], Some(&wait)) == Ok(1);
        match self.signals.pending().next() {
            Some(SIGTSTP) => return self.suspend().map(|()| None),
            Some(signal) => return Ok(Some(Event::Quit(128 + signal))),
            None if !has_keys => return Ok(None),
            None => {}
        }
        let mut bytes = [0; 256];
        let Ok(len @ 1..) = rustix::io::read(&self.keys, &mut bytes) else {
            return Ok(Some(Event::Quit(128 + SIGHUP)));
        };
        let (keys, mut rows) = (&bytes[..len], 0);
        for (at, &byte) in keys.iter().enumerate() {
            // Arrows and page keys come as an escape, then [ or O, and then this byte.
            match (matches!(keys[..at], [.., ESCAPE, b'[' | b'O']), byte) {
                (false, b'q') => return Ok(Some(Event::Quit(0))),
                (_, CTRL_C) => return Ok(Some(Event::Quit(128 + SIGINT))),
                (_, CTRL_Z) => self.suspend()?,
                (false, b'k') | (true, b'A') => rows -= 1,
                (false, b'j') | (true, b'B') => rows += 1,
                (true, b'5') => rows -= PAGE_ROWS,
                (true, b'6') => rows += PAGE_ROWS,
                _ => {}
            }
        }
        Ok(Some(Event::Scroll(rows)))
    }

    fn suspend(&mut self) -> io::Result<()> {
        self.give_back()?;
        raise(SIGSTOP)?;
        self.take_over()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = self.give_back();
    }
}
