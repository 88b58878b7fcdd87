//! `--report`: one page with no script, and nothing loaded from elsewhere.

mod charts;

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use levee::{Algorithm, Config};
use levee_central::markup::{escaped, table};
use levee_central::usage::allowance;

use crate::logs::{Traffic, moment};
use crate::peaks::Peak;
use crate::summary::Summary;

const CLIENTS_SHOWN: usize = 10;
const POLICIES_DRAWN: usize = 20;

const HEAD: &str = r#"<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2rem; border-bottom: 1px solid #d5dae1 } h3, figcaption { font-size: 1rem; font-weight: 600; margin: 1rem 0 0 }
figure { margin: 0; flex: 1 1 22rem } svg { width: 100%; height: auto } .pair { display: flex; flex-wrap: wrap; gap: 1rem }
td, th { text-align: left; padding: .1rem 1.5rem .1rem 0; overflow-wrap: anywhere; font-variant-numeric: tabular-nums }
.caution { background: #fff4d6; padding: .5rem .75rem }
</style>"#;

/// `peaks` are those of `config`'s policies.
pub fn write(
    path: &Path,
    title: &str,
    config: &Config,
    peaks: &[Vec<Peak>],
    summary: &Summary,
    traffic: &Traffic,
    cautions: &[String],
) -> Result<()> {
    let mut page = format!(
        "{HEAD}<title>{title}</title><h1>{title}</h1><p>{}</p>",
        escaped(&summary.headline(traffic))
    );
    cautions
        .iter()
        .try_for_each(|caution| write!(page, r#"<p class="caution">{}</p>"#, escaped(caution)))?;
    write!(
        page,
        "<h2>Admitted and refused over time</h2><figure>{}</figure>",
        charts::timeline(summary)?
    )?;

    page += "<h2>Most refused clients</h2>";
    for (heading, clients) in summary.sections() {
        write!(page, "<h3>{}</h3>", escaped(&heading))?;
        let rows = clients.top(CLIENTS_SHOWN, traffic).into_iter();
        let rows = rows.map(|(client, spell)| {
            [client.into(), spell.requests.to_string(), moment(spell.first), moment(spell.last)]
        });
        page += &table(["Client", "Requests", "First", "Last"], rows);
    }

    let measured = config
        .policies
        .iter()
        .zip(peaks)
        .filter_map(|(policy, peaks)| Some((policy, policy.rule()?, peaks)));
    for (policy, rule, peaks) in
        measured.filter(|(.., peaks)| !peaks.is_empty()).take(POLICIES_DRAWN)
    {
        let (threshold, window) = (rule.capacity(), rule.window);
        let allowed = allowance(Some(rule.limit), rule.burst, Some(&window.to_string()));
        write!(page, "<h2>{}: {allowed}</h2>", policy.name)?;
        if !matches!(rule.algorithm, Algorithm::FixedWindow | Algorithm::SlidingCounter) {
            page += "<p>For this algorithm, peaks are a sliding counter's estimate. The refusals above are exact.</p>";
        }
        page += r#"<div class="pair">"#;
        write!(
            page,
            "<figure><figcaption>Each client's peak, against the threshold</figcaption>{}</figure>",
            charts::peaks(peaks, threshold)?
        )?;
        write!(
            page,
            "<figure><figcaption>Clients affected at each threshold</figcaption>{}</figure></div>",
            charts::affected(peaks, threshold)?
        )?;
        let rows = peaks
            .iter()
            .take(CLIENTS_SHOWN)
            .map(|peak| [traffic.name(&peak.client).into(), peak.units.to_string()]);
        page += &table(["Busiest client", &format!("Peak per {window}")], rows);
    }
    std::fs::write(path, page + "</html>\n")
        .with_context(|| format!("cannot write {}", path.display()))
}
