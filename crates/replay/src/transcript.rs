//! What a rank has printed on one stream, so that its next life does not print it again.
//!
//! Lines are compared, not bytes counted: a program that resumes may say so, and some lines hold a process id.

use xxhash_rust::xxh3::xxh3_64;

/// A longer line is passed on in pieces.
const PIECE_BYTES_MAX: usize = 64 << 10;
/// After so many more new lines than there are old ones left, the replay is taken to be over.
const NEW_LINES_MAX: usize = 16;

/// A line, or as much of one as was passed on at once: its length, and 44 bits of its hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece(pub u64);

impl Piece {
    fn of(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes) << 20 | bytes.len() as u64)
    }

    fn len(self) -> usize {
        (self.0 & 0xf_ffff) as usize
    }
}

#[derive(Default)]
pub struct Transcript {
    pieces: Vec<Piece>,
    /// The piece that this life is expected to print next.
    position: usize,
    /// What it has printed in place of that.
    unexpected: Vec<Piece>,
    held: Vec<u8>,
}

impl Transcript {
    pub fn new(pieces: Vec<Piece>) -> Self {
        Self { pieces, ..Self::default() }
    }

    /// It only grows. What is new must be stored before the text is shown.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn position(&self) -> u64 {
        self.position as u64
    }

    /// For a new life, and for its jump to a checkpoint.
    pub fn go_to(&mut self, position: u64) {
        self.position = self.pieces.len().min(position as usize);
        self.unexpected.clear();
        self.held.clear();
    }

    pub fn holds_text(&self) -> bool {
        !self.held.is_empty() && self.position == self.pieces.len()
    }

    /// Returns what is to be shown. An unfinished line is held, unless `flush`.
    pub fn take(&mut self, text: &[u8], flush: bool) -> Vec<u8> {
        let mut all = std::mem::take(&mut self.held);
        all.extend(text);
        let (mut rest, mut shown) = (&all[..], Vec::new());
        while !rest.is_empty() {
            // Each unexpected line may have stood for an old one. Looking twice as far also gets past old lines for
            // which none stands.
            let candidates = self.pieces[self.position..].iter().take(2 * self.unexpected.len() + 1);
            let repeats = |piece: &Piece| rest.get(..piece.len()).is_some_and(|it| Piece::of(it) == *piece);
            if let Some((passed, piece)) = candidates.enumerate().find(|(_, piece)| repeats(piece)) {
                rest = &rest[piece.len()..];
                self.position += passed + 1;
                self.unexpected.clear();
                continue;
            }
            let most = &rest[..rest.len().min(PIECE_BYTES_MAX)];
            let len = match most.iter().position(|&byte| byte == b'\n') {
                Some(end) => end + 1,
                None if flush || most.len() == PIECE_BYTES_MAX => most.len(),
                None => break,
            };
            shown.extend(&rest[..len]);
            self.unexpected.push(Piece::of(&rest[..len]));
            rest = &rest[len..];
            let left = self.pieces.len() - self.position;
            if left == 0 || self.unexpected.len() > left + NEW_LINES_MAX {
                self.pieces.append(&mut self.unexpected);
                self.position = self.pieces.len();
            }
        }
        self.held = rest.to_vec();
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(transcript: &mut Transcript, text: &str) -> String {
        let bytes = text.bytes().flat_map(|byte| transcript.take(&[byte], false));
        String::from_utf8(bytes.collect()).unwrap()
    }

    #[test]
    fn a_replay_shows_only_what_is_new() {
        let mut transcript = Transcript::default();
        assert_eq!(shown(&mut transcript, "pid 1\ntick\ntick\nti"), "pid 1\ntick\ntick\n");
        transcript.go_to(0);
        assert_eq!(shown(&mut transcript, "pid 2\ntick\ntick\ntick\nwait"), "pid 2\ntick\n");
        assert_eq!(transcript.take(&[], true), b"wait");
        transcript.go_to(2);
        assert_eq!(shown(&mut transcript, "resumed\ntick\ntick\nwaited\n"), "resumed\ned\n");
    }

    #[test]
    fn a_replay_that_leaves_out_a_line_finds_its_place_again() {
        let mut transcript = Transcript::default();
        shown(&mut transcript, "no restart file\n1\n2\n3\n");
        transcript.go_to(0);
        assert_eq!(shown(&mut transcript, "1\n2\n3\n4\n"), "1\n4\n");
    }

    #[test]
    fn a_line_that_never_comes_again_holds_up_no_later_one() {
        let mut transcript = Transcript::default();
        shown(&mut transcript, "pid 1\n");
        let lines: String = (0..100).map(|number| format!("{number}\n")).collect();
        for (pid, expected) in [("pid 2\n", &lines[..]), ("pid 3\n", "")] {
            transcript.go_to(0);
            assert_eq!(shown(&mut transcript, &format!("{pid}{lines}")), format!("{pid}{expected}"));
        }
    }
}
