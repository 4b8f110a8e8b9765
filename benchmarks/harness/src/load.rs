//! The messages that every target sends.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

/// How many keys the orders are spread over.
pub const KEY_COUNT: usize = 1000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    pub messages: usize,
    /// The approximate size of each message, as JSON.
    pub bytes: usize,
    pub shape: Shape,
}

/// The structure of a message, which determines the cost of its JSON.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Shape {
    /// A list of small objects, as in most business messages.
    Lines,
    /// One long string, which is the cheapest JSON of its size, and so shows the most overhead.
    Text,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub number: usize,
    customer: String,
    paid: bool,
    note: String,
    lines: Vec<Line>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Line {
    sku: String,
    description: String,
    quantity: u32,
    unit_cents: u64,
}

impl Order {
    /// The ordering key in [`Flow::Keyed`](crate::Flow::Keyed).
    pub fn key(&self) -> String {
        format!("key-{}", self.number % KEY_COUNT)
    }
}

const EMPTY_ORDER_BYTES: usize = 76;
const LINE_BYTES: usize = 94;

impl Load {
    pub fn new(messages: usize, bytes: usize) -> Self {
        Self { messages, bytes, shape: Shape::Lines }
    }

    pub fn order(self, number: usize) -> Order {
        let payload_bytes = self.bytes.saturating_sub(EMPTY_ORDER_BYTES);
        let count = match self.shape {
            Shape::Lines => payload_bytes / LINE_BYTES,
            Shape::Text => 0,
        };
        let line = |_| Line {
            sku: "SKU-100234".into(),
            description: "Stoneware mug, 350 ml, blue".into(),
            quantity: 2,
            unit_cents: 1200,
        };
        let (note, lines) =
            ("x".repeat(payload_bytes - count * LINE_BYTES), (0..count).map(line).collect());
        Order { number, customer: "customer-42".into(), paid: false, note, lines }
    }

    /// Sends every order, with at most `in_flight` concurrent sends. Send `n` starts only after
    /// send `n - in_flight` is confirmed, so the orders of one key never overlap.
    pub async fn send<F: Future<Output = Result<()>>>(
        self,
        in_flight: usize,
        send: impl Fn(Order) -> F,
    ) -> Result<()> {
        if in_flight == 1 {
            for number in 0..self.messages {
                send(self.order(number)).await?;
            }
            return Ok(());
        }
        let sends = stream::iter(0..self.messages).map(|number| send(self.order(number)));
        sends.buffered(in_flight).try_collect().await
    }
}
