//! The steps of an execution, from the outermost to the innermost. Each wraps the next, and
//! two of them also call a step that wraps nothing.
//!
//! | step | does |
//! |---|---|
//! | [`deduplicate`] | skips what the inbox has as done or busy, and records what finishes |
//! | [`retry`] | repeats the steps below, and calls [`flush`] after a success |
//! | [`limit`] | waits for the backoff and the permits, and calls [`download`] for the first attempt |
//! | [`record`] | redacts the error, and reports the attempt to the metrics and the observer |
//! | [`transaction`] | opens and commits the transaction of a transactional handler |
//! | [`invoke`] | decodes, and calls the middleware and the handler within the timeout |
//!
//! Every step takes the whole set, and acts on the messages that are unfinished. It may finish some
//! of them, such as duplicates, and passes the rest on. An attempt succeeds or fails for all of those.

pub(super) mod deduplicate;
mod download;
mod flush;
mod invoke;
mod limit;
mod record;
pub(super) mod retry;
mod transaction;
