//! Edits an Envoy config that `levee` has exported.

/// Adds `lines` to Envoy's config before the line that starts with `anchor`, at its indentation.
pub fn insert_before(yaml: &str, anchor: &str, lines: &str) -> String {
    let at = yaml.find(anchor).unwrap_or_else(|| panic!("no {anchor}"));
    let line_break = &yaml[yaml[..at].rfind('\n').unwrap()..at];
    [&yaml[..at], &lines.replace('\n', line_break), line_break, &yaml[at..]].concat()
}
