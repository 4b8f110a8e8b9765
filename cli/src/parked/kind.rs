//! The three queues that hold an endpoint's parked messages.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ParkedKind {
    Errors,
    Skipped,
    Faults,
}
