//! Runs the example's `translate` hook on the official Python SDK's events, for each broker's
//! tests.

#[path = "../../../examples/foreign/cloud_events.rs"]
mod hook;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::prelude::*;
use surebus_integration_tests::wait_for_value;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "com.example.paid")]
struct Paid {
    text: String,
    cents: u128,
}

#[derive(Default)]
pub struct Events(Arc<Mutex<Vec<(String, String, u128)>>>);

impl Events {
    pub fn endpoint(&self, name: &str) -> Endpoint {
        let seen = Arc::clone(&self.0);
        let record_event = move |paid: Paid, ctx: Context| {
            seen.lock().push((ctx.message_id().into(), paid.text, paid.cents));
            async { Ok(()) }
        };
        Endpoint::new(name).translate(hook::translate).handler(Handler::new("note", record_event))
    }

    /// Waits for the four events that `python/cloud_events.py` sends, and checks their content.
    pub async fn wait_for_all(&self) {
        wait_for_value("the number of events", 4, async || self.0.lock().len()).await;
        let mut seen = self.0.lock().clone();
        seen.sort();
        let ids = ["/binary 0", "/binary 1", "/structured 0", "/structured 1"];
        assert_eq!(seen, ids.map(|id| (id.into(), "Zoë".into(), (1 << 64) + 1)));
    }
}
