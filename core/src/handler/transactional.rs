//! Handlers that are given a transaction.

use std::{
    any::Any,
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use tokio::sync::{OwnedMappedMutexGuard, OwnedMutexGuard};

use super::{
    context::Context,
    definition::Handler,
    error::HandlerError,
    transaction::{StoreTransaction, bind_store},
};
use crate::{
    message::{Message, Request},
    store::TransactionalStore,
};

/// The transaction of one attempt, in the store `T`. It dereferences to the store's connection.
///
/// The bus commits it if the attempt succeeds, and rolls it back if not.
pub struct Tx<T: TransactionalStore>(OwnedMappedMutexGuard<Option<T::Transaction>, T::Transaction>);

impl<T: TransactionalStore> Deref for Tx<T> {
    type Target = T::Connection;

    fn deref(&self) -> &T::Connection {
        &self.0
    }
}

impl<T: TransactionalStore> DerefMut for Tx<T> {
    fn deref_mut(&mut self) -> &mut T::Connection {
        &mut self.0
    }
}

impl<T: TransactionalStore> fmt::Debug for Tx<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tx")
    }
}

/// An async function or closure of the form
/// `async fn(message: M, ctx: Context<S>, tx: Tx<Store>) -> Result<R, HandlerError>`, where `R` is
/// `()` for all but a responder.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transactional handler",
    note = "a transactional handler is `async fn(message: M, ctx: Context<State>, tx: Tx<Store>) -> Result<(), HandlerError>`",
    note = "`Store` is the type of the inbox's store, such as `PostgresStore`",
    note = "to return a response instead of `()`, use `Handler::transactional_responder`"
)]
pub trait TransactionalFn<M, S, T: TransactionalStore, R = ()>: Send + Sync + 'static {
    /// Handles one message.
    fn call(
        &self,
        message: M,
        ctx: Context<S>,
        tx: Tx<T>,
    ) -> impl Future<Output = Result<R, HandlerError>> + Send;
}

#[diagnostic::do_not_recommend]
impl<F, Fut, M, S, T: TransactionalStore, R> TransactionalFn<M, S, T, R> for F
where
    F: Fn(M, Context<S>, Tx<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<R, HandlerError>> + Send,
{
    fn call(
        &self,
        message: M,
        ctx: Context<S>,
        tx: Tx<T>,
    ) -> impl Future<Output = Result<R, HandlerError>> + Send {
        self(message, ctx, tx)
    }
}

impl<S: Send + Sync + 'static> Handler<S> {
    /// A handler whose every attempt runs in a transaction of its [inbox](crate::Inbox)'s store.
    ///
    /// Its writes, the inbox record and its sends commit atomically, so its effect happens exactly
    /// once. To send, it needs an [`Outbox`](crate::Outbox) in the same store.
    pub fn transactional<M: Message, T: TransactionalStore>(
        name: impl Into<String>,
        handle: impl TransactionalFn<M, S, T>,
    ) -> Self {
        let handle = Arc::new(handle);
        let handle = move |message: M, ctx: Context<S>| {
            run_in_transaction(Arc::clone(&handle), message, ctx)
        };
        Self { bind_store: Some(bind_store::<T>), ..Self::new(name, handle) }
    }

    /// A [transactional](Self::transactional) [responder](Self::responder). Its response commits with
    /// its writes, and is sent after that.
    pub fn transactional_responder<M: Request, T: TransactionalStore>(
        name: impl Into<String>,
        respond: impl TransactionalFn<M, S, T, M::Response>,
    ) -> Self {
        let respond = Arc::new(respond);
        let respond = move |request: M, ctx: Context<S>| {
            run_in_transaction(Arc::clone(&respond), request, ctx)
        };
        Self { bind_store: Some(bind_store::<T>), ..Self::responder(name, respond) }
    }
}

/// Calls `handle` with the transaction of the attempt that `ctx` belongs to.
async fn run_in_transaction<M, S, T: TransactionalStore, R>(
    handle: Arc<impl TransactionalFn<M, S, T, R>>,
    message: M,
    ctx: Context<S>,
) -> Result<R, HandlerError> {
    let build_ended_error =
        || HandlerError::permanent("the handler's attempt and its transaction have already ended");
    let store_transaction: Arc<StoreTransaction<T>> = ctx
        .transaction()
        .and_then(|erased| (erased as Arc<dyn Any + Send + Sync>).downcast().ok())
        .ok_or_else(build_ended_error)?;
    let slot = Arc::clone(&store_transaction.transaction).lock_owned().await;
    let tx = OwnedMutexGuard::try_map(slot, Option::as_mut).map_err(|_| build_ended_error())?;
    let (result, store_fault) = tokio::select! {
        biased;
        result = handle.call(message, ctx, Tx(tx)) => {
            let error = result.as_ref().err().map(HandlerError::get_ref);
            let store_fault = error.and_then(|error| store_transaction.store.classify_handler_error(error));
            (result, store_fault)
        }
        // The block defers the call until the handler first waits.
        error = async { store_transaction.store.wait_for_connection_loss().await } => {
            (Err(error.clone().into()), Some(error))
        }
    };
    store_transaction.record_handler_result(result.is_ok(), store_fault);
    result
}
