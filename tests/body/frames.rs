//! The scanner of WebSocket frames.

use levee::request::body::frames::FrameKind::*;
use levee::request::body::frames::{FrameKind, FrameScanner, Sender, close_frame};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

/// Each frame that is found, with where it starts.
fn scan(mut scanner: FrameScanner, bytes: &[u8], cuts: &[Index]) -> Vec<(FrameKind, usize)> {
    let mut ends: Vec<usize> = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).collect();
    ends.push(bytes.len());
    ends.sort_unstable();
    let (mut found, mut start) = (Vec::new(), 0);
    for end in ends {
        let mut chunk = &bytes[std::mem::replace(&mut start, end)..end];
        if !scanner.skip(chunk.len()) {
            while let Some(frame) = scanner.next(&mut chunk) {
                found.push((frame.kind, end - chunk.len() - frame.bytes_read));
            }
        }
    }
    found
}

fn client() -> FrameScanner {
    FrameScanner::new(Sender::Client)
}

fn kinds(scanner: FrameScanner, bytes: &[u8]) -> Vec<FrameKind> {
    scan(scanner, bytes, &[]).into_iter().map(|(kind, _)| kind).collect()
}

/// Its mask and its payload look like the first bytes of messages.
fn masked(first_byte: u8, length: usize) -> Vec<u8> {
    let header = match length {
        0..=125 => vec![first_byte, 0x80 | length as u8],
        126..=0xffff => [&[first_byte, 0xfe], &(length as u16).to_be_bytes()[..]].concat(),
        _ => [&[first_byte, 0xff], &(length as u64).to_be_bytes()[..]].concat(),
    };
    [header, vec![0x81; 4 + length]].concat()
}

#[test]
fn frames_that_break_the_protocol_end_the_scan() {
    let cases = [
        ("no mask", vec![0x81, 0x00]),
        ("a reserved opcode", masked(0x83, 0)),
        ("a reserved control opcode", masked(0x8b, 0)),
        ("a reserved bit", masked(0xa1, 0)),
        ("a continuation of nothing", masked(0x80, 1)),
        ("a message inside a message", [masked(0x01, 1), masked(0x81, 1)].concat()),
        ("a fragmented ping", masked(0x09, 0)),
        ("a long ping", masked(0x89, 126)),
        ("a compressed ping", masked(0xc9, 0)),
        ("a compressed continuation", [masked(0x41, 1), masked(0xc0, 1)].concat()),
        ("a length with its top bit set", vec![0x82, 0xff, 0x80, 0, 0, 0, 0, 0, 0, 0]),
    ];
    for (what, bytes) in cases {
        let found = kinds(client(), &[bytes, masked(0x81, 1)].concat());
        assert_eq!(found.last(), Some(&Broken), "{what}");
    }
    assert_eq!(kinds(FrameScanner::new(Sender::Origin), &masked(0x81, 0)), [Message, Broken]);
}

#[test]
fn only_an_extension_other_than_deflate_frees_the_reserved_bits() {
    for (extensions, kind) in
        [("permessage-deflate; client_max_window_bits=10", Broken), ("x-own", Message)]
    {
        let mut scanner = client();
        scanner.agree_on(extensions.as_bytes());
        assert_eq!(kinds(scanner, &masked(0xb1, 1)), [kind]);
    }
}

#[test]
fn a_close_frame_has_its_code_and_reason_under_the_mask() {
    assert_eq!(close_frame(1008, "no", None), b"\x88\x04\x03\xf0no");
    assert_eq!(close_frame(1008, "no", Some([1, 2, 3, 4])), b"\x88\x84\x01\x02\x03\x04\x02\xf2mk");
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// A message is its first byte and its fragments. A fragment is a length, and whether a ping follows.
    #[test]
    fn every_message_is_found_once_wherever_the_chunks_are_cut(
        messages in vec((
            select(&[0x01_u8, 0x02, 0x41][..]),
            vec((select(&[0_usize, 1, 125, 126, 65_535, 65_536][..]), any::<bool>()), 1..4),
        ), 1..6),
        cuts in vec(any::<Index>(), 0..20),
    ) {
        let (mut bytes, mut expected) = (Vec::new(), Vec::new());
        for (opening, fragments) in messages {
            for (position, &(length, has_ping)) in fragments.iter().enumerate() {
                let fin = if position + 1 == fragments.len() { 0x80 } else { 0 };
                if position == 0 {
                    expected.push((Message, bytes.len()));
                } else if length == 0 && fin == 0 {
                    expected.push((EmptyFragment, bytes.len()));
                }
                bytes.extend(masked(fin | if position == 0 { opening } else { 0 }, length));
                if has_ping {
                    expected.push((PingOrPong, bytes.len()));
                    bytes.extend(masked(0x89, 3));
                }
            }
        }
        prop_assert_eq!(scan(client(), &bytes, &cuts), expected);
    }

    /// These bytes make short frames, so that many cuts fall inside headers.
    #[test]
    fn any_bytes_give_the_same_frames_wherever_the_chunks_are_cut(
        bytes in vec(select(&[0x00_u8, 0x01, 0x80, 0x81, 0x82, 0x82, 0x88, 0x89, 0xfe, 0xff][..]), 0..60),
        cuts in vec(any::<Index>(), 0..40),
    ) {
        prop_assert_eq!(scan(client(), &bytes, &cuts), scan(client(), &bytes, &[]));
    }
}
