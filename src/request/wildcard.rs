//! Text patterns in which `*` stands for any text, and letter case is ignored.

use memchr::memmem;

use crate::prelude::*;

/// A pattern with at least one `*`, as the pieces of text around its stars.
#[derive(Clone, Debug)]
pub struct Wildcard {
    start: Vec<u8>,
    middle: Vec<Vec<u8>>,
    end: Vec<u8>,
}

impl Wildcard {
    /// `None` if the pattern, which is in lower case, has no `*`.
    pub fn new(folded: &[u8]) -> Option<Wildcard> {
        let mut pieces = folded.split(|&byte| byte == b'*').map(<[u8]>::to_vec);
        let (start, end) = (pieces.next()?, pieces.next_back()?);
        Some(Wildcard { start, middle: pieces.filter(|piece| !piece.is_empty()).collect(), end })
    }

    /// The first place that fits a piece leaves the most room for the later ones. So nothing is tried
    /// twice, and the time is linear in the length of the text.
    pub fn matches(&self, folded: &[u8]) -> bool {
        let between =
            folded.strip_prefix(&*self.start).and_then(|rest| rest.strip_suffix(&*self.end));
        let Some(between) = between else { return false };
        let mut pieces = self.middle.iter();
        pieces
            .try_fold(between, |rest, piece| rest.get(memmem::find(rest, piece)? + piece.len()..))
            .is_some()
    }

    /// The longest text that every match contains. It is empty if the pattern matches everything.
    pub fn longest_piece(&self) -> &[u8] {
        let pieces = [&self.start, &self.end].into_iter().chain(&self.middle);
        pieces.map(Vec::as_slice).max_by_key(|piece| piece.len()).unwrap_or_default()
    }
}
