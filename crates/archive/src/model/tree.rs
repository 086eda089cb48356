//! The model's files and folders, as they are and as they would be after a power loss.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    io::{ErrorKind, Result},
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{FileKind, Stat};

pub(super) type Bytes = Arc<[u8]>;
type Inode = usize;
type Entries = BTreeMap<OsString, Inode>;

const ROOT: Inode = 0;

#[derive(Clone)]
enum Node {
    File { live: Bytes, durable: Bytes, modified: i128 },
    Folder { live: Entries, durable: Entries },
}

/// Edits to folders that become durable together.
#[derive(Clone)]
struct Update {
    edits: Vec<(Inode, OsString, Option<Inode>)>,
    /// A folder that had to be empty for this.
    emptied: Option<Inode>,
}

/// Nodes are never freed: a model lives for one short run.
#[derive(Clone)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    unsynced: Vec<Update>,
    clock: i128,
    pub boot: u64,
}

impl Default for Tree {
    fn default() -> Self {
        let root = Node::Folder { live: Entries::new(), durable: Entries::new() };
        Self { nodes: vec![root], unsynced: Vec::new(), clock: 0, boot: 0 }
    }
}

impl Tree {
    fn entries(&self, inode: Inode) -> Result<&Entries> {
        match &self.nodes[inode] {
            Node::Folder { live, .. } => Ok(live),
            Node::File { .. } => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn resolve(&self, path: &Path) -> Result<Inode> {
        let mut names = path.strip_prefix("/").map_err(|_| ErrorKind::InvalidInput)?.iter();
        names.try_fold(ROOT, |inode, name| Ok(*self.entries(inode)?.get(name).ok_or(ErrorKind::NotFound)?))
    }

    /// A path's folder, its name there, and what has that name now.
    fn slot<'a>(&self, path: &'a Path) -> Result<(Inode, &'a OsStr, Option<Inode>)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        let folder = self.resolve(parent)?;
        Ok((folder, name, self.entries(folder)?.get(name).copied()))
    }

    fn edit(&mut self, update: &Update, durably: bool) {
        for (folder, name, inode) in &update.edits {
            let Node::Folder { live, durable } = &mut self.nodes[*folder] else { unreachable!() };
            let entries = if durably { durable } else { live };
            match inode {
                Some(inode) => entries.insert(name.clone(), *inode),
                None => entries.remove(name),
            };
        }
    }

    fn update(&mut self, edits: &[(Inode, &OsStr, Option<Inode>)], emptied: Option<Inode>) -> Result<()> {
        let edits = edits.iter().map(|&(folder, name, inode)| (folder, name.to_owned(), inode)).collect();
        let update = Update { edits, emptied };
        self.edit(&update, false);
        self.unsynced.push(update);
        Ok(())
    }

    /// Makes a file, or without `bytes` a folder.
    pub fn create(&mut self, path: &Path, bytes: Option<&[u8]>) -> Result<()> {
        let (folder, name, None) = self.slot(path)? else { return Err(ErrorKind::AlreadyExists.into()) };
        self.clock += 1;
        self.nodes.push(match bytes {
            Some(bytes) => Node::File { live: bytes.into(), durable: Bytes::default(), modified: self.clock },
            None => Node::Folder { live: Entries::new(), durable: Entries::new() },
        });
        self.update(&[(folder, name, Some(self.nodes.len() - 1))], None)
    }

    pub fn overwrite(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let inode = self.resolve(path)?;
        let Node::File { live, modified, .. } = &mut self.nodes[inode] else {
            return Err(ErrorKind::IsADirectory.into());
        };
        *live = [bytes, live.get(bytes.len()..).unwrap_or_default()].concat().into();
        self.clock += 1;
        *modified = self.clock;
        Ok(())
    }

    pub fn bytes(&self, path: &Path) -> Result<Bytes> {
        Ok(match &self.nodes[self.resolve(path)?] {
            Node::File { live, .. } => live.clone(),
            Node::Folder { .. } => Bytes::default(),
        })
    }

    pub fn stat(&self, path: &Path) -> Result<Stat> {
        let inode = self.resolve(path)?;
        let (kind, bytes, modified) = match &self.nodes[inode] {
            Node::File { live, modified, .. } => (FileKind::File, live.len() as u64, *modified),
            Node::Folder { .. } => (FileKind::Folder, 0, 0),
        };
        Ok(Stat { kind, bytes, modified, device: 0, inode: inode as u64 })
    }

    pub fn list(&self, path: &Path) -> Result<Vec<OsString>> {
        Ok(self.entries(self.resolve(path)?)?.keys().cloned().collect())
    }

    /// Whether `inode` may give way to a folder, or to a file.
    fn check_replaceable(&self, inode: Inode, by_folder: bool) -> Result<()> {
        match (&self.nodes[inode], by_folder) {
            (Node::File { .. }, true) => Err(ErrorKind::NotADirectory.into()),
            (Node::Folder { .. }, false) => Err(ErrorKind::IsADirectory.into()),
            (Node::Folder { live, .. }, true) if !live.is_empty() => Err(ErrorKind::DirectoryNotEmpty.into()),
            _ => Ok(()),
        }
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        let ((from_folder, from_name, inode), (to_folder, to_name, replaced)) =
            (self.slot(from)?, self.slot(to)?);
        let inode = inode.ok_or(ErrorKind::NotFound)?;
        if replaced == Some(inode) {
            return Ok(());
        }
        if to.starts_with(from) {
            return Err(ErrorKind::InvalidInput.into());
        }
        if let Some(replaced) = replaced {
            self.check_replaceable(replaced, self.entries(inode).is_ok())?;
        }
        self.update(&[(from_folder, from_name, None), (to_folder, to_name, Some(inode))], replaced)
    }

    pub fn link(&mut self, from: &Path, to: &Path) -> Result<()> {
        let inode = self.resolve(from)?;
        let (folder, name, None) = self.slot(to)? else { return Err(ErrorKind::AlreadyExists.into()) };
        if self.entries(inode).is_ok() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        self.update(&[(folder, name, Some(inode))], None)
    }

    pub fn remove(&mut self, path: &Path, is_folder: bool) -> Result<()> {
        let (folder, name, inode) = self.slot(path)?;
        self.check_replaceable(inode.ok_or(ErrorKind::NotFound)?, is_folder)?;
        self.update(&[(folder, name, None)], inode)
    }

    pub fn sync(&mut self, path: &Path) -> Result<()> {
        let inode = self.resolve(path)?;
        match &mut self.nodes[inode] {
            Node::File { live, durable, .. } => *durable = live.clone(),
            Node::Folder { .. } => {
                self.persist(&mut |update| update.edits.iter().any(|edit| edit.0 == inode))
            }
        }
        Ok(())
    }

    /// Makes the chosen updates durable, and the earlier ones without which they make no sense.
    fn persist(&mut self, chosen: &mut dyn FnMut(&Update) -> bool) {
        let updates = std::mem::take(&mut self.unsynced);
        let (mut slots, mut emptied) = (BTreeSet::new(), BTreeSet::new());
        let mut persists = vec![false; updates.len()];
        for (index, update) in updates.iter().enumerate().rev() {
            let touched = || update.edits.iter().map(|(folder, name, _)| (*folder, name));
            if chosen(update) || touched().any(|slot| slots.contains(&slot) || emptied.contains(&slot.0)) {
                persists[index] = true;
                slots.extend(touched());
                emptied.extend(update.emptied);
            }
        }
        for (update, persists) in updates.into_iter().zip(persists) {
            if persists { self.edit(&update, true) } else { self.unsynced.push(update) }
        }
    }

    pub fn lose_power(&mut self, survives: &mut dyn FnMut() -> bool) {
        self.persist(&mut |_| survives());
        self.unsynced.clear();
        for node in &mut self.nodes {
            match node {
                Node::File { live, durable, .. } if live != durable && survives() => *durable = live.clone(),
                Node::File { live, durable, .. } => *live = durable.clone(),
                Node::Folder { live, durable } => *live = durable.clone(),
            }
        }
        self.boot += 1;
    }

    pub fn dump(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let mut paths = BTreeMap::new();
        let mut pending = vec![(PathBuf::from("/"), ROOT)];
        while let Some((path, inode)) = pending.pop() {
            let bytes = match &self.nodes[inode] {
                Node::File { live, .. } => Some(live.to_vec()),
                Node::Folder { live, .. } => {
                    pending.extend(live.iter().map(|(name, &inode)| (path.join(name), inode)));
                    None
                }
            };
            paths.insert(path, bytes);
        }
        paths
    }
}
