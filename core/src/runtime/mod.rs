//! Timeouts, backoff, shutdown and the supervision of tasks.

mod backoff;
mod keyed_queue;
mod purge;
mod shutdown;
mod supervisor;
mod timeout;

pub(crate) use backoff::RetryBackoff;
pub(crate) use keyed_queue::KeyedQueue;
pub(crate) use purge::run_store_purge_loop;
pub(crate) use shutdown::Shutdown;
pub(crate) use supervisor::{Supervisor, TaskGroup};
pub(crate) use timeout::{
    BROKER_CALL_TIMEOUT, call_broker, call_broker_with_timeout, call_store,
    call_store_with_timeout, extract_panic_message, sleep_until_optional, with_lazy_timeout,
};
