//! A B+tree of places in the log, ordered by their keys.
//!
//! A clone shares every node, and a change copies the shared ones on its path. Nodes are never merged, since a tree
//! lasts only until its flush.

use std::sync::Arc;

use super::node::{KEYS_MAX, Keys, Node, Place};

#[derive(Clone, Default)]
pub struct Tree {
    root: Arc<Node>,
    /// Nodes that were ever split off.
    splits: usize,
}

/// Goes through a tree's places in one direction.
pub struct Cursor<'a> {
    /// The inner nodes above `leaf`, each with the child that leads there.
    path: Vec<(&'a Node, usize)>,
    leaf: &'a Node,
    /// The cursor stands just before this key.
    index: usize,
    reverse: bool,
}

impl Tree {
    pub fn bytes(&self) -> usize {
        (1 + self.splits) * size_of::<Node>()
    }

    pub fn get(&self, key: &[u8], keys: &impl Keys) -> Option<Place> {
        let mut node = &*self.root;
        while !node.is_leaf() {
            node = &node.children[node.route(key, keys)];
        }
        node.search(key, keys).ok().map(|index| node.place(index))
    }

    /// Returns whether the key is new.
    pub fn insert(&mut self, key: &[u8], place: Place, keys: &impl Keys) -> bool {
        // Few inserts fill their leaf, and those go down a second time to split it.
        let mut node = Arc::make_mut(&mut self.root);
        while !node.is_leaf() {
            let child = node.route(key, keys);
            node = Arc::make_mut(&mut node.children[child]);
        }
        let found = node.search(key, keys);
        match found {
            Ok(index) => node.replace(index, place),
            Err(index) => node.insert(index, key, place),
        }
        if node.len() == KEYS_MAX
            && let Some((parting, right)) = split(Arc::make_mut(&mut self.root), key, keys, &mut self.splits)
        {
            let mut root = Node::default();
            root.insert(0, keys.key(parting), parting);
            root.children = vec![self.root.clone(), Arc::new(right)];
            self.root = Arc::new(root);
        }
        found.is_err()
    }

    /// Removes the keys from `start` up to `stop`, which is higher. It looks only at the nodes on the two edges.
    pub fn clear(&mut self, start: &[u8], stop: Option<&[u8]>, keys: &impl Keys) {
        clear(Arc::make_mut(&mut self.root), start, stop, keys);
        while let [only] = &self.root.children[..] {
            self.root = only.clone();
        }
    }

    /// A cursor that stands just before `key`, or for `None` at the end.
    pub fn seek(&self, key: Option<&[u8]>, reverse: bool, keys: &impl Keys) -> Cursor<'_> {
        let (mut path, mut node) = (Vec::new(), &*self.root);
        while !node.is_leaf() {
            let child = key.map_or(node.len(), |key| node.route(key, keys));
            path.push((node, child));
            node = &node.children[child];
        }
        Cursor { path, leaf: node, index: key.map_or(node.len(), |key| node.rank(key, keys)), reverse }
    }
}

/// Splits the full nodes on the way to `key`, from the leaf up.
fn split(node: &mut Node, key: &[u8], keys: &impl Keys, splits: &mut usize) -> Option<(Place, Node)> {
    let index = node.route(key, keys);
    if !node.is_leaf() {
        let (parting, right) = split(Arc::make_mut(&mut node.children[index]), key, keys, splits)?;
        node.insert(index, keys.key(parting), parting);
        node.children.insert(index + 1, Arc::new(right));
    }
    (node.len() == KEYS_MAX).then(|| {
        *splits += 1;
        // Keys that ascend would leave every node half empty.
        node.split(if index >= KEYS_MAX - 1 { KEYS_MAX / 8 * 7 } else { KEYS_MAX / 2 }, keys)
    })
}

fn clear(node: &mut Node, start: &[u8], stop: Option<&[u8]>, keys: &impl Keys) {
    let end = stop.map_or(node.len(), |stop| node.rank(stop, keys));
    if node.is_leaf() {
        return node.remove(node.rank(start, keys).min(end)..end);
    }
    let first = node.route(start, keys).min(end);
    if first < end {
        node.children.drain(first + 1..end);
        node.remove(first..end - 1);
    }
    for edge in (first..=end.min(first + 1)).rev() {
        let child = Arc::make_mut(&mut node.children[edge]);
        clear(child, start, stop, keys);
        if child.is_leaf() && child.len() == 0 {
            node.children.remove(edge);
            let key = edge.saturating_sub(1);
            node.remove(key..node.len().min(key + 1));
        }
    }
}

impl Cursor<'_> {
    /// The place that comes after so many more, if it is in this leaf.
    #[inline]
    pub fn peek(&self, skipped: usize) -> Option<Place> {
        let index = if self.reverse { self.index.checked_sub(skipped + 1)? } else { self.index + skipped };
        (index < self.leaf.len()).then(|| self.leaf.place(index))
    }
}

impl Iterator for Cursor<'_> {
    type Item = Place;

    fn next(&mut self) -> Option<Place> {
        let reverse = self.reverse;
        let entrance = |node: &Node| if reverse { node.len() } else { 0 };
        let exit = |node: &Node| if reverse { 0 } else { node.len() };
        let step = |index: usize| if reverse { index - 1 } else { index + 1 };
        while self.index == exit(self.leaf) {
            let (mut node, child) = self.path.pop()?;
            if child != exit(node) {
                let mut child = step(child);
                while !node.is_leaf() {
                    self.path.push((node, child));
                    node = &node.children[child];
                    child = entrance(node);
                }
                (self.leaf, self.index) = (node, child);
            }
        }
        let before = self.index;
        self.index = step(before);
        Some(self.leaf.place(before.min(self.index)))
    }
}
