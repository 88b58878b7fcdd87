//! libFuzzer's entry. `LEVEE_FUZZ` names the target.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<levee_fuzz::Target> =
    LazyLock::new(|| levee_fuzz::target(&std::env::var("LEVEE_FUZZ").unwrap_or_default()));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
