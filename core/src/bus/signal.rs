/// Resolves when the process is asked to stop: on SIGTERM or SIGINT, or on Ctrl-C off Unix.
///
/// On Unix it listens from the moment of the call, so call it before reporting that the service is
/// ready. It must be called inside a tokio runtime.
pub fn shutdown_signal() -> impl Future<Output = ()> + Send {
    #[cfg(unix)]
    let signal_received = {
        use tokio::signal::unix::{SignalKind, signal};
        let signals = (signal(SignalKind::terminate()), signal(SignalKind::interrupt()));
        async move {
            let (mut terminate, mut interrupt) = (signals.0?, signals.1?);
            tokio::select! {
                _ = terminate.recv() => Ok::<_, std::io::Error>(()),
                _ = interrupt.recv() => Ok(()),
            }
        }
    };
    #[cfg(not(unix))]
    let signal_received = tokio::signal::ctrl_c();

    async move {
        if let Err(error) = signal_received.await {
            tracing::error!(%error, "cannot listen for signals, so the process will not drain");
            std::future::pending().await
        }
    }
}
