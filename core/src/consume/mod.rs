//! The way in. A [`consumer`] keeps a receiver open, its [`unordered`] or [`ordered`] fetch loop fills the
//! work queue, and each [`worker`] has one delivery at a time [`process`]ed.

mod consumer;
mod crash_guard;
mod crash_history;
mod forwarder;
mod ordered;
mod prefetch;
mod process;
mod receiver;
mod select;
mod unordered;
mod worker;

pub(crate) use consumer::Consumer;
pub(crate) use receiver::ActiveReceiver;
