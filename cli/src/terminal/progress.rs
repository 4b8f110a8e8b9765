//! The progress bar and graceful interruption of a long-running operation.

use std::sync::{
    Once,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::stderr::print_error;
use crate::error::{CliResult, Exit};

static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A running operation. Its bar is drawn on standard error, and only if that is a terminal.
pub(crate) struct ProgressTask {
    pub(crate) bar: ProgressBar,
}

impl ProgressTask {
    pub(crate) fn start(label: &'static str) -> Self {
        static SIGNAL_LISTENER: Once = Once::new();
        SIGNAL_LISTENER.call_once(|| drop(tokio::spawn(run_signal_loop())));
        IS_RUNNING.store(true, Relaxed);
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {eta}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Self { bar: ProgressBar::no_length().with_style(style).with_message(label) }
    }

    /// Starts without a visible bar, for an operation whose output would interleave with one.
    pub(crate) fn start_hidden() -> Self {
        let task = Self::start("");
        task.bar.set_draw_target(ProgressDrawTarget::hidden());
        task
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        IS_INTERRUPTED.load(Relaxed)
    }

    /// Clears the bar, and fails if a signal interrupted the operation.
    pub(crate) fn finish(self) -> CliResult {
        if self.is_interrupted() {
            return Err(Exit::Interrupted
                .with_message("interrupted; the remaining messages were not processed"));
        }
        Ok(())
    }
}

impl Drop for ProgressTask {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        IS_RUNNING.store(false, Relaxed);
    }
}

async fn run_signal_loop() {
    loop {
        surebus::shutdown_signal().await;
        if IS_INTERRUPTED.swap(true, Relaxed) || !IS_RUNNING.load(Relaxed) {
            std::process::exit(Exit::Interrupted as i32);
        }
        print_error(
            "Stopping. Interrupt again to exit immediately; no message is lost either way.",
        );
    }
}
