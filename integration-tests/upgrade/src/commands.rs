//! The commands that the driver writes to standard input, one JSON value a line.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use surebus::{Schedule, prelude::*};

use crate::{
    Error,
    database::Database,
    handlers::{Deposit, Event, FanOut, GetQuote, Job, Payload, Refund},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Command {
    Send(Box<SendCommand>),
    Cancel(Schedule),
    GetCounters,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SendCommand {
    message_type: MessageType,
    /// `None` publishes the message.
    endpoint: Option<String>,
    payload: Payload,
    id: String,
    key: Option<String>,
    correlation_id: String,
    tenant: String,
    delay_seconds: Option<u64>,
    /// Whether to write an outbox row in a transaction.
    outbox: bool,
    /// Whether to return a `Schedule`.
    cancellable: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum MessageType {
    Job,
    Deposit,
    Refund,
    Event,
    FanOut,
    GetQuote,
}

pub(crate) async fn execute(
    bus: &Bus,
    store: &impl Database,
    command: Command,
) -> Result<Value, Error> {
    let command = match command {
        Command::Send(command) => command,
        Command::Cancel(schedule) => return Ok(json!(bus.cancel(&schedule).await?)),
        Command::GetCounters => return Ok(json!({ "duplicates": bus.counters().duplicates })),
    };
    let payload = command.payload.clone();
    match command.message_type {
        MessageType::Job => command.send(bus, store, &Job(payload)).await,
        MessageType::Deposit => command.send(bus, store, &Deposit(payload)).await,
        MessageType::Refund => command.send(bus, store, &Refund(payload)).await,
        MessageType::Event => command.send(bus, store, &Event(payload)).await,
        MessageType::FanOut => command.send(bus, store, &FanOut(payload)).await,
        MessageType::GetQuote => {
            let endpoint = command.endpoint.as_deref().ok_or("a request needs an `endpoint`")?;
            let (request, options) = (GetQuote(payload), command.to_options());
            let response = bus.request_with(endpoint, &request, options, REQUEST_TIMEOUT).await;
            Ok(json!(response.map_err(|error| error.to_string())?))
        }
    }
}

impl SendCommand {
    fn to_options(&self) -> SendOptions {
        let mut options = SendOptions::new()
            .id(self.id.clone())
            .correlation_id(&self.correlation_id)
            .header("tenant", &self.tenant);
        if let Some(key) = &self.key {
            options = options.key(key);
        }
        if let Some(seconds) = self.delay_seconds {
            options = options.delay(Duration::from_secs(seconds));
        }
        options
    }

    async fn send<D: Database>(
        &self,
        bus: &Bus,
        store: &D,
        message: &impl Message,
    ) -> Result<Value, Error> {
        // `Bus` and `Staging` have the same four methods, and no common trait.
        macro_rules! send_through {
            ($sender:expr) => {{
                let options = self.to_options();
                match (self.endpoint.as_deref(), self.cancellable) {
                    (Some(to), true) => Some($sender.schedule_send(to, message, options).await?),
                    (None, true) => Some($sender.schedule_publish(message, options).await?),
                    (Some(to), false) => {
                        $sender.send_with(to, message, options).await.map(|_| None)?
                    }
                    (None, false) => $sender.publish_with(message, options).await.map(|_| None)?,
                }
            }};
        }
        if !self.outbox {
            return Ok(json!(send_through!(bus)));
        }
        let mut transaction = store.begin_application_transaction().await?;
        let schedule = send_through!(bus.within(store, &mut transaction));
        D::commit_application_transaction(transaction).await?;
        Ok(json!(schedule))
    }
}
