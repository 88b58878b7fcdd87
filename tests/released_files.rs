//! Policy files of released versions. Each must still be accepted, and find the counters that it has stored.

use std::fmt::Write;
use std::path::Path;

use levee::Config;

#[test]
fn each_is_accepted_and_its_policies_keep_their_names_and_identities() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/policies");
    let mut found = String::new();
    for file in ["everything.json", "shortest.json", "tokens-and-rls.json"] {
        let config = Config::parse(&std::fs::read(folder.join(file)).unwrap())
            .unwrap_or_else(|faults| panic!("{file}: {faults}"));
        for policy in config.policies {
            let block = policy.penalty.map_or(0, |penalty| penalty.identity);
            writeln!(found, "{file} {} {:016x} {block:016x}", policy.name, policy.identity)
                .unwrap();
        }
    }
    assert!(found == std::fs::read_to_string(folder.join("identities.txt")).unwrap(), "\n{found}");
}
