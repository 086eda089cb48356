//! A local socket: encoded messages in order, and then the end.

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
}

#[derive(Clone)]
pub(crate) struct End {
    incoming: Rc<Pipe>,
    outgoing: Rc<Pipe>,
}

/// Each end rings its bell when something arrives.
pub(crate) fn pair(bells: [Bell; 2]) -> [End; 2] {
    let [a, b] =
        bells.map(|reader| Rc::new(Pipe { frames: RefCell::default(), closed: Cell::new(false), reader }));
    [End { incoming: a.clone(), outgoing: b.clone() }, End { incoming: b, outgoing: a }]
}

impl End {
    pub fn send(&self, world: &World, frame: Vec<u8>) {
        if !self.outgoing.closed.get() {
            self.outgoing.frames.borrow_mut().push_back(frame);
            world.ring(self.outgoing.reader);
        }
    }

    pub fn receive(&self) -> Option<Vec<u8>> {
        self.incoming.frames.borrow_mut().pop_front()
    }

    pub fn has_input(&self) -> bool {
        !self.incoming.frames.borrow().is_empty()
    }

    /// The other side has closed. What it sent may still be there to read.
    pub fn is_hung_up(&self) -> bool {
        self.incoming.closed.get()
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
