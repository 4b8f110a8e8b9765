//! Draws the main cases as bars, each relative to the fastest candidate of its case.

use std::fmt::Write;

use anyhow::Result;

use crate::report::Comparison;

const COLUMNS: [[&str; 4]; 3] = [
    ["rabbitmq-send-1k", "rabbitmq-consume-1k", "rabbitmq-forward", "rabbitmq-10ms-failing"],
    ["kafka-send-1k", "kafka-consume-1k", "kafka-forward", "kafka-10ms-failing"],
    ["memory-1k", "memory-100b", "outbox-relay-1k", "inbox-transactional"],
];
const PANEL_SIZE: (usize, usize) = (310, 125);
const LABEL_WIDTH: usize = 85;
const MAX_BAR_WIDTH: f64 = 160.0;

/// Returns an SVG document.
pub fn draw(comparisons: &[Comparison]) -> Result<String> {
    let (width, height) = (3 * PANEL_SIZE.0, 4 * PANEL_SIZE.1 + 30);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='18'>Messages a second</text>\n"
    );
    for (column, cases) in COLUMNS.iter().enumerate() {
        for (row, case) in cases.iter().enumerate() {
            let (x, y) = (10 + column * PANEL_SIZE.0, 45 + row * PANEL_SIZE.1);
            writeln!(svg, "<g transform='translate({x} {y})'>")?;
            draw_panel(&mut svg, case, comparisons)?;
            writeln!(svg, "</g>")?;
        }
    }
    Ok(svg + "</svg>\n")
}

fn draw_panel(svg: &mut String, case: &str, comparisons: &[Comparison]) -> Result<()> {
    // Omit the baselines that measure only a part of the outbox's work.
    let is_competitor = |comparison: &&Comparison| {
        !matches!(comparison.peer, "surebus" | "sqlx") || comparison.note.is_none()
    };
    let peers: Vec<_> = comparisons
        .iter()
        .filter(|comparison| comparison.case == case)
        .filter(is_competitor)
        .collect();
    let surebus_bar = peers.first().map(|comparison| ("surebus", comparison.surebus_value));
    let bars: Vec<_> = surebus_bar
        .into_iter()
        .chain(peers.iter().map(|comparison| (comparison.peer, comparison.peer_value)))
        .collect();
    let max_rate = bars.iter().map(|(_, rate)| *rate).fold(1.0, f64::max);
    writeln!(svg, "<text font-weight='bold'>{case}</text>")?;
    for (index, (name, rate)) in bars.into_iter().enumerate() {
        let (top, length) = (8 + 18 * index, MAX_BAR_WIDTH * rate / max_rate);
        let (line, end) = (top + 11, LABEL_WIDTH as f64 + length + 4.0);
        let colour = if index == 0 { "#0b6e99" } else { "#b4bcc2" };
        writeln!(
            svg,
            "<text y='{line}'>{name}</text>\
             <rect x='{LABEL_WIDTH}' y='{top}' width='{length:.0}' height='14' fill='{colour}'/>\
             <text x='{end:.0}' y='{line}'>{rate:.0}</text>"
        )?;
    }
    Ok(())
}
