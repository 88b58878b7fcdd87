//! Says why a client has the limit that its reputation gives it.

use levee::Units;
use levee::algorithm::Reputation;

/// `base` is a newcomer's limit, and `limit` the client's own.
pub fn explain(reputation: &Reputation, usual: f32, base: Units, limit: Units) -> String {
    let multiple = reputation.multiple;
    if usual == 0.0 {
        "the base limit, as it has no history yet or has lost it to a penalty".into()
    } else if limit <= base {
        format!(
            "the base limit, which is more than {multiple} times its usual {usual:.1} in a window"
        )
    } else if (limit as f32 + 1.0) < multiple * usual {
        format!(
            "the highest limit, which is less than {multiple} times its usual {usual:.1} in a window"
        )
    } else {
        format!("{multiple} times its usual {usual:.1} in a window")
    }
}
