//! Advances time, whether or not the test has paused tokio's clock.

use std::time::Duration;

use tokio::time::{Instant, advance, pause, resume};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Clock {
    Paused,
    /// Needed with a database: a paused clock advances to the next deadline whenever all tasks
    /// wait, as they do for its I/O.
    Running,
}

impl Clock {
    /// Measures whether time advances, since tokio has no API that reports it.
    pub(super) fn current() -> Self {
        let before = Instant::now();
        std::thread::sleep(Duration::from_micros(1));
        if Instant::now() == before { Self::Paused } else { Self::Running }
    }

    /// The maximum time to wait for a bus to become idle.
    pub(super) fn idle_timeout(self) -> Duration {
        match self {
            Self::Paused => Duration::from_hours(24),
            Self::Running => Duration::from_mins(1),
        }
    }

    pub(super) async fn jump_to(self, time: Instant) {
        if self == Self::Running {
            pause();
        }
        advance(time.saturating_duration_since(Instant::now())).await;
        if self == Self::Running {
            resume();
        }
    }
}
