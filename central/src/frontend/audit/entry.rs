//! What the audit log says of one change, and how that is stored.

use std::fmt;

use levee::Timestamp;
use serde::{Deserialize, Serialize};

const MAX_TARGET_BYTES: usize = 300;
const MAX_DETAILS_BYTES: usize = 2_000;
const MAX_REASON_CHARACTERS: usize = 200;

/// One thing that was done to a running limiter.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// Such as `reset`, `block` or `reload`.
    pub action: String,
    /// The account, address or file that it was done to.
    pub target: String,
    /// What changed, such as `limit from 100 to 200`.
    pub details: String,
    pub reason: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    /// Unix milliseconds.
    pub at: u64,
    pub by: String,
    #[serde(flatten)]
    pub change: Change,
}

/// This is a stored format. Leave each variant as it is, and add one for another layout.
#[derive(Serialize, Deserialize)]
pub(super) enum Stored {
    V1 {
        at: u64,
        by: String,
        action: String,
        target: String,
        details: String,
        reason: Option<String>,
    },
}

/// Checks the reason that a caller gave, before the change is made. A blank one counts as none. The
/// error is a status and its explanation.
pub fn checked_reason(reason: Option<&str>) -> Result<Option<String>, (u16, String)> {
    let reason = reason.unwrap_or_default().trim();
    if reason.chars().count() > MAX_REASON_CHARACTERS {
        return Err((400, format!("the reason is longer than {MAX_REASON_CHARACTERS} characters")));
    }
    Ok(Some(reason.to_owned()).filter(|reason| !reason.is_empty()))
}

impl AuditEntry {
    /// Cuts a long target and long details short. The reason must have passed [`checked_reason`].
    pub(super) fn new(at: Timestamp, by: &str, mut change: Change) -> AuditEntry {
        shorten(&mut change.target, MAX_TARGET_BYTES);
        shorten(&mut change.details, MAX_DETAILS_BYTES);
        AuditEntry { at: at.0, by: by.into(), change }
    }
}

fn shorten(text: &mut String, max_bytes: usize) {
    const MARK: &str = "...";
    if text.len() > max_bytes {
        let starts = text.char_indices().map(|(start, _)| start);
        let end = starts.take_while(|start| start + MARK.len() <= max_bytes).last();
        text.replace_range(end.unwrap_or(0).., MARK);
    }
}

/// The line for the limiter's log. Users' text is quoted and escaped, so that it cannot forge a
/// field or a line.
impl fmt::Display for AuditEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Change { action, target, details, reason } = &self.change;
        write!(f, "audit: action={action} by={:?} target={target:?} details={details:?}", self.by)?;
        match reason {
            Some(reason) => write!(f, " reason={reason:?}"),
            None => Ok(()),
        }
    }
}

impl From<AuditEntry> for Stored {
    fn from(entry: AuditEntry) -> Stored {
        let Change { action, target, details, reason } = entry.change;
        Stored::V1 { at: entry.at, by: entry.by, action, target, details, reason }
    }
}

impl From<Stored> for AuditEntry {
    fn from(stored: Stored) -> AuditEntry {
        let Stored::V1 { at, by, action, target, details, reason } = stored;
        AuditEntry { at, by, change: Change { action, target, details, reason } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_stored_at_version_1_opens() {
        let bytes = b"\x00\xe8\x07\x03ann\x05reset\x04acme\x07cleared\x01\x06refund";
        let entry = AuditEntry::from(postcard::from_bytes::<Stored>(bytes).unwrap());
        assert_eq!(entry.at, 1_000);
        assert_eq!(
            entry.to_string(),
            r#"audit: action=reset by="ann" target="acme" details="cleared" reason="refund""#
        );
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let mut text = "é".repeat(10);
        shorten(&mut text, 10);
        assert_eq!(text, "ééé...");
    }
}
