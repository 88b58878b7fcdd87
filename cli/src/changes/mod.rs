//! Says what a saved file changed, for the audit log. Every viewer reads that, so it gets no secret.

mod policies;

use std::collections::BTreeSet;

use levee_central::server::TokenFile;
pub use policies::PolicyVersion;

use crate::input_file::Invalid;
use crate::terminal::counted;

/// A list in an entry names this many items, and counts the rest.
const MAX_LISTED: usize = 10;

/// Returns `None` if both files hold the same tokens.
pub fn of_tokens(old: &TokenFile, new: &TokenFile) -> Option<String> {
    let only_in = |file: &TokenFile, other: &TokenFile| -> BTreeSet<String> {
        let entries = file.entries().filter(|(hash, holder)| other.holder(hash) != Some(*holder));
        entries.map(|(_, holder)| format!("{} ({})", holder.name, holder.role)).collect()
    };
    added_and_removed(&only_in(new, old), &only_in(old, new))
}

/// Says why a save was rejected. The faults of an invalid file can quote it, so this only counts them.
pub fn of_rejection(error: &anyhow::Error) -> String {
    let faults = error.downcast_ref::<Invalid>().map(|invalid| &invalid.faults);
    let cause = match faults.and_then(|faults| Some((faults.count(), faults.listed.first()?))) {
        Some((count, first)) => {
            format!("{} from line {}", counted(count as u64, "fault"), first.line)
        }
        None => "it could not be read or applied".into(),
    };
    format!("{cause}, so the previous file stays in force; the limiter's log says more")
}

fn added_and_removed(added: &BTreeSet<String>, removed: &BTreeSet<String>) -> Option<String> {
    match (added.is_empty(), removed.is_empty()) {
        (true, true) => None,
        (false, true) => Some(format!("added {}", listed(added))),
        (true, false) => Some(format!("removed {}", listed(removed))),
        (false, false) => Some(format!("added {} and removed {}", listed(added), listed(removed))),
    }
}

fn listed<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    let items: Vec<&str> = items.into_iter().map(String::as_str).collect();
    match items.split_at_checked(MAX_LISTED) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => items.join(", "),
    }
}
