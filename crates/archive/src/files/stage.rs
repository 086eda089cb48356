//! Carries out a drain's orders for files as far as can be done before the journal record.

use std::{
    collections::BTreeSet,
    fs::File,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Component, Path, PathBuf},
};

use millpond_model::{Error, Result, bail};
use millpond_protocol::file::{Base, Content, Order, Placed, Stamp, Version};

use super::{
    Domains, FileSource, staged_file, stamp_at, stamp_of,
    write::{copy_base, copy_file, open_anyway, set_mode, set_modified, write_in_place, write_runs},
};
use crate::{
    Directory,
    disk::close,
    fs::{Fs, FsExt, IoResult},
    layout::GATE,
};

/// A domain is the smallest multiple of the file's stripe that has at least this many bytes.
const DOMAIN_BYTES_MIN: u64 = 8 << 20;
const CHANGED: &str = "another program has changed it in the directory meanwhile";

struct Filer<'a> {
    directory: &'a Directory,
    batch: &'a Path,
    source: &'a mut dyn FileSource,
    buffer: Vec<u8>,
    /// The orders whose bases could not be used.
    baseless: BTreeSet<usize>,
}

impl Directory {
    /// The first phase gives each server its domains of the files, and in the second they all write.
    pub fn stage_files(
        &self,
        batch: &Path,
        orders: &[Order],
        source: &mut dyn FileSource,
    ) -> Result<Vec<Placed>> {
        let mut filer =
            Filer { directory: self, batch, source, buffer: Vec::new(), baseless: BTreeSet::new() };
        let contents =
            || orders.iter().enumerate().filter_map(|(index, own)| Some((index, own.content.as_ref()?)));
        filer.write_anew(contents().filter(|(_, content)| content.in_place.is_none()).collect())?;
        // Before anything changes in place, which would look like another program's doing.
        let judged: Vec<_> = orders.iter().map(|order| filer.judge(order)).collect::<Result<_>>()?;
        let mut changed = BTreeSet::new();
        for (index, content) in contents().filter(|(_, content)| content.in_place.is_some()) {
            changed.extend(filer.change_base(index, &orders[index], content, judged[index].1.is_some())?);
        }
        let place = |(index, (order, (mut found, mut obstacle))): (usize, (&Order, (_, Option<String>)))| {
            let (staged, path) = (batch.join(staged_file(index)), self.layout.file(&order.path));
            if changed.contains(&path) {
                found = filer.stamp(&path)?;
            }
            if filer.baseless.contains(&index) {
                obstacle = Some(format!("{CHANGED}, so only the changes to it are left"));
            }
            let version = |content: &Content| {
                let stamp = filer.stamp(&staged)?.or(found);
                let gone =
                    || Error::io(format_args!("cannot drain {}", order.path), std::io::ErrorKind::NotFound);
                Ok(Version { file: content.file, edited: content.edited, stamp: stamp.ok_or_else(gone)? })
            };
            let version = order.content.as_ref().map(version).transpose()?;
            Ok(Placed { path: order.path.clone(), found, guard: order.guard, version, obstacle })
        };
        orders.iter().zip(judged).enumerate().map(place).collect()
    }

    /// Writes and syncs domains of files that the root has made in its batch.
    pub fn fill_files(&self, domains: &Domains, source: &mut dyn FileSource) -> Result<()> {
        let mut buffer = Vec::new();
        for own in domains.chunk_by(|a, b| a.0 == b.0) {
            if !own[0].0.components().all(|part| matches!(part, Component::Normal(_))) {
                bail!(Invalid, "the share of {} is malformed", own[0].0.display());
            }
            let path = self.layout.stagings().join(&own[0].0);
            let file = File::options().write(true).open(&path).cannot("open", &path)?;
            own.iter()
                .try_for_each(|(_, map)| write_runs((&file, &path), map, source, &mut buffer, &|| Ok(())))?;
            close(file).cannot("write", &path)?;
        }
        // The newest first: its commit takes all the others' with it.
        let mut files = domains.chunk_by(|a, b| a.0 == b.0).rev();
        files.try_for_each(|own| self.fs.flush(&self.layout.stagings().join(&own[0].0)))
    }
}

impl Filer<'_> {
    fn stamp(&self, path: &Path) -> Result<Option<Stamp>> {
        Ok(stamp_at(path).cannot("examine", path)?.map(|(stamp, _)| stamp))
    }

    fn open_base(&self, Base { path, stamp, guard }: &Base) -> Option<File> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = open_anyway(&self.directory.layout.file(path), &options).ok()?;
        let metadata = file.metadata().ok()?;
        (metadata.is_file() && guard.admits(Some(*stamp), stamp_of(&metadata))).then_some(file)
    }

    /// Writes these versions in the batch. A file that a server may still be writing is never used.
    fn write_anew(&mut self, mut left: Vec<(usize, &Content)>) -> Result<()> {
        let stagings = self.directory.layout.stagings();
        while !left.is_empty() {
            let (tag, mut domains) = (self.source.tag(), Domains::new());
            let folder = self.batch.strip_prefix(&stagings).expect("a batch is in a staging folder");
            let draft = |index: usize| folder.join(format!("draft-{index}-{tag:x}"));
            for &(index, content) in &left {
                let bytes = self.create(&stagings.join(draft(index)), index, content)?;
                domains.extend(content.map.parts(bytes).map(|domain| (draft(index), domain)));
            }
            let own = self.source.share_out(domains);
            self.directory.fill_files(&own, self.source)?;
            let unfinished: BTreeSet<PathBuf> = self.source.gather().into_iter().collect();
            for (index, content) in std::mem::take(&mut left).into_iter().rev() {
                let path = stagings.join(draft(index));
                if unfinished.contains(&draft(index)) {
                    self.directory.fs.remove_tree(&path)?;
                    left.push((index, content));
                } else {
                    self.finish(&path, index, content)?;
                }
            }
        }
        Ok(())
    }

    /// Makes a file of the version's size with what shows of its base. Returns the size of its domains.
    fn create(
        &mut self,
        path: &Path,
        index: usize,
        Content { attributes, base, map, .. }: &Content,
    ) -> Result<u64> {
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(path).cannot("create", path)?;
        file.set_len(attributes.size).cannot("write", path)?;
        if let Some(base) = base.as_ref().filter(|_| map.part(0..map.base_bytes).run_bytes() < map.base_bytes)
        {
            match self.open_base(base) {
                Some(base) => copy_base(&base, &file, map.base_bytes).cannot("write", path)?,
                None => _ = self.baseless.insert(index),
            }
        }
        // Lustre and GPFS give their stripe or block here.
        let stripe_bytes = file.metadata().cannot("examine", path)?.blksize().max(1);
        close(file).cannot("write", path)?;
        Ok(DOMAIN_BYTES_MIN.next_multiple_of(stripe_bytes))
    }

    fn finish(&self, draft: &Path, index: usize, content: &Content) -> Result<()> {
        let file = File::open(draft).cannot("open", draft)?;
        set_modified(draft, content.attributes.modified)?;
        set_mode(draft, content.attributes.mode)?;
        file.sync_all().cannot("sync", draft)?;
        self.directory.fs.shift(draft, &self.batch.join(staged_file(index)))
    }

    /// What is at the order's path, and why that must be left alone.
    fn judge(&self, order: &Order) -> Result<(Option<Stamp>, Option<String>)> {
        let Directory { fs, layout, .. } = self.directory;
        let path = layout.file(&order.path);
        let folder = path.parent().expect("it is in the store");
        if order.path.is_hidden() {
            fs.ensure_dir(folder)?;
            fs.flush(&layout.hidden())?;
        }
        let found = match stamp_at(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
                return Ok((None, Some(format!("its folder cannot be entered: {cause}"))));
            }
            found => found.cannot("examine", &path)?,
        };
        let stays = order.content.as_ref().is_some_and(|content| {
            content.in_place.is_some() && content.base.as_ref().is_some_and(|base| base.path == order.path)
        });
        let device = fs.stat(self.batch).cannot("examine", self.batch)?.device;
        let obstacle = match (&found, std::fs::metadata(folder).if_present().cannot("examine", folder)?) {
            (Some((stamp, about)), _) if !about.is_file() || !order.guard.admits(order.expected, *stamp) => {
                Some(CHANGED.to_owned())
            }
            (None, _) if order.content.is_none() => None,
            (_, Some(about)) if about.is_dir() && about.dev() == device => {
                let refusal = fs.check_writable(folder).err().filter(|_| !stays);
                refusal.map(|cause| format!("its folder cannot be changed: {cause}"))
            }
            _ => Some("its folder has gone, or is on another file system".to_owned()),
        };
        Ok((found.map(|(stamp, _)| stamp), obstacle))
    }

    /// Makes the edits in the base, and links that into the batch if it is to move. Returns its path.
    fn change_base(
        &mut self,
        index: usize,
        order: &Order,
        content: &Content,
        is_hindered: bool,
    ) -> Result<Option<PathBuf>> {
        let (base, how) = content.base.as_ref().zip(content.in_place).expect("it is changed in place");
        let path = self.directory.layout.file(&base.path);
        let found = stamp_at(&path).ok().flatten().filter(|(_, about)| about.is_file());
        if !found.is_some_and(|(stamp, _)| base.guard.admits(Some(base.stamp), stamp)) {
            self.baseless.insert(index);
            return self.write_anew(vec![(index, content)]).map(|()| None);
        }
        // Nothing can fence a write in place. This narrows the time in which a replaced root may make one.
        let (fs, gate) = (&self.directory.fs, self.batch.with_file_name(GATE));
        let may_write = || fs.stat(&gate).cannot("examine", &gate).map(drop);
        write_in_place(
            (&path, base.stamp.attributes.size),
            (content, how),
            self.source,
            &mut self.buffer,
            &may_write,
        )?;
        let staged = self.batch.join(staged_file(index));
        if (base.path != order.path || is_hindered) && fs.link(&path, &staged).is_err() {
            // NFS can report a failure for a link that it has made, and a copy onto that would empty the base.
            fs.remove_tree(&staged)?;
            copy_file(&path, &staged).cannot("copy", &path)?;
            set_modified(&staged, content.attributes.modified)?;
            fs.flush(&staged)?;
        }
        Ok(Some(path))
    }
}
