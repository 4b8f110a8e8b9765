//! Publishes orders, the same way on every broker.

use anyhow::Result;
use harness::Order;
use ruststream::prelude::*;
use serde::Serialize;

/// ruststream publishes only the types of the crate that calls it.
#[derive(Serialize, Outgoing)]
#[serde(transparent)]
struct OutgoingOrder<'a>(&'a Order);

pub struct Sender<P> {
    pub publisher: P,
    pub destination: String,
    /// The header in which the broker's crate looks for the key, if orders have one.
    pub key_header: Option<&'static str>,
}

impl<P: Publisher> Sender<P> {
    pub async fn send(&self, order: &Order) -> Result<()> {
        let outgoing = OutgoingOrder(order);
        let message = self.publisher.message(&outgoing).to(&self.destination);
        let Some(name) = self.key_header else {
            return Ok(message.publish().await?);
        };
        let mut headers = HeaderMap::new();
        headers.insert(name, order.key());
        Ok(message.with_headers(headers).publish().await?)
    }
}
