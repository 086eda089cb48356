//! What all ranks of a job know: where they are, and which messages they exchange in each round.

use millpond_replay::Pattern;

use crate::rng::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nature {
    /// No wildcard source, poll, choice or cancel.
    Deterministic,
    Racy,
    /// Racy, and the lengths of rank 0's messages tell which life sent them.
    Divergent,
}

#[derive(Debug)]
pub struct Message {
    pub from: u32,
    pub to: u32,
    pub tag: i32,
    pub round: u64,
    /// The round in which it is received. A later one leaves it unmatched at checkpoints.
    pub context: u64,
    pub is_synchronous: bool,
}

impl Message {
    pub fn matches(&self, pattern: &Pattern) -> bool {
        self.context == pattern.context
            && pattern.source.is_none_or(|source| source == self.from)
            && pattern.tag.is_none_or(|tag| tag == self.tag)
    }
}

pub struct Job {
    pub nature: Nature,
    /// By rank.
    pub sites: Vec<usize>,
    /// By rank, the round in which its start-up ends. It may never come.
    pub resumes: Vec<u64>,
    pub checkpoints_kept: usize,
    pub rounds: u64,
    pub messages: Vec<Message>,
}

impl Job {
    pub fn draw(rng: &Rng) -> Self {
        let nature = match rng.within(0..=9) {
            0 => Nature::Divergent,
            1 | 2 => Nature::Deterministic,
            _ => Nature::Racy,
        };
        let (size, rounds) = (rng.within(2..=6), rng.within(2..=10));
        let count = rng.within(1..=size.min(3));
        let site = |rank| if rank < count { rank } else { rng.within(0..=count - 1) };
        let mut sites: Vec<_> = (0..size).map(|rank| site(rank) as usize).collect();
        let mut resumes: Vec<_> = (0..size).map(|_| rng.scaled(rounds, 3)).collect();
        if nature == Nature::Divergent {
            // Nobody can tell that a rank has changed at a checkpoint, or if the witnesses are lost with it.
            resumes[0] = u64::MAX;
            sites = (0..size).map(|rank| rank.min(1) as usize).collect();
        }
        let draw_message = |_| {
            let [from, to] = [(); 2].map(|()| rng.within(0..=size - 1) as u32);
            let to = if nature == Nature::Divergent && from == 0 { to.max(1) } else { to };
            let round = rng.within(0..=rounds - 1);
            let context = if rng.one_in(4) { rng.within(round..=rounds - 1) } else { round };
            let is_synchronous = context == round && rng.one_in(4);
            Message { from, to, tag: rng.within(0..=2) as i32, round, context, is_synchronous }
        };
        let messages = (0..size + rng.scaled(4 * size * rounds, 2)).map(draw_message).collect();
        Self { nature, sites, resumes, checkpoints_kept: rng.within(1..=2) as usize, rounds, messages }
    }

    pub fn size(&self) -> u32 {
        self.sites.len() as u32
    }

    pub fn site_count(&self) -> usize {
        self.sites.iter().max().map_or(0, |last| last + 1)
    }

    pub fn ranks_of(&self, site: usize) -> impl Iterator<Item = u32> {
        (0..self.size()).filter(move |&rank| self.sites[rank as usize] == site)
    }
}
