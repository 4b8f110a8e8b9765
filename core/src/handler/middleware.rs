use std::{fmt, future::Future, sync::Arc};

use super::{attempt::HandlerFuture, context::Context, error::HandlerError};

/// Code that wraps each attempt of a handler, in the form
/// `async fn(ctx: Context<S>, next: Next) -> Result<(), HandlerError>`.
///
/// It runs after the message is decoded, and inside the attempt's timeout. Its result is the
/// attempt's result.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not middleware",
    note = "middleware is `async fn(ctx: Context<State>, next: Next) -> Result<(), HandlerError>`"
)]
pub trait Middleware<S>: Send + Sync + 'static {
    /// Wraps one attempt.
    fn call(
        &self,
        ctx: Context<S>,
        next: Next,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send;
}

#[diagnostic::do_not_recommend]
impl<F, Fut, S> Middleware<S> for F
where
    F: Fn(Context<S>, Next) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), HandlerError>> + Send,
{
    fn call(
        &self,
        ctx: Context<S>,
        next: Next,
    ) -> impl Future<Output = Result<(), HandlerError>> + Send {
        self(ctx, next)
    }
}

/// The rest of an attempt: the inner middleware, and the handler.
#[must_use = "the handler does not run unless `run` is awaited"]
pub struct Next(HandlerFuture);

impl Next {
    /// Runs the inner middleware and the handler. If the handler fails, its sends are discarded, even
    /// if middleware then returns `Ok`.
    pub async fn run(self) -> Result<(), HandlerError> {
        self.0.await
    }
}

impl fmt::Debug for Next {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Next")
    }
}

pub(crate) type Layer<S> = Arc<dyn Fn(Context<S>, HandlerFuture) -> HandlerFuture + Send + Sync>;

pub(crate) fn build_layer<S: Send + Sync + 'static>(middleware: impl Middleware<S>) -> Layer<S> {
    let middleware = Arc::new(middleware);
    Arc::new(move |ctx, inner| {
        let middleware = Arc::clone(&middleware);
        Box::pin(async move { middleware.call(ctx, Next(inner)).await })
    })
}
