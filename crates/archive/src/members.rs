//! How servers find each other, and how one of them comes to hold the directory.

use std::path::PathBuf;

use millpond_model::{ClusterId, ErrorKind, Result};
use millpond_protocol::{
    journal::{Card, Change, Contact, Contents, Mark, Reign},
    node::{Claim, Opening, Survey},
};

use crate::{
    Directory, Epoch, NoSteps,
    fs::{Fs, FsExt, IoResult, is_absent, is_stale},
    layout::OVERFLOW,
    sealed,
};

fn prefix_of(uid: u32, node: &str) -> String {
    format!("{uid}-{:08x}-", sealed::crc32c(node.as_bytes()))
}

impl<F: Fs> Directory<F> {
    /// A server's card replaces that of the last in its place.
    fn card_path(&self, card: &Card) -> PathBuf {
        self.layout.cards().join(format!("{}{}", prefix_of(card.uid, &card.node), card.slot))
    }

    /// It is not synced, because a power loss ends the server too.
    pub fn post_card(&self, card: &Card) -> Result<()> {
        self.check_current()?;
        self.fs.ensure_dir(&self.layout.cards())?;
        let (path, bytes) = (self.card_path(card), sealed::seal("a server's card", card)?);
        let draft = path.with_extension("new");
        self.fs.remove_tree(&draft)?;
        let post = || self.fs.write_new(&draft, &bytes).and_then(|()| self.fs.rename(&draft, &path));
        // A cluster that begins or ends just now clears the folder, drafts included.
        let posted =
            post().or_else(|cause| if is_absent(&cause) || is_stale(&cause) { post() } else { Err(cause) });
        posted.inspect_err(|_| drop(self.fs.remove_file(&draft))).cannot("write", &path)
    }

    /// Of servers that run, or that did not retire. One that is unreadable is left out.
    pub fn cards(&self) -> Result<Vec<Card>> {
        self.cards_named("")
    }

    /// Those of one user's node, and of any whose name has the same hash.
    pub fn cards_near(&self, uid: u32, node: &str) -> Result<Vec<Card>> {
        self.cards_named(&prefix_of(uid, node))
    }

    fn cards_named(&self, prefix: &str) -> Result<Vec<Card>> {
        let names = self.fs.names(&self.layout.cards())?;
        let read = |name: &String| sealed::read(&self.fs, &self.layout.cards().join(name)).ok()?;
        Ok(names
            .iter()
            .filter(|name| name.starts_with(prefix) && !name.contains('.'))
            .filter_map(read)
            .collect())
    }

    /// Removes a server's card and its overflow.
    pub fn remove_member(&self, card: &Card) -> Result<()> {
        let posted: Option<Card> = sealed::read(&self.fs, &self.card_path(card)).ok().flatten();
        if posted.is_some_and(|posted| posted.server == card.server) {
            self.fs.remove_tree(&self.card_path(card))?;
        }
        self.remove_overflow(card.buffer)
    }

    /// Removes all that other servers left, once their cluster is over.
    pub fn remove_members_but(&self, own: &Card) -> Result<()> {
        let (cards, stagings) = (self.layout.cards(), self.layout.stagings());
        let others = self
            .fs
            .names(&cards)?
            .into_iter()
            .map(|name| cards.join(name))
            .filter(|path| *path != self.card_path(own));
        let overflows = self.fs.names(&stagings)?.into_iter().filter(|name| name.starts_with(OVERFLOW));
        others
            .chain(overflows.map(|name| stagings.join(name)))
            .try_for_each(|path| self.fs.remove_tree(&path))
    }

    /// The caller corrects the result by what its node's locks show.
    pub fn survey(&self, own: &Card) -> Result<Survey> {
        if !self.is_current()? {
            return Ok(Survey::default());
        }
        let (mut epoch, mark) = (self.newest_epoch()?, self.journal()?.contents().mark.clone());
        if let Some(epoch) = &mut epoch {
            epoch.ended |=
                epoch.contact.as_ref().is_some_and(|contact| contact.card.path_hash != own.path_hash);
        }
        let mut cards = self.cards()?;
        if !cards.contains(own) {
            // A full directory must not keep it from its root.
            let _ = self.post_card(own);
        }
        cards.retain(|card| {
            card.buffer != own.buffer && (card.path_hash, card.uid) == (own.path_hash, own.uid)
        });
        Ok(Survey { epoch, mark, cards })
    }

    /// Wins an epoch, if the directory bears the claim out.
    pub fn claim(&self, card: &Card, claim: Claim) -> Result<Option<(Epoch<F>, Opening)>> {
        let is_borne_out = |contents: &Contents| match (claim, &contents.mark) {
            (Claim::Lead(cluster, reign), Some(mark)) => {
                (mark.cluster, mark.generation) == (cluster, reign.generation)
            }
            (Claim::Recover { cluster, .. }, Some(mark)) => mark.cluster == cluster,
            (claim, _) => matches!(claim, Claim::Found { .. }),
        };
        let (number, cluster, reign) = match claim {
            Claim::Lead(cluster, reign) => {
                // Winning fences the holder, so a deposed leader must not even try.
                let newest = self.newest_epoch()?;
                // An epoch that set out to recover, and did not mark the journal, changed nothing.
                let last_reign = newest.as_ref().and_then(|epoch| Some(epoch.contact.as_ref()?.reign));
                let last_reign = last_reign.filter(|last| last.generation == reign.generation);
                if last_reign > Some(reign) || !is_borne_out(self.journal()?.contents()) {
                    return Ok(None);
                }
                (newest.map_or(1, |epoch| epoch.number + 1), cluster, reign)
            }
            Claim::Found { epoch } => (epoch, ClusterId(card.server.0), Reign { generation: epoch, term: 0 }),
            Claim::Recover { epoch, cluster } => (epoch, cluster, Reign { generation: epoch, term: 0 }),
        };
        if matches!(claim, Claim::Found { .. }) {
            // Whoever made the store may have died just before it synced this.
            self.fs.flush(&self.layout.hidden())?;
        }
        let Some(mut epoch) = self.begin_epoch(&Contact { epoch: number, reign, card: card.clone() })? else {
            return Ok(None);
        };
        let contents = epoch.contents().clone();
        let mark = Change::Mark(Some(Mark { cluster, generation: number, card: card.clone() }));
        let marked = match claim {
            _ if !is_borne_out(&contents) => Ok(false),
            Claim::Lead(..) => Ok(true),
            _ => match epoch.commit(&[mark], &mut NoSteps) {
                // It was slow, and another has won since.
                Err(error) if error.kind() == ErrorKind::Conflict => Ok(false),
                committed => committed.map(|()| true),
            },
        };
        if marked != Ok(true) {
            let _ = epoch.end();
            return marked.map(|_| None);
        }
        if matches!(claim, Claim::Found { .. }) && contents.mark.is_some() {
            let _ = self.remove_members_but(card);
        }
        if matches!(claim, Claim::Found { .. }) {
            self.sweep_joints(&contents);
        }
        let (waiters, unfinished) = (epoch.take_waiters(), epoch.has_unfinished());
        Ok(Some((epoch, Opening { epoch: number, cluster, contents, waiters, unfinished })))
    }
}
