use std::{io, thread};

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

/// A tokio runtime on a dedicated thread, for heartbeats and the renewal of locks and leases.
///
/// Its tasks, timers and sockets make progress while a handler blocks the application's runtime. A
/// socket belongs to the runtime that created it, so connect from a task of this one. Dropping this
/// value cancels its tasks and ends the thread, and does not block.
#[derive(Debug)]
pub struct BackgroundRuntime {
    handle: Handle,
    _shutdown_sender: oneshot::Sender<()>,
}

impl BackgroundRuntime {
    /// Starts the thread, named `thread_name`. Fails if the system has no thread or descriptor left.
    pub fn start(thread_name: &str) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        thread::Builder::new().name(thread_name.to_owned()).spawn(move || {
            // The sender is only ever dropped.
            let _ = runtime.block_on(shutdown_receiver);
        })?;
        Ok(Self { handle, _shutdown_sender: shutdown_sender })
    }

    /// The handle that spawns tasks on it.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}
