//! Waiting for conditions. No case asserts on speed, so every wait has the same long timeout.

use std::{fmt::Debug, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

/// Long enough for a broker to detect a crashed consumer, on a loaded machine.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Waits for `future`, and panics with `description` after 120 seconds.
pub async fn with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    timeout(WAIT_TIMEOUT, future)
        .await
        .unwrap_or_else(|_| panic!("timed out after {WAIT_TIMEOUT:?} waiting for {description}"))
}

/// Polls `read` until it returns `expected`, and panics with `description` after 120 seconds.
pub async fn wait_for_value<T: PartialEq + Debug>(
    description: &str,
    expected: T,
    mut read: impl AsyncFnMut() -> T,
) {
    let started_at = Instant::now();
    loop {
        let actual = with_timeout(description, read()).await;
        if actual == expected {
            return;
        }
        assert!(
            started_at.elapsed() < WAIT_TIMEOUT,
            "timed out after {WAIT_TIMEOUT:?} waiting for {description}: expected {expected:?}, got {actual:?}"
        );
        sleep(Duration::from_millis(5) + started_at.elapsed() / 20).await;
    }
}

/// Polls `condition` until it is true, and panics with `description` after 120 seconds.
pub async fn wait_until(description: &str, condition: impl Fn() -> bool) {
    wait_for_value(description, true, async || condition()).await;
}

/// Waits 250 ms before an assertion that something has not happened.
///
/// On a loaded machine such an assertion can miss a bug. Use this only where no later event can serve
/// as a barrier, and say why at the call.
pub(crate) async fn sleep_for_quiet_period() {
    sleep(Duration::from_millis(250)).await;
}

/// Blocks tasks until it is opened. It never closes again.
#[derive(Clone, Default)]
pub(crate) struct Latch(watch::Sender<bool>);

impl Latch {
    pub(crate) fn open(&self) {
        self.0.send_replace(true);
    }

    pub(crate) fn is_open(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn opened(&self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }
}
