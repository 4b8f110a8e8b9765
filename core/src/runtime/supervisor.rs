//! Starts every background task of a bus, and stops the bus if one of them panics. A bus that had
//! lost a task would report itself healthy, and stall.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

use super::shutdown::Shutdown;

/// Clones are the same supervisor.
#[derive(Clone, Default)]
pub(crate) struct Supervisor(Arc<SupervisorState>);

#[derive(Default)]
struct SupervisorState {
    shutdown: Shutdown,
    has_panicked: AtomicBool,
    tracked_tasks: TaskTracker,
}

/// Supervised tasks that belong to one component. Dropping the group aborts them.
pub(crate) struct TaskGroup<T = ()> {
    supervisor: Supervisor,
    tasks: JoinSet<Option<T>>,
}

impl Supervisor {
    pub(crate) fn shutdown(&self) -> &Shutdown {
        &self.0.shutdown
    }

    pub(crate) fn has_panicked(&self) -> bool {
        self.0.has_panicked.load(Ordering::Relaxed)
    }

    pub(crate) fn create_group<T>(&self) -> TaskGroup<T> {
        TaskGroup { supervisor: self.clone(), tasks: JoinSet::new() }
    }

    /// Starts a task that ends by itself, and that a shutdown does not wait for.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.catch_panic(task));
    }

    /// Starts a task that a shutdown briefly waits for, before it disconnects from the broker.
    pub(crate) fn spawn_tracked(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tracked_tasks.spawn(self.catch_panic(task));
    }

    pub(crate) fn tracked_task_count(&self) -> usize {
        self.0.tracked_tasks.len()
    }

    pub(crate) async fn wait_for_tracked_tasks(&self) {
        self.0.tracked_tasks.close();
        self.0.tracked_tasks.wait().await;
    }

    /// Runs `task`. If it panics, this starts a shutdown and returns `None`.
    pub(crate) fn catch_panic<F: Future>(
        &self,
        task: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let state = Arc::clone(&self.0);
        AssertUnwindSafe(task).catch_unwind().map(move |result| {
            if result.is_err() {
                state.has_panicked.store(true, Ordering::Relaxed);
                state.shutdown.draining.cancel();
            }
            result.ok()
        })
    }
}

impl<T: Send + 'static> TaskGroup<T> {
    pub(crate) fn spawn(&mut self, task: impl Future<Output = T> + Send + 'static) {
        self.tasks.spawn(self.supervisor.catch_panic(task));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Waits for a task to end, and returns its output unless it panicked. It never returns while the
    /// group is empty. Cancelling it loses nothing.
    pub(crate) async fn wait_for_next(&mut self) -> Option<T> {
        match self.tasks.join_next().await {
            Some(result) => result.ok().flatten(),
            None => std::future::pending().await,
        }
    }

    /// Returns the output of a task that has already ended, if there is one.
    pub(crate) fn take_finished(&mut self) -> Option<T> {
        std::iter::from_fn(|| self.tasks.try_join_next()).find_map(|result| result.ok().flatten())
    }

    pub(crate) async fn wait_for_all(&mut self) {
        while self.tasks.join_next().await.is_some() {}
    }

    /// Aborts every task, and waits until they have been dropped.
    pub(crate) async fn abort_all(&mut self) {
        self.tasks.shutdown().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_panic_in_a_task_starts_a_shutdown() {
        let supervisor = Supervisor::default();
        let mut group = supervisor.create_group();
        group.spawn(async { 7 });
        assert_eq!(group.wait_for_next().await, Some(7));
        group.spawn(std::future::pending());
        group.abort_all().await;
        assert!(!supervisor.has_panicked() && !supervisor.shutdown().draining.is_cancelled());

        supervisor.spawn_tracked(async { panic!("injected") });
        supervisor.wait_for_tracked_tasks().await;
        assert!(supervisor.has_panicked() && supervisor.shutdown().draining.is_cancelled());
    }
}
