//! The threads that call into librdkafka.

use std::{
    ops::Deref,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use surebus_core::transport::TransportError;
use tokio::time::{Instant, sleep};

const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The threads of one transport, so that `close` can join them.
#[derive(Clone, Default)]
pub(crate) struct Threads(Arc<Mutex<Vec<JoinHandle<()>>>>);

impl Threads {
    pub(crate) fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), TransportError> {
        self.join_finished();
        let handle = spawn_named_thread(name, work)?;
        self.0.lock().push(handle);
        Ok(())
    }

    /// Waits for every thread to end. Those that are still running after `timeout` are left to run.
    pub(crate) async fn join_all(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.join_finished() > 0 && Instant::now() < deadline {
            sleep(JOIN_POLL_INTERVAL).await;
        }
    }

    /// Returns the number of threads that are still running. Blocks only for thread-local
    /// destructors.
    fn join_finished(&self) -> usize {
        let mut handles = self.0.lock();
        let finished: Vec<_> = handles.extract_if(.., |handle| handle.is_finished()).collect();
        let running_count = handles.len();
        drop(handles);
        for handle in finished {
            // The panic hook has already reported a panic.
            let _ = handle.join();
        }
        running_count
    }
}

fn spawn_named_thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, TransportError> {
    let spawned = thread::Builder::new().name(format!("kafka-{name}")).spawn(work);
    spawned.map_err(|error| TransportError::unavailable(format!("cannot start a thread: {error}")))
}

/// A client that is destroyed on a dedicated thread, because destroying one blocks, and can hang.
pub(crate) struct DropOnThread<T> {
    // Fields are dropped in this order, which leaves the thread with the last reference.
    client: Arc<T>,
    _drop_sender: mpsc::Sender<()>,
}

impl<T: Send + Sync + 'static> DropOnThread<T> {
    pub(crate) fn new(client: T, threads: &Threads) -> Result<Self, TransportError> {
        let (client, (drop_sender, drop_receiver)) = (Arc::new(client), mpsc::channel());
        let last_reference = Arc::clone(&client);
        threads.spawn("destroy", move || {
            // The sender is only ever dropped.
            let _ = drop_receiver.recv();
            drop(last_reference);
        })?;
        Ok(Self { client, _drop_sender: drop_sender })
    }
}

impl<T> Deref for DropOnThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.client
    }
}
