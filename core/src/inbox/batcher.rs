//! Combines the requests that arrive during one call to the store into the next call.

use std::collections::{BTreeMap, btree_map::Entry};

use tokio::sync::{mpsc, oneshot};

use crate::{
    error::StoreError,
    runtime::{Supervisor, call_store},
    store::InboxKey,
};

const MAX_BATCH_SIZE: usize = 1024;

type Response<Output> = Result<Output, StoreError>;
type PendingRequest<Input, Output> = (Input, oneshot::Sender<Response<Output>>);

/// The channel is unbounded, since every sender is a worker that waits for its response.
pub(super) struct RequestBatcher<Input, Output>(
    mpsc::UnboundedSender<PendingRequest<Input, Output>>,
);

impl<Input: Send + 'static, Output: Send + 'static> RequestBatcher<Input, Output> {
    /// `call` receives inputs that are sorted by key and have distinct keys. It returns one output
    /// for each.
    pub(super) fn spawn<F: Future<Output = Response<Vec<Output>>> + Send>(
        supervisor: &Supervisor,
        get_key: fn(&Input) -> &InboxKey,
        call: impl Fn(Vec<Input>) -> F + Send + 'static,
    ) -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel::<PendingRequest<Input, Output>>();
        supervisor.spawn(async move {
            let mut pending = Vec::new();
            while !pending.is_empty() || receiver.recv_many(&mut pending, MAX_BATCH_SIZE).await > 0
            {
                let mut distinct = BTreeMap::new();
                for request in std::mem::take(&mut pending) {
                    match distinct.entry(get_key(&request.0).clone()) {
                        Entry::Vacant(entry) => drop(entry.insert(request)),
                        Entry::Occupied(_) => pending.push(request),
                    }
                }
                let (inputs, responders): (_, Vec<_>) = distinct.into_values().unzip();
                let mut outputs = call_store(call(inputs)).await.map(Vec::into_iter);
                for responder in responders {
                    let response = outputs.as_mut().map_err(|error| error.clone());
                    // The caller may have been cancelled.
                    let _ = responder.send(
                        response
                            .and_then(|outputs| outputs.next().ok_or_else(missing_result_error)),
                    );
                }
            }
        });
        Self(sender)
    }

    pub(super) async fn submit(&self, input: Input) -> Response<Output> {
        let (responder, response) = oneshot::channel();
        self.0.send((input, responder)).map_err(|_| missing_result_error())?;
        response.await.map_err(|_| missing_result_error())?
    }
}

fn missing_result_error() -> StoreError {
    StoreError::unavailable("the inbox's store returned no result for a key")
}
