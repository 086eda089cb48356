//! A connection: encoded messages in order, and then the end. Nothing arrives while its route is cut.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use crate::{World, tasks::Bell};

struct Pipe {
    frames: RefCell<VecDeque<Vec<u8>>>,
    closed: Cell<bool>,
    reader: Bell,
    /// From one machine to another.
    route: (usize, usize),
}

#[derive(Clone)]
pub(crate) struct End {
    incoming: Rc<Pipe>,
    outgoing: Rc<Pipe>,
}

/// Each end is on a machine, and rings its bell when something arrives.
pub(crate) fn pair([a, b]: [(Bell, usize); 2]) -> [End; 2] {
    let pipe = |(reader, to), from| {
        Rc::new(Pipe { frames: RefCell::default(), closed: Cell::new(false), reader, route: (from, to) })
    };
    let (a, b) = (pipe(a, b.1), pipe(b, a.1));
    [End { incoming: a.clone(), outgoing: b.clone() }, End { incoming: b, outgoing: a }]
}

impl End {
    pub fn send(&self, world: &World, frame: Vec<u8>) {
        if !self.outgoing.closed.get() {
            self.outgoing.frames.borrow_mut().push_back(frame);
            world.ring(self.outgoing.reader);
        }
    }

    pub fn receive(&self, world: &World) -> Option<Vec<u8>> {
        self.has_input(world).then(|| self.incoming.frames.borrow_mut().pop_front())?
    }

    pub fn has_input(&self, world: &World) -> bool {
        !self.incoming.frames.borrow().is_empty() && !world.is_cut(self.incoming.route)
    }

    /// The other side has closed. What it sent may still be there to read.
    pub fn is_hung_up(&self, world: &World) -> bool {
        self.incoming.closed.get() && !world.is_cut(self.incoming.route)
    }

    /// Whether what it has sent cannot arrive.
    pub fn is_blocked(&self, world: &World) -> bool {
        world.is_cut(self.outgoing.route) && !self.outgoing.frames.borrow().is_empty()
    }

    pub fn close(&self, world: &World) {
        self.outgoing.closed.set(true);
        world.ring(self.outgoing.reader);
    }

    /// Closes as a killed process does: its last messages may never have reached the socket.
    pub fn sever(&self, world: &World) {
        if !self.outgoing.closed.get() && world.rng.one_in(2) {
            let mut frames = self.outgoing.frames.borrow_mut();
            let kept = world.rng.within(0..=frames.len() as u64);
            frames.truncate(kept as usize);
        }
        self.close(world);
    }
}
