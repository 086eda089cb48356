//! Lays the keepers' lines along a tree, so that no server hears from more than `fan_in` others.
//!
//! A line begins outside it. One that breaks inside it stays outside for a while, since a route between two other
//! servers may be to blame.

use millpond_model::BufferId;

use super::{Root, lines::Leave};
use crate::{line::Path, peer::ToKeeper};

impl Root {
    /// Whether a packet may yet pass through such a server, which would be lost if that stopped.
    pub(super) fn is_relaying(&self, server: impl Fn(BufferId) -> bool) -> bool {
        let paths = self.lines.all.values().flat_map(|line| [&line.path, &line.inflow.path]);
        paths.flat_map(|path| path.iter()).any(|peer| server(peer.buffer))
    }

    pub(super) fn lay_tree(&mut self) {
        let (own, fan_in, now) = (self.config.card.buffer, self.config.fan_in, self.now);
        self.lines.outside_until.retain(|_, until| now < *until);
        let is_fit = |keeper: &BufferId| {
            let line = &self.lines.all[keeper];
            *keeper != own
                && line.synced
                && line.leave == Leave::Staying
                && !self.lines.outside_until.contains_key(keeper)
        };
        let is_large = self.lines.takers.len() > fan_in + 1;
        let tree: Vec<_> =
            self.lines.takers.iter().copied().filter(|keeper| is_large && is_fit(keeper)).collect();
        if tree == self.lines.tree {
            return;
        }
        let mut paths = Vec::<Path>::new();
        for (position, &keeper) in tree.iter().enumerate() {
            let root = [self.config.card.peer()];
            let above = (position / fan_in).checked_sub(1).map_or(&root[..], |parent| &paths[parent]);
            paths.push(above.iter().copied().chain([self.peer(keeper)]).collect());
        }
        let left = self.lines.tree.iter().filter(|keeper| tree.binary_search(keeper).is_err());
        let left: Vec<_> = left.map(|&keeper| (keeper, Path::default())).collect();
        for (keeper, path) in tree.iter().copied().zip(paths).chain(left) {
            // The keeper learns its path from any message, and a gap shows whether the old one lost some.
            if let Some(line) = self.lines.all.get_mut(&keeper).filter(|line| line.path != path) {
                line.path = path;
                let view = line.view.unwrap_or_default();
                self.tell(keeper, ToKeeper::View(view));
            }
        }
        self.lines.tree = tree;
    }
}
