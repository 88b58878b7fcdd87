//! Derives a limit from clients' peaks, in a way that an attack in the log cannot raise.

use levee::{Policy, Units};

use super::routes::is_login;
use crate::peaks::Peak;

/// A peak above the fence is an outlier. The fence lies this many times as far above the median as the
/// upper quartile does, on a logarithmic scale. For log-normal peaks that is 4.7 standard deviations.
const QUARTILE_SPREADS: i32 = 7;
/// Clients whose peaks are this many times the next one down are outliers.
const GAP: f64 = 3.0;
/// Loading one page can take this many requests in ten seconds. No client below it is an outlier,
/// however quiet the others are.
const PLAUSIBLE_IN_TEN_SECONDS: f64 = 60.0;
/// The plausible rate for a form is this share of the rate for pages, because people submit forms far
/// less often.
const PLAUSIBLE_SHARE_ON_A_ROUTE: f64 = 0.04;
/// Fewer clients than this say little about what is ordinary.
pub const FEW_CLIENTS: usize = 100;
const ROUND_NUMBERS: [f64; 11] = [1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0];

/// Returns how many of the highest `peaks` are too far from the rest to be ordinary clients.
///
/// One test looks for a gap between peaks, and the other for peaks above a fence. Both rest on the lower
/// part of the distribution, which attackers cannot move. The gap holds while attackers are under half
/// of all clients, and the fence while they are under a quarter.
pub fn outliers(peaks: &[Peak], policy: &Policy) -> usize {
    let units = |index: usize| peaks.get(index).map_or(1.0, |peak| peak.units.max(1) as f64);
    let seconds = policy.shape().map_or(10.0, |rule| rule.window.length().0 as f64 / 1e3);
    let is_form = !policy.routes.is_empty()
        && !policy.methods.is_empty()
        && !policy.methods.iter().any(|method| method == "GET");
    let plausible =
        PLAUSIBLE_IN_TEN_SECONDS * (seconds / 10.0).sqrt() * policy.cost.cheapest() as f64;
    let is_login = is_form && policy.routes.iter().all(|route| is_login(&route.text));
    // If a form that is not a login has few callers, they may well be the site's own scripts, which post
    // often.
    let is_sent_by_hand = is_login || (is_form && peaks.len() >= FEW_CLIENTS);
    let plausible = plausible * if is_sent_by_hand { PLAUSIBLE_SHARE_ON_A_ROUTE } else { 1.0 };
    // A login has few clients, so password guessers can easily be the majority.
    if is_login && (peaks.len() < FEW_CLIENTS || units(peaks.len() / 2) > plausible) {
        return peaks.partition_point(|peak| peak.units as f64 > plausible);
    }
    let half = peaks.len() / 2;
    let above_gap = (1..=half)
        .rev()
        .find(|&count| units(count - 1) > plausible.max(GAP * units(count)))
        .unwrap_or(0);
    let rest = peaks.len() - above_gap;
    let (median, upper_quartile) = (units(above_gap + rest / 2), units(above_gap + rest / 4));
    let fence = (median * (upper_quartile / median).powi(QUARTILE_SPREADS))
        .max(GAP * upper_quartile)
        .max(plausible);
    above_gap.max(peaks.partition_point(|peak| peak.units as f64 > fence))
}

/// Returns the highest peak among these clients, after setting aside the busiest `share` of them.
pub fn peak_to_spare(ordinary: &[&Peak], share: f64) -> Option<Units> {
    let touched = (ordinary.len() as f64 * share) as usize;
    Some(ordinary.get(touched).or(ordinary.last())?.units.max(1))
}

/// Returns a round limit of at least `headroom` times `peak`.
pub fn limit(peak: Units, headroom: f64) -> Units {
    let wanted = peak as f64 * headroom;
    let magnitude = 10f64.powf(wanted.log10().floor());
    ROUND_NUMBERS
        .into_iter()
        .map(|step| (step * magnitude).ceil())
        .find(|round| *round >= wanted)
        .unwrap_or(wanted) as Units
}
