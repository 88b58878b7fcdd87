//! Draws the report's charts as SVG. They contain only numbers and fixed words, and never text from a
//! log.

use anyhow::Result;
use levee::{Millis, Units};
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::logs::moment;
use crate::peaks::Peak;
use crate::summary::Summary;

const ADMITTED: RGBColor = RGBColor(0x2f, 0x6f, 0xb5);
const REFUSED: RGBColor = RGBColor(0xd9, 0x5f, 0x02);
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xed);
const FONT: (&str, u32) = ("sans-serif", 15);

fn svg(
    width: u32,
    draw: impl FnOnce(&mut ChartBuilder<SVGBackend>) -> Result<()>,
) -> Result<String> {
    let mut text = String::new();
    let area: DrawingArea<SVGBackend, Shift> =
        SVGBackend::with_string(&mut text, (width, 300)).into_drawing_area();
    draw(
        ChartBuilder::on(&area)
            .margin(14)
            .margin_right(36)
            .x_label_area_size(44)
            .y_label_area_size(64),
    )?;
    area.present()?;
    drop(area);
    Ok(text)
}

pub fn timeline(summary: &Summary) -> Result<String> {
    let steps = summary.timeline.len();
    let highest =
        summary.timeline.iter().map(|[admitted, refused]| admitted + refused).max().unwrap_or(0);
    let label = |step: &usize| {
        let time = moment(summary.start + summary.step * *step as u32).replace('T', " ");
        time.get(if summary.step.as_secs() < 60 { 11..19 } else { 5..16 })
            .unwrap_or_default()
            .to_owned()
    };
    svg(960, |builder| {
        let mut chart = builder.build_cartesian_2d(0..steps, 0..highest + highest / 4 + 1)?;
        let unit = format!("requests per {}", Millis(summary.step.as_millis() as u64));
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(TRANSPARENT)
            .bold_line_style(GRID)
            .label_style(FONT)
            .x_labels(7)
            .y_labels(6);
        mesh.x_label_formatter(&label).x_desc("UTC").y_desc(unit).draw()?;
        for (name, colour, is_refused) in
            [("admitted", ADMITTED, false), ("refused, or would be", REFUSED, true)]
        {
            let bars =
                summary.timeline.iter().enumerate().filter_map(|(step, &[admitted, refused])| {
                    let (bottom, top) =
                        if is_refused { (admitted, admitted + refused) } else { (0, admitted) };
                    (top > bottom)
                        .then(|| Rectangle::new([(step, bottom), (step + 1, top)], colour.filled()))
                });
            chart.draw_series(bars)?.label(name).legend(move |(x, y)| {
                Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled())
            });
        }
        Ok(chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(FONT)
            .draw()?)
    })
}

/// Draws a histogram of the clients' peaks.
pub fn peaks(peaks: &[Peak], threshold: Units) -> Result<String> {
    let edges = edges(peaks, threshold);
    let bars = edges
        .windows(2)
        .map(|range| (range[0], range[1], above(peaks, range[0] - 1) - above(peaks, range[1] - 1)));
    against_threshold(bars.collect(), threshold, "peak", "clients")
}

pub fn affected(peaks: &[Peak], threshold: Units) -> Result<String> {
    let edges = edges(peaks, threshold);
    let bars = edges.windows(2).map(|range| (range[0], range[1], above(peaks, range[0])));
    against_threshold(bars.collect(), threshold, "threshold", "clients above it")
}

/// Counts the clients whose peak is above `units`. `peaks` must have the highest first.
fn above(peaks: &[Peak], units: u64) -> usize {
    peaks.partition_point(|peak| peak.units > units)
}

/// Returns the edges of the bars, evenly spaced on a logarithmic scale, with one just past the
/// threshold.
fn edges(peaks: &[Peak], threshold: Units) -> Vec<u64> {
    let end = 2 * peaks.first().map_or(0, |peak| peak.units).max(threshold) + 2;
    let mut edges: Vec<u64> =
        std::iter::successors(Some(1), |&edge| (edge < end).then(|| edge + edge / 5 + 1)).collect();
    edges.push(threshold + 1);
    edges.sort_unstable();
    edges.dedup();
    edges
}

/// Draws the bars and the threshold. Both scales are logarithmic, because a flood is thousands of times
/// an ordinary client's traffic.
fn against_threshold(
    bars: Vec<(u64, u64, usize)>,
    threshold: Units,
    across: &str,
    up: &str,
) -> Result<String> {
    const FLOOR: f64 = 0.5;
    let end = bars.last().map_or(2, |(_, end, _)| *end) as f64;
    let top = 3.0 * bars.iter().map(|(.., clients)| *clients).max().unwrap_or(0).max(4) as f64;
    let line = threshold as f64 + 1.0;
    svg(480, |builder| {
        let mut chart =
            builder.build_cartesian_2d((1.0..end).log_scale(), (FLOOR..top).log_scale())?;
        let whole = |value: &f64| if *value < 1.0 { String::new() } else { format!("{value:.0}") };
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(TRANSPARENT)
            .bold_line_style(GRID)
            .label_style(FONT)
            .x_labels(6)
            .y_labels(6);
        mesh.x_label_formatter(&whole)
            .y_label_formatter(&whole)
            .x_desc(across)
            .y_desc(up)
            .draw()?;
        chart.draw_series(bars.iter().filter(|(.., clients)| *clients > 0).map(
            |&(start, end, clients)| {
                let colour = if start > threshold { REFUSED } else { ADMITTED };
                Rectangle::new(
                    [(start as f64, FLOOR), (end as f64, clients as f64)],
                    colour.filled(),
                )
            },
        ))?;
        let marker = chart
            .draw_series([PathElement::new([(line, FLOOR), (line, top)], BLACK.stroke_width(2))])?;
        marker
            .label(format!("threshold {threshold}"))
            .legend(|(x, y)| PathElement::new([(x, y), (x + 12, y)], BLACK.stroke_width(2)));
        Ok(chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .label_font(FONT)
            .draw()?)
    })
}
