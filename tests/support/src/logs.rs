//! Captures what is logged through `log`.
//!
//! A process has one logger, so a test finds its own lines by a marker, such as its database's name.

use std::sync::{Mutex, Once};

use log::{Level, LevelFilter, Log, Metadata, Record};

#[derive(Clone, Debug)]
pub struct Line {
    pub level: Level,
    pub text: String,
}

/// The lines logged by any thread since a call to `capture`.
#[derive(Debug)]
pub struct Logs {
    start_index: usize,
}

pub fn capture() -> Logs {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        log::set_logger(&Recorder).expect("no other logger is installed");
        log::set_max_level(LevelFilter::Debug);
    });
    Logs { start_index: LINES.lock().unwrap().len() }
}

impl Logs {
    pub fn find_lines(&self, marker: &str) -> Vec<Line> {
        let lines = LINES.lock().unwrap();
        let matching = lines[self.start_index..].iter().filter(|line| line.text.contains(marker));
        matching.cloned().collect()
    }
}

static LINES: Mutex<Vec<Line>> = Mutex::new(Vec::new());

struct Recorder;

impl Log for Recorder {
    /// Excludes debug records of other crates: the driver logs every statement at that level, which
    /// would use too much memory in a stress test.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= Level::Info || metadata.target().starts_with("millpond")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let line = Line { level: record.level(), text: record.args().to_string() };
            LINES.lock().unwrap().push(line);
        }
    }

    fn flush(&self) {}
}
