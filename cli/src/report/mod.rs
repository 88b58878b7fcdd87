//! Writes the HTML page of `--report`. It has no script, and loads nothing from elsewhere.

mod charts;

use std::fmt::{self, Write};
use std::path::Path;

use anyhow::Result;
use levee::{Algorithm, Config, Rule};
use levee_central::markup::{escaped, table};
use levee_central::usage::allowance;

use crate::describe::describe_policy;
use crate::logs::{Traffic, moment};
use crate::peaks::Peak;
use crate::summary::{Clients, Summary};

const CLIENTS_SHOWN: usize = 10;
const POLICIES_DRAWN: usize = 20;

const HEAD: &str = r#"<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2rem; border-bottom: 1px solid #d5dae1 } h3, figcaption { font-size: 1rem; font-weight: 600; margin: 1rem 0 0 }
figure { margin: 0; flex: 1 1 22rem } svg { width: 100%; height: auto } .pair { display: flex; flex-wrap: wrap; gap: 1rem }
td, th { text-align: left; padding: .1rem 1.5rem .1rem 0; white-space: nowrap; font-variant-numeric: tabular-nums }
.scrolls { overflow-x: auto } pre { white-space: pre-wrap }
.caution { background: #fff4d6; padding: .5rem .75rem }
</style>"#;

/// The policy file that the report is about.
pub enum Subject<'a> {
    Replay {
        file: &'a Path,
        comparison: Option<Comparison<'a>>,
    },
    /// `reasons` has one entry for each policy.
    Proposal {
        text: &'a str,
        reasons: &'a [Reason],
    },
}

/// What changes when the replayed file replaces an older one.
pub struct Comparison<'a> {
    pub old_file: &'a Path,
    pub newly_refused: &'a Clients,
    pub newly_admitted: &'a Clients,
}

/// Explains how a proposed policy got its limit.
pub struct Reason {
    pub text: String,
    pub cautions: Vec<String>,
}

pub struct Report<'a> {
    pub subject: Subject<'a>,
    pub config: &'a Config,
    /// The clients' peaks under each of `config`'s policies.
    pub peaks: &'a [Vec<Peak>],
    pub summary: &'a Summary,
    pub traffic: &'a Traffic,
    pub cautions: &'a [String],
}

impl Report<'_> {
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut page = String::from(HEAD);
        self.add_introduction(&mut page)?;
        add_cautions(&mut page, self.cautions)?;
        if let Subject::Replay { comparison: Some(comparison), .. } = &self.subject {
            self.add_comparison(&mut page, comparison)?;
        }
        let timeline = charts::timeline(self.summary)?;
        write!(page, "<h2>Admitted and refused over time</h2><figure>{timeline}</figure>")?;
        let note = (self.summary.shadow_note())
            .unwrap_or("A request that one policy refuses uses up nothing of the others.");
        write!(page, "<h2>Most refused clients</h2><p>{note}</p>")?;
        for (heading, clients) in self.summary.sections() {
            self.add_clients(&mut page, &heading, clients)?;
        }
        self.add_policies(&mut page)?;
        if let Subject::Proposal { text, .. } = self.subject {
            write!(page, "<h2>The proposed file</h2><pre>{}</pre>", escaped(text))?;
        }
        crate::output::write_to(Some(path), (page + "</html>\n").as_bytes())
    }

    fn add_introduction(&self, page: &mut String) -> fmt::Result {
        let (title, headline) = match self.subject {
            Subject::Replay { file, .. } => {
                (format!("Levee replay of {}", file.display()), self.summary.headline(self.traffic))
            }
            Subject::Proposal { .. } => {
                ("Limits proposed by Levee".into(), self.summary.proposal_headline(self.traffic))
            }
        };
        let (title, headline) = (escaped(&title), escaped(&headline));
        write!(page, "<title>{title}</title><h1>{title}</h1><p>{headline}</p>")?;
        if let Subject::Proposal { .. } = self.subject {
            *page += "<p>This is a proposal from <code>levee tune</code>, tried on the log that it came from. \
                      Its new limits are in shadow mode, and refuse nothing until you enforce them.</p>";
        }
        Ok(())
    }

    fn add_comparison(&self, page: &mut String, comparison: &Comparison) -> fmt::Result {
        write!(page, "<h2>Compared with {}</h2>", escaped(&comparison.old_file.to_string_lossy()))?;
        for (change, clients) in [
            ("Newly refused", comparison.newly_refused),
            ("Newly admitted", comparison.newly_admitted),
        ] {
            self.add_clients(page, &format!("{change}: {}", clients.totals()), clients)?;
        }
        Ok(())
    }

    fn add_clients(&self, page: &mut String, heading: &str, clients: &Clients) -> fmt::Result {
        let rows = clients.top(CLIENTS_SHOWN, self.traffic).into_iter().map(|(client, spell)| {
            [client.into(), spell.requests.to_string(), moment(spell.first), moment(spell.last)]
        });
        write!(page, "<h3>{}</h3>", escaped(heading))?;
        add_table(page, ["Client", "Requests", "First", "Last"], rows)
    }

    fn add_policies(&self, page: &mut String) -> Result<()> {
        let mut drawn = 0;
        for (index, (policy, peaks)) in self.config.policies.iter().zip(self.peaks).enumerate() {
            let mut heading = policy.name.clone();
            if policy.rule().is_some_and(|rule| !rule.holds_permits()) {
                write!(heading, ": {}", allowance(policy))?;
            }
            let description = describe_policy(policy, self.config).join(" ");
            write!(page, "<h2>{}</h2><p>{}</p>", escaped(&heading), escaped(&description))?;
            if let Subject::Proposal { reasons, .. } = self.subject {
                write!(page, "<p>{}</p>", escaped(&reasons[index].text))?;
                add_cautions(page, &reasons[index].cautions)?;
            }
            if let Some(rule) = policy.rule()
                && !peaks.is_empty()
                && drawn < POLICIES_DRAWN
            {
                self.add_peaks(page, rule, peaks)?;
                drawn += 1;
            }
        }
        Ok(())
    }

    fn add_peaks(&self, page: &mut String, rule: Rule, peaks: &[Peak]) -> Result<()> {
        if !matches!(rule.algorithm, Algorithm::FixedWindow | Algorithm::SlidingCounter) {
            *page += "<p>For this algorithm, peaks are a sliding counter's estimate. The refusals above are exact.</p>";
        }
        *page += r#"<div class="pair">"#;
        for (caption, chart) in [
            ("Each client's peak, against the threshold", charts::peaks(peaks, rule.capacity())?),
            ("Clients affected at each threshold", charts::affected(peaks, rule.capacity())?),
        ] {
            write!(page, "<figure><figcaption>{caption}</figcaption>{chart}</figure>")?;
        }
        *page += "</div>";
        let rows = peaks
            .iter()
            .take(CLIENTS_SHOWN)
            .map(|peak| [self.traffic.name(&peak.client).into(), peak.units.to_string()]);
        Ok(add_table(page, ["Busiest client", &format!("Peak per {}", rule.window)], rows)?)
    }
}

fn add_cautions(page: &mut String, cautions: &[String]) -> fmt::Result {
    cautions
        .iter()
        .try_for_each(|caution| write!(page, r#"<p class="caution">{}</p>"#, escaped(caution)))
}

/// On a narrow screen a table scrolls, so that no number or address is broken in the middle.
fn add_table<const N: usize>(
    page: &mut String,
    columns: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    write!(page, r#"<div class="scrolls">{}</div>"#, table(columns, rows))
}
