//! Estimates how many tokens a text has, with no tokenizer.

/// The weights below are in 24ths of a token.
const PARTS_PER_TOKEN: u64 = 24;
/// English has four to five bytes in a token. A space counts as a letter.
const LETTER: u64 = 6;
/// Digits and punctuation seldom merge with more than one neighbour.
const SYMBOL: u64 = 16;
/// A Chinese character has three bytes, and is about one token.
const NOT_ASCII: u64 = 9;

/// The size of some text. It is the same however the text was cut into pieces.
#[derive(Clone, Copy, Debug, Default)]
pub struct TextSize {
    parts: u64,
}

impl TextSize {
    pub fn add(&mut self, text: &[u8]) {
        let weight = |byte: &u8| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b' ' => LETTER,
            0x80.. => NOT_ASCII,
            _ => SYMBOL,
        };
        self.parts += text.iter().map(weight).sum::<u64>();
    }

    pub fn tokens(self) -> u64 {
        self.parts.div_ceil(PARTS_PER_TOKEN)
    }
}

/// The estimate for text of which only the length is known.
pub fn in_unread_text(bytes: u64) -> u64 {
    bytes.div_ceil(3)
}
