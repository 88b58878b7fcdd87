//! The `Authorization` header, read as loosely as origins read it.

use alloc::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::split_at_byte;
use crate::prelude::*;

pub const HEADER: &str = "authorization";

const BEARER: &[u8] = b"Bearer";
const TOKEN: &[u8] = b"Token";
const BASIC: &[u8] = b"Basic";

/// The token of each set of credentials in one header, or `None` for another scheme.
/// Envoy joins repeats of the header with commas, which no token holds.
pub fn bearer_tokens(header: &[u8]) -> impl Iterator<Item = Option<&[u8]>> + Clone {
    let pieces = header.split(|&byte| byte == b',').map(scheme_and_rest).enumerate();
    // In `Token token="a", nonce="b"`, the second piece is a parameter of the first.
    let credentials = pieces.filter(|(place, (scheme, _))| *place == 0 || !scheme.contains(&b'='));
    let tokens =
        credentials.map(|(_, (scheme, rest))| has_token(scheme, rest).then(|| token(rest)));
    let another = later_token(header).filter(|later| tokens.clone().all(|one| one != Some(*later)));
    tokens.chain(another.map(Some))
}

/// Laravel takes what follows the last `Bearer `, wherever in the header that stands.
fn later_token(header: &[u8]) -> Option<&[u8]> {
    let ends_scheme = |at: &usize| {
        header.get(*at) == Some(&b' ') && header.get(at - BEARER.len()..*at).is_some_and(is_bearer)
    };
    let space = (BEARER.len() + 1..header.len()).rfind(ends_scheme)?;
    header.get(space..)?.split(|&byte| byte == b',').next().map(token)
}

/// What names the header's counter: one spelling for all that an origin takes for the same
/// credentials. `None` if origins would disagree on which token it holds.
pub fn for_counting(header: &[u8]) -> Option<Cow<'_, [u8]>> {
    let (scheme, rest) = scheme_and_rest(header);
    let mut tokens = bearer_tokens(header).flatten();
    match tokens.next() {
        Some(first) => {
            let is_hidden = first.is_empty() && !rest.is_empty();
            let is_clear =
                has_token(scheme, rest) && !is_hidden && tokens.all(|other| other == first);
            is_clear.then(|| [BEARER, b" ", first].concat().into())
        }
        None if scheme.eq_ignore_ascii_case(BASIC) => {
            Some([BASIC, b" ", &canonical_base64(rest)].concat().into())
        }
        None => Some(header.into()),
    }
}

/// Each key that an origin could read in a header's Basic credentials. The list is empty for another scheme.
pub fn basic_keys(header: &[u8]) -> Vec<Vec<u8>> {
    let is_basic = |credentials: &[u8]| scheme_and_rest(credentials).0.eq_ignore_ascii_case(BASIC);
    // Envoy joins repeats of the header with commas, and an origin may or may not split them again.
    let pieces = header.split(|&byte| byte == b',');
    if !pieces.clone().any(is_basic) {
        return Vec::new();
    }
    let mut keys = Vec::new();
    for credentials in pieces.chain(header.contains(&b',').then_some(header)) {
        let encoded = if is_basic(credentials) { scheme_and_rest(credentials).1 } else { &[] };
        // Node's decoder also takes the alphabet for URLs, and PHP's reads on after padding.
        let lenient = encoded.iter().filter(|&&byte| byte != b'=').map(|&byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            _ => byte,
        });
        keys.extend([name_or_password(encoded), name_or_password(&lenient.collect::<Vec<u8>>())]);
    }
    keys
}

fn name_or_password(encoded: &[u8]) -> Vec<u8> {
    let credentials = BASE64.decode(canonical_base64(encoded)).unwrap_or_default();
    let (name, password) = split_at_byte(&credentials, b':');
    if name.is_empty() { password.into() } else { name.into() }
}

/// The decoders of Ruby and Python skip foreign characters, and ignore the last one's spare bits.
fn canonical_base64(text: &[u8]) -> Vec<u8> {
    const ALPHABET: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut digits = Vec::new();
    for byte in text {
        let is_padding = *byte == b'=' && digits.len() % 4 >= 2;
        if is_padding {
            break;
        }
        digits.extend(ALPHABET.iter().position(|letter| letter == byte));
    }
    match (digits.len() % 4, digits.last_mut()) {
        (1, _) => digits.truncate(digits.len() - 1),
        (2, Some(last)) => *last &= 0b11_0000,
        (3, Some(last)) => *last &= 0b11_1100,
        _ => {}
    }
    let mut canonical: Vec<u8> =
        digits.iter().filter_map(|&digit| ALPHABET.get(digit)).copied().collect();
    canonical.resize(canonical.len().next_multiple_of(4), b'=');
    canonical
}

/// The whole header as an API key. A directory knows the hash of the text that was issued, so only
/// the scheme's letter case and the space after it are put right.
pub fn usual_spelling(header: &[u8]) -> Cow<'_, [u8]> {
    let (scheme, rest) = scheme_and_rest(header);
    match [BEARER, TOKEN, BASIC].into_iter().find(|usual| usual.eq_ignore_ascii_case(scheme)) {
        Some(usual) if !rest.is_empty() => [usual, b" ", rest].concat().into(),
        _ => header.into(),
    }
}

fn scheme_and_rest(credentials: &[u8]) -> (&[u8], &[u8]) {
    let mut halves = credentials.trim_ascii().splitn(2, u8::is_ascii_whitespace);
    (halves.next().unwrap_or_default(), halves.next().unwrap_or_default().trim_ascii())
}

/// Rails takes either scheme for the other. `Token realm="a", id="b"` is some other origin's, and
/// all its clients may have that first parameter in common.
fn has_token(scheme: &[u8], rest: &[u8]) -> bool {
    // A token in Base64 has equals signs only at its end.
    let is_parameter =
        || token(rest).windows(2).any(|pair| matches!(pair, [b'=', next] if *next != b'='));
    is_bearer(scheme) || (scheme.eq_ignore_ascii_case(TOKEN) && !is_parameter())
}

fn is_bearer(word: &[u8]) -> bool {
    word.eq_ignore_ascii_case(BEARER)
}

/// Code that splits the header at spaces never sees a second word. Rails also stops at a semicolon,
/// and takes `token="a"` for `a`. A client may write the scheme twice, which Laravel forgives.
fn token(rest: &[u8]) -> &[u8] {
    let mut words = rest.split(|byte| byte.is_ascii_whitespace() || *byte == b';');
    let word = words.find(|word| !word.is_empty() && !is_bearer(word)).unwrap_or_default();
    let value = word.strip_prefix(b"token=").unwrap_or(word);
    let value = value.strip_prefix(b"\"").unwrap_or(value);
    value.strip_suffix(b"\"").unwrap_or(value)
}
