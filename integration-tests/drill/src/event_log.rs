//! The log of a run's events, which is independent of the library and its servers.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

use crate::ExpectedWork;

/// One line of the event log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// The time of the event, in milliseconds.
    pub time_ms: u64,
    /// The process that recorded the event.
    pub process_id: u32,
    /// The recorded event.
    pub event: Event,
}

/// An event of a run. Each `u64` is a message number, unless it is documented as a send token.
///
/// A send token is a random number in the body that identifies one send attempt.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Event {
    /// A send returned `Ok`, or its transaction committed.
    Accepted(u64),
    /// A valid send was refused permanently.
    Refused(u64),
    /// No message with this send token may arrive: its handler attempt failed, its transaction was
    /// rolled back, or its send returned `Unavailable`.
    MustNotArrive(u64),
    /// A database failover lost the commit of its outbox row, of its transactional handler, or both.
    CommitLost(u64),
    /// A slow handler has started.
    HandlerStarted(u64),
    /// A handler completed this work. The last field is the message's send token.
    Completed(u64, ExpectedWork, u64),
    /// A delayed message arrived before it was due.
    Early(u64),
    /// The received body differs from the sent body.
    Corrupt(u64),
    /// The final audit found the message parked.
    Parked(u64),
    /// The final audit found one row that the message's transactional handler wrote.
    Effect(u64),
    /// The readiness of the bus changed to this value.
    Ready(bool),
    /// The resident memory in KiB, task count and file descriptor count of the process.
    ResourceUsage([u64; 3]),
}

/// The destination of one process's events.
pub(crate) trait EventLog: Send + Sync {
    /// The time in milliseconds, on a clock that all writers share.
    fn now(&self) -> u64;

    fn record(&self, event: Event);
}

pub(crate) fn unix_time_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// A file that all processes append to, so that the order of its lines is the order of events.
pub(crate) struct FileEventLog(File);

impl FileEventLog {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        File::options().create(true).append(true).open(path).map(Self)
    }
}

impl EventLog for FileEventLog {
    fn now(&self) -> u64 {
        unix_time_ms()
    }

    /// Uses one unbuffered write, which survives SIGKILL. A kill can truncate the write, so each
    /// entry starts with a newline.
    fn record(&self, event: Event) {
        let entry = LogEntry { time_ms: self.now(), process_id: std::process::id(), event };
        let line =
            format!("\n{}\n", serde_json::to_string(&entry).expect("an entry serializes to JSON"));
        if let Err(error) = (&self.0).write_all(line.as_bytes()) {
            // The bus would treat a panic as a handler failure.
            eprintln!("cannot write to the event log: {error}");
            std::process::abort();
        }
    }
}

/// Reads a [`FileEventLog`] while it is being appended to.
pub(crate) struct EventLogReader {
    file: BufReader<File>,
    line: String,
}

impl EventLogReader {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: BufReader::new(File::open(path)?), line: String::new() })
    }

    /// Skips truncated lines: their writer was killed before it could act on the event.
    pub(crate) fn read_next(&mut self) -> io::Result<Option<LogEntry>> {
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let line = std::mem::take(&mut self.line);
            if line.len() > 1
                && let Ok(entry) = serde_json::from_str(&line)
            {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }
}
