//! Handlers: how an application declares them, and what they can use while they run.

mod attempt;
mod context;
mod definition;
mod erased;
mod error;
mod middleware;
mod policy;
mod transaction;
mod transactional;

pub(crate) use attempt::{Attempt, Effects, HandlerInfo};
pub use context::Context;
pub use definition::{Handler, HandlerFn};
pub(crate) use erased::ErasedHandler;
pub use error::{HandlerError, OrPermanent};
pub(crate) use middleware::{Layer, build_layer};
pub use middleware::{Middleware, Next};
pub(crate) use policy::Policy;
pub(crate) use transaction::{AttemptTransaction, BindStoreFn, TransactionFactory};
pub use transactional::{TransactionalFn, Tx};
