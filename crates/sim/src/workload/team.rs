//! Tasks of the simulator's own that somebody waits for.

use std::rc::Rc;

use crate::World;

/// Each task holds a share of it, until it ends.
#[derive(Default)]
pub(super) struct Team(Rc<()>);

impl Team {
    pub fn spawn(&self, world: &World, work: impl Future<Output = ()> + 'static) {
        let share = self.0.clone();
        world.spawn(None, async move {
            work.await;
            drop(share);
        });
    }

    pub fn is_working(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}
