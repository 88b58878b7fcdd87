use levee::request::body::llm::{Charge, Estimate, Measure, Price, Prices, Usage, millionths};

use crate::support::*;

/// In whole units of the currency for a million tokens, which is millionths for one token.
fn price(input: u64, output: u64) -> Price {
    Price::new(input * 1_000_000, output * 1_000_000, None, None)
}

fn prices() -> Prices {
    let mut prices = Prices::default();
    for (pattern, input, output) in [
        ("gpt-x-mini*", 1, 2),
        ("gpt-x*", 5, 20),
        ("gpt-x", 4, 16),
        ("*claude*", 3, 90),
        ("us.anthropic.claude-x*", 6, 60),
        ("o1", 30, 40),
        ("tie*", 1, 9),
        ("*eak", 8, 2),
    ] {
        prices.insert(pattern, price(input, output));
    }
    prices
}

#[test]
fn the_most_specific_pattern_decides_and_an_unpriced_model_pays_the_highest_prices() {
    for (model, expected) in [
        (Some("gpt-x"), price(4, 16)),
        (Some("gpt-x-audio"), price(5, 20)),
        (Some("GPT-X-Mini-2"), price(1, 2)),
        (Some("tiebreak"), price(8, 9)),
        (Some("o1-pro"), price(30, 90)),
        (None, price(30, 90)),
    ] {
        assert_eq!(prices().of(model), expected, "{model:?}");
    }
}

#[test]
fn a_call_is_priced_as_the_model_that_answered() {
    for (requested, reported, cost) in [
        ("gpt-x-mini", Some("o1"), 30),
        ("gpt-x", Some("gpt-x-audio"), 5),
        ("gpt-x", Some("gpt-x-2026-01-31"), 4),
        ("gpt-x", None, 4),
        ("us.anthropic.claude-x-v1:0", Some("claude-x"), 6),
    ] {
        let estimate = Estimate { model: Some(requested.into()), ..reserved() };
        let charge = Charge::Reported(Usage { model: reported.map(String::from), ..usage(1, 0) });
        assert_eq!(
            Measure::Money.settle(&charge, &estimate, &prices()),
            cost,
            "{requested} {reported:?}"
        );
    }
}

#[test]
fn cached_tokens_have_their_own_prices_whose_defaults_are_never_too_low() {
    let usage = Usage { cached_input: 600, cache_write: 300, ..usage(1_000, 10) };
    let stated = Price::new(2_500_000, 10_000_000, Some(1_250_000), Some(3_000_000));
    assert_eq!(stated.cost(&usage), 250 + 750 + 900 + 100);
    assert_eq!(price(2, 10).cost(&usage), 200 + 1_200 + 1_200 + 100);
}

#[test]
fn money_rounds_up_once_and_saturates() {
    assert_eq!(Price::new(1, 1, None, None).cost(&usage(1, 1)), 1);
    assert_eq!(price(0, 0).cost(&usage(9, 9)), 0);
    assert_eq!(
        Price::new(u64::MAX, u64::MAX, None, None).cost(&usage(u64::MAX, u64::MAX)),
        u64::MAX
    );
}

#[test]
fn amounts_are_read_exactly() {
    for (text, amount) in [
        ("2.5", Some(2_500_000)),
        ("0.07", Some(70_000)),
        ("1E+3", Some(1_000_000_000)),
        ("375e-4", Some(37_500)),
        ("1e-30", Some(1)),
        ("0e999", Some(0)),
        ("1e999", Some(u64::MAX)),
        ("-1", None),
        ("", None),
    ] {
        assert_eq!(millionths(text), amount, "{text}");
    }
}

#[test]
fn each_measure_reserves_and_settles_in_its_own_units() {
    let estimate = Estimate { model: Some("gpt-x".into()), ..reserved() };
    let charge = Charge::Estimated(usage(10, 3));
    for (measure, reserved, settled) in [
        (Measure::Tokens, 5_077, 13),
        (Measure::InputTokens, 77, 10),
        (Measure::OutputTokens, 5_000, 3),
        (Measure::Money, 80_308, 88),
    ] {
        assert_eq!(measure.reserve(&estimate, &prices()), reserved);
        assert_eq!(measure.settle(&charge, &estimate, &prices()), settled);
        assert_eq!(measure.settle(&Charge::Nothing, &estimate, &prices()), 0);
    }
}

#[test]
fn a_call_that_a_dearer_model_took_part_in_is_priced_as_that_one() {
    let advised =
        Usage { model: Some("gpt-x-mini".into()), turn_models: vec!["o1".into()], ..usage(1, 1) };
    assert_eq!(Measure::Money.settle(&Charge::Reported(advised), &reserved(), &prices()), 70);
}
