//! A transport's receiver, used without a bus.

use surebus::transport::{Delivery, Prefetch, Receiver, Transport};

use super::{MAIN, TestContext, with_timeout};

pub(crate) struct RawReceiver {
    pub(crate) inner: Box<dyn Receiver>,
}

impl RawReceiver {
    /// Starts fetching from [`MAIN`], which must have been provisioned.
    pub(crate) async fn open(test: &TestContext, prefetch: usize) -> Self {
        let endpoints = test.topology().endpoints;
        let spec = endpoints.iter().find(|spec| spec.name.as_str() == MAIN).unwrap();
        let mut receiver =
            with_timeout("a receiver", test.client_transport.open_receiver(spec)).await.unwrap();
        with_timeout("a receiver to resume", receiver.resume(Prefetch::new(prefetch)))
            .await
            .unwrap();
        Self { inner: receiver }
    }

    /// Waits for exactly `count` deliveries.
    pub(crate) async fn receive(&mut self, count: usize) -> Vec<Delivery> {
        let mut batch = Vec::new();
        while batch.len() < count {
            with_timeout("a delivery", self.inner.next(&mut batch)).await.unwrap();
        }
        assert_eq!(batch.len(), count, "too many deliveries");
        batch
    }

    /// Pauses, releases `unsettled` and closes. The pause prevents another delivery of those messages.
    pub(crate) async fn close(mut self, mut unsettled: Vec<Delivery>) {
        with_timeout("a pause", self.inner.pause(&mut unsettled)).await.unwrap();
        drop(unsettled);
        with_timeout("a receiver to close", self.inner.close()).await;
    }
}
