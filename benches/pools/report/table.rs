//! A Markdown table whose columns also line up in a terminal.

/// Cells longer than this overflow their column instead of widening it.
const MAX_PADDED_WIDTH: usize = 36;

pub fn format_markdown(headings: &[&str], mut lines: Vec<Vec<String>>) -> String {
    lines.insert(0, headings.iter().map(|&heading| heading.into()).collect());
    let width = |column: usize| {
        let widths = lines.iter().map(|cells| cells[column].chars().count());
        widths.max().unwrap_or(0).min(MAX_PADDED_WIDTH)
    };
    let widths: Vec<usize> = (0..headings.len()).map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());

    let render = |cells: &Vec<String>| {
        let padded = cells.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} "));
        padded.collect::<String>() + "|\n"
    };
    lines.iter().map(render).collect()
}
