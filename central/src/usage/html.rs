//! The web page on which a customer enters a key and reads its usage.
//!
//! The page is one document that loads nothing, because a proxy serves only one path for it.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use levee::Config;
use levee::request::key::{ApiKeySource, USAGE_KEY_HEADER};
use sha2::{Digest, Sha256};

use super::page::in_words;
use super::{Line, OverageLimit, Statement};
use crate::markup::escaped;
use crate::{Figure, time_zones};

const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = include_str!("page/form.js");

/// The share of a limit from which its bar is drawn as a warning.
const NEARLY_FULL: f64 = 0.8;

/// It is in the page, and not in a header, so that it holds behind a proxy of any release.
static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
});

/// The whole page. `message` is plain text that tells why there is no statement.
pub fn document(config: &Config, statement: Option<&Statement>, message: &str) -> String {
    let has_keys = config.plans.identity.is_none();
    let form = if has_keys { key_form(config) } else { String::new() };
    let script = if has_keys {
        format!(r#"<script type="module">{SCRIPT}</script>"#)
    } else {
        String::new()
    };
    format!(
        r#"<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{}">
<meta name="viewport" content="width=device-width, initial-scale=1"><meta name="referrer" content="no-referrer">
<title>Your usage</title><link rel="icon" href="data:,"><style>{STYLE}</style>
<main><h1>Your usage</h1>{form}<p id="message" role="status">{}</p><div id="statement">{}</div></main>{script}"#,
        *SECURITY_POLICY,
        escaped(message),
        statement.map(cards).unwrap_or_default()
    )
}

/// The field has no name, so a browser that submits the form without the script sends no key.
///
/// The script also puts the key where the API takes it, for a proxy of 0.1.0 and for any filter that
/// checks keys ahead of Levee. That place is never the query.
fn key_form(config: &Config) -> String {
    let place = config.api_key.iter().find_map(|source| match source {
        ApiKeySource::Header(name) if !name.starts_with(':') => {
            Some(format!(r#" data-header="{}""#, escaped(name)))
        }
        ApiKeySource::Bearer => Some(r#" data-scheme="bearer""#.into()),
        ApiKeySource::Basic => Some(r#" data-scheme="basic""#.into()),
        ApiKeySource::Header(_) | ApiKeySource::Query(_) => None,
    });
    format!(
        r#"<form autocomplete="off" data-page-header="{USAGE_KEY_HEADER}"{}><label for="key">API key</label>
<div class="entry"><input id="key" required autocomplete="off" autocapitalize="none" autocorrect="off" spellcheck="false">
<button>Show usage</button></div><p class="quiet">Your key goes only to this site, and is not saved.</p>
<noscript><p>This form needs JavaScript.</p></noscript></form>"#,
        place.unwrap_or_default()
    )
}

fn cards(statement: &Statement) -> String {
    let mut html = String::new();
    if let Some(tier) = &statement.tier {
        html += &format!("<p>Plan: <strong>{}</strong></p>", escaped(tier));
    }
    if statement.limits.is_empty() {
        html += "<p>No limits apply.</p>";
    }
    html.extend(statement.limits.iter().map(card));
    html
}

fn card(line: &Line) -> String {
    let mut about = in_words(line.limit, line.burst, line.window.as_deref());
    if let Some(overage) = line.overage_limit {
        about += &format!(", then {overage}");
    }
    if let Some(unit) = &line.unit {
        about += &format!(", in {unit}s");
    }
    if !line.routes.is_empty() {
        about += &format!(", for {}", line.routes.join(", "));
    }
    let (class, state) = state(line);
    let mut html = format!(
        r#"<section class="card {class}"><h2>{}</h2><p class="quiet">{}</p>"#,
        escaped(&line.policy),
        escaped(&about)
    );
    if let (Some(used), Some(remaining)) = (line.used, line.remaining) {
        html += &format!("<p><strong>{used}</strong> used, {remaining} left</p>");
        html += &bar(&line.policy, used.to_f64(), capacity(line));
    } else if let Some(used) = line.used {
        html += &format!("<p><strong>{used}</strong> used</p>");
    }
    if let Some(overage) = line.overage.filter(|overage| !overage.is_zero()) {
        html += &match line.overage_limit {
            Some(OverageLimit::UpTo(cap)) => {
                let label = format!("{} overage", line.policy);
                let bar = bar(&label, overage.to_f64(), cap.to_f64());
                format!("<p>Overage: <strong>{overage}</strong> of {cap}</p>{bar}")
            }
            Some(OverageLimit::Unlimited) | None => {
                format!("<p>Overage: <strong>{overage}</strong></p>")
            }
        };
    }
    if let Some(state) = state {
        html += &format!(r#"<p class="state">{state}</p>"#);
    }
    for detail in dates(line).into_iter().chain(line.note.as_deref().map(escaped)) {
        html += &format!(r#"<p class="quiet">{detail}</p>"#);
    }
    html + "</section>"
}

fn capacity(line: &Line) -> f64 {
    line.limit.map_or(0.0, Figure::to_f64) + line.burst.to_f64()
}

/// The class that colours a card, and the words that say the same.
fn state(line: &Line) -> (&'static str, Option<String>) {
    if let Some(seconds) = line.blocked_seconds {
        return ("full", Some(format!("Blocked for {seconds} s more.")));
    }
    let (Some(used), Some(remaining)) = (line.used, line.remaining) else { return ("", None) };
    if !remaining.is_zero() {
        let is_near = used.to_f64() >= NEARLY_FULL * capacity(line);
        return if is_near { ("near", Some("Close to the limit.".into())) } else { ("", None) };
    }
    let has_overage_left =
        line.overage_limit.is_some() && !line.overage_remaining.is_some_and(Figure::is_zero);
    if has_overage_left {
        ("near", Some("Further use counts as overage.".into()))
    } else {
        ("full", Some("The limit is reached, so requests are refused.".into()))
    }
}

fn bar(label: &str, used: f64, of: f64) -> String {
    // A bar cannot have a length of 0, and a limit of 0 is always reached.
    let (used, of) = if of > 0.0 { (used.min(of), of) } else { (1.0, 1.0) };
    format!(r#"<progress aria-label="{}" value="{used}" max="{of}"></progress>"#, escaped(label))
}

fn dates(line: &Line) -> Option<String> {
    let time = |text| time(text, line.time_zone.as_deref());
    let end = time(line.resets_at.as_deref()?)?;
    Some(match line.period_start.as_deref().and_then(time) {
        Some(start) => format!("Period: {start} to {end}"),
        None => format!("Resets at {end}"),
    })
}

/// Takes a time in RFC 3339, and shows it in the policy's time zone.
fn time(text: &str, zone: Option<&str>) -> Option<String> {
    let time: jiff::Timestamp = text.parse().ok()?;
    let form = if time.as_second() % 60 == 0 { "%-d %b %Y, %H:%M" } else { "%-d %b %Y, %H:%M:%S" };
    let local = time_zones::of(zone).to_datetime(time).strftime(form);
    Some(format!(r#"<time datetime="{time}">{local} {}</time>"#, escaped(zone.unwrap_or("UTC"))))
}
