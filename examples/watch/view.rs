//! Redraws a frame in place on a terminal, and prints plain lines to any other output.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use console::{Alignment, Color, Term, pad_str, style, truncate_str};

use crate::diagnosis::{Diagnosis, diagnose};
use crate::sample::{Sample, State};

/// Each sample is one column of a graph.
const GRAPH_WIDTH: usize = 44;
const GRAPH_HEIGHT: usize = 3;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The distance, in samples, between the two samples that a diagnosis compares.
const DIAGNOSIS_WINDOW: usize = 8;
const LINE_INTERVAL: Duration = Duration::from_millis(500);

const STATES: [(State, &str); 4] = [
    (State::Active, "active"),
    (State::Blocked, "blocked"),
    (State::InTransaction, "idle in tx"),
    (State::Idle, "idle"),
];

pub struct View {
    term: Term,
    history: VecDeque<Sample>,
    lines_drawn: usize,
    last_line_time: Instant,
}

impl View {
    pub fn new() -> View {
        let (term, history) = (Term::buffered_stdout(), VecDeque::new());
        View { term, history, lines_drawn: 0, last_line_time: Instant::now() }
    }

    pub fn display_sample(&mut self, title: &str, sample: Sample) -> io::Result<()> {
        if self.history.len() == GRAPH_WIDTH {
            self.history.pop_front();
        }
        self.history.push_back(sample);
        let newest = self.history.len() - 1;
        let current = &self.history[newest];
        let diagnosis = diagnose(&self.history[newest.saturating_sub(DIAGNOSIS_WINDOW)], current);

        if self.term.features().is_attended() {
            self.redraw(&self.render_frame(title, current, &diagnosis))?;
        } else if current.taken_at - self.last_line_time >= LINE_INTERVAL {
            self.last_line_time = current.taken_at;
            self.term.write_line(&format_plain_line(current, &diagnosis))?;
        }
        self.term.flush()
    }

    /// Replaces the previous frame with `lines`, truncated to the terminal size because wrapped or
    /// scrolled lines cannot be cleared.
    fn redraw(&mut self, lines: &[String]) -> io::Result<()> {
        let (rows, columns) = self.term.size();
        self.term.clear_last_lines(self.lines_drawn)?;
        self.lines_drawn = lines.len().min(usize::from(rows).saturating_sub(1));
        let mut visible = lines[..self.lines_drawn].iter();
        visible.try_for_each(|line| self.term.write_line(&truncate_str(line, columns.into(), "")))
    }

    fn render_frame(&self, title: &str, current: &Sample, diagnosis: &Diagnosis) -> Vec<String> {
        let limit = current.stats.max_open_connections;
        let pool = [
            vec![style("The pool").bold().to_string()],
            self.render_graph("in use", Color::Cyan, limit, |sample| sample.stats.in_use),
            self.render_graph("idle", Color::Green, limit, |sample| sample.stats.idle),
            self.render_graph("waiting", Color::Red, limit, |sample| sample.metrics.waiting),
        ];
        let mut side = render_side_panel(current).into_iter();
        let mut lines = vec![format!("{}  {title}", style("millpond watch").bold()), String::new()];
        lines.extend(pool.concat().iter().map(|left| {
            let left = pad_str(left, GRAPH_WIDTH + 4, Alignment::Left, None);
            format!("{left}{}", side.next().unwrap_or_default())
        }));
        let color = if diagnosis.advice.is_some() { Color::Yellow } else { Color::Green };
        let summary = format!("{}: {}", style(diagnosis.name).fg(color).bold(), diagnosis.evidence);
        lines.extend([String::new(), summary, diagnosis.advice.unwrap_or_default().into()]);
        lines
    }

    /// Returns a caption and a bar graph, scaled to the larger of `min_scale` and the maximum
    /// value.
    fn render_graph(
        &self,
        name: &str,
        color: Color,
        min_scale: usize,
        get_value: fn(&Sample) -> usize,
    ) -> Vec<String> {
        let values: Vec<usize> = self.history.iter().map(get_value).collect();
        let scale_max = values.iter().copied().fold(min_scale.max(1), usize::max);
        let scale = style(format!("(0 to {scale_max})")).dim();
        let caption = format!("{name} {} {scale}", style(values[values.len() - 1]).bold());
        let rows = (0..GRAPH_HEIGHT).rev().map(|row| {
            let eighths = |value: &usize| {
                (value * GRAPH_HEIGHT * 8).div_ceil(scale_max).saturating_sub(row * 8)
            };
            let bars: String = values.iter().map(|value| BARS[eighths(value).min(8)]).collect();
            style(format!("{bars:>GRAPH_WIDTH$}")).fg(color).to_string()
        });
        std::iter::once(caption).chain(rows).collect()
    }
}

fn render_side_panel(current: &Sample) -> Vec<String> {
    let mut lines = vec![style("The server: pg_stat_activity").bold().to_string()];
    match &current.sessions {
        Ok(sessions) => lines.extend(STATES.map(|(state, name)| {
            let ages = || sessions.iter().filter(|s| s.state == state).map(|s| s.age);
            let longest = ages().max().map(|age| format!("  longest {:.2} s", age.as_secs_f64()));
            format!("{name:10} {:3}{}", ages().count(), longest.unwrap_or_default())
        })),
        Err(error) => lines.push(error.to_string()),
    }
    lines.extend([
        String::new(),
        style(format!("{:8}{:>10}{:>10}", "Recent", "p50", "p99")).bold().to_string(),
    ]);
    let metrics = &current.metrics;
    let times = [
        ("wait", metrics.wait_time),
        ("hold", metrics.hold_time),
        ("connect", metrics.connect_time),
    ];
    lines.extend(times.map(|(name, time)| {
        let [p50, p99] = [time.p50, time.p99].map(|time| time.as_secs_f64() * 1e3);
        format!("{name:8}{p50:7.1} ms{p99:7.1} ms")
    }));
    lines.extend([
        String::new(),
        format!("{} waits, {} connects in total", current.stats.wait_count, metrics.dials),
    ]);
    lines
}

fn format_plain_line(current: &Sample, diagnosis: &Diagnosis) -> String {
    let server = match &current.sessions {
        Ok(sessions) => STATES
            .map(|(state, name)| {
                format!("{name} {}", sessions.iter().filter(|s| s.state == state).count())
            })
            .join(", "),
        Err(error) => error.to_string(),
    };
    let (in_use, idle, waiting) =
        (current.stats.in_use, current.stats.idle, current.metrics.waiting);
    let Diagnosis { name, evidence, advice } = diagnosis;
    let advice = advice.map(|advice| format!(" {advice}")).unwrap_or_default();
    format!(
        "pool: in use {in_use}, idle {idle}, waiting {waiting} | server: {server} | {name}: {evidence}.{advice}"
    )
}
