//! An SVG bar chart with one panel for each scenario's primary metric.

use svg::Document;
use svg::node::element::{Group, Rectangle, Text};

use crate::case::Implementation;
use crate::measurements::ScenarioResult;

const COLUMNS: usize = 2;
const MARGIN: usize = 16;
const PANEL_WIDTH: usize = 480;
const LABEL_WIDTH: usize = 180;
const MAX_BAR_LENGTH: f64 = 220.0;
const LINE_HEIGHT: usize = 18;
const HEADING_LINES: usize = 2;

pub fn draw(results: &[ScenarioResult]) -> Document {
    // An opaque background keeps the text readable on a dark page.
    let background = Rectangle::new().set("width", "100%").set("height", "100%");
    let mut document = Document::new().add(background.set("fill", "white"));
    let mut top = MARGIN;
    for grid_row in results.chunks(COLUMNS) {
        for (column, result) in grid_row.iter().enumerate() {
            let transform = format!("translate({} {top})", MARGIN + column * PANEL_WIDTH);
            document = document.add(draw_panel(result).set("transform", transform));
        }
        let bars = grid_row.iter().map(|result| result.case_results.len()).max().unwrap_or(0);
        top += (HEADING_LINES + bars + 1) * LINE_HEIGHT;
    }
    document
        .set("viewBox", (0, 0, 2 * MARGIN + COLUMNS * PANEL_WIDTH, top))
        .set("font-family", "sans-serif")
        .set("font-size", 12)
}

fn draw_panel(result: &ScenarioResult) -> Group {
    let metric = result.scenario.primary_metric;
    let better = if metric.higher_is_better() { "higher" } else { "lower" };
    let mut panel =
        Group::new().add(draw_text(result.scenario.title, 0.0, 0).set("font-weight", "bold")).add(
            draw_text(&format!("{}; {better} is better", metric.heading()), 0.0, 1)
                .set("fill", "#666"),
        );

    let bars = result
        .case_results
        .iter()
        .filter_map(|case_result| Some((case_result.job.case, case_result.measure(metric)?)));
    let largest = bars.clone().map(|(_, value)| value).fold(0.0, f64::max);
    let left = LABEL_WIDTH as f64;
    for (line, (case, value)) in (HEADING_LINES..).zip(bars) {
        let bar_length = (value / largest * MAX_BAR_LENGTH).ceil();
        let bar = Rectangle::new()
            .set("x", left)
            .set("y", line * LINE_HEIGHT + 2)
            .set("width", bar_length)
            .set("height", LINE_HEIGHT - 4)
            .set(
                "fill",
                if case.implementation == Implementation::Millpond { "#1f6fb2" } else { "#b4bcc4" },
            );
        panel = panel
            .add(draw_text(&case.to_string(), left - 6.0, line).set("text-anchor", "end"))
            .add(bar)
            .add(draw_text(&metric.format_value(value), left + bar_length + 6.0, line));
    }
    panel
}

fn draw_text(content: &str, x: f64, line: usize) -> Text {
    Text::new(content).set("x", x).set("y", (line + 1) * LINE_HEIGHT - 5)
}
