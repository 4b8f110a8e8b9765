//! The `send` and `publish` commands.

use std::{path::PathBuf, time::Duration};

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use serde::Serialize;
use surebus::{
    Bus, Codec, Destination, Json, MessageId, RawMessage, SendError, SendErrorKind, SendOptions,
};

use crate::{
    context::CommandContext,
    error::{CliError, CliResult, Exit},
    input::{Input, JsonValue},
    terminal::{ProgressTask, pluralize},
};

#[derive(clap::Args)]
pub(crate) struct Messages {
    /// A JSON or JSON Lines file with one body per value. `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// The message type name
    #[arg(long = "type", value_name = "TYPE", value_parser = NonEmpty::new())]
    pub(crate) message_type: String,
    /// The message id, for a single message [default: generated]
    #[arg(long, value_parser = NonEmpty::new())]
    id: Option<String>,
    /// Read each message's id from its body, at a JSON pointer such as /order_id
    #[arg(long, value_name = "POINTER", conflicts_with_all = ["id", "content_type"])]
    id_from: Option<String>,
    /// The key of every message
    #[arg(long, value_parser = NonEmpty::new())]
    key: Option<String>,
    /// Read each message's key from its body, at a JSON pointer
    #[arg(long, value_name = "POINTER", conflicts_with_all = ["key", "content_type"])]
    key_from: Option<String>,
    /// The correlation id of every message
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Add a header to every message
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
    /// Delay delivery by this duration, such as 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// How to send an input that is one JSON array
    #[arg(long, conflicts_with = "content_type")]
    array: Option<Array>,
    /// Send the entire input byte for byte as one body, with this content type
    #[arg(long, value_name = "MIME", value_parser = NonEmpty::new())]
    content_type: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Array {
    /// Each element is a message
    Split,
    /// The array is one message
    Whole,
}

#[derive(Serialize)]
struct SendReport<'a> {
    line: usize,
    id: Option<&'a MessageId>,
    outcome: &'static str,
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Messages {
    pub(crate) async fn run(
        &self,
        destination: Destination<'_>,
        context: &CommandContext,
    ) -> CliResult {
        context.broker.url()?;
        let input = Input::read(&self.file)?;
        let values = self.parse_input(&input)?;
        // `verify_only` prevents the creation of a misspelled topic. A send never creates an
        // endpoint, and the broker checks the endpoint's kind.
        let builder = match destination {
            Destination::Topic(_) => Bus::builder().verify_only(),
            Destination::Endpoint(_) => Bus::builder(),
        };
        let bus = context.broker.connect_with(builder).await?;
        let mut messages = Vec::new();
        for value in &values {
            let validated = self.build_message(value).and_then(|message| {
                bus.operator()
                    .check_send(destination, message.clone())
                    .map_err(|error| error.to_string())?;
                Ok(message)
            });
            let line = value.line;
            let to_usage_error =
                |cause| input.usage_error(format_args!("line {line}: {cause}. Nothing is sent"));
            messages.push(validated.map_err(to_usage_error)?);
        }

        let task = ProgressTask::start("Sending");
        let outcomes = if context.dry_run {
            Vec::new()
        } else {
            send_messages(bus, destination, messages, &task).await
        };
        let (task_result, unrouted) = (task.finish(), bus.counters().unrouted);
        let print_result = print_report(&values, &outcomes, unrouted, context);
        let first_failure = values
            .iter()
            .zip(&outcomes)
            .find_map(|(value, sent)| Some((value, sent.as_ref().err()?)));
        if let Some((JsonValue { line, .. }, error)) = first_failure {
            return Err(CliError::from(error)
                .exit
                .with_message(format_args!("line {line}: {error}")));
        }
        if let (1.., Destination::Topic(topic)) = (unrouted, destination) {
            return Err(Exit::NotFound.with_message(format_args!(
                "nothing subscribes to topic `{topic}`; check its name, or pass --topic"
            )));
        }
        task_result.and(print_result)
    }

    fn parse_input(&self, input: &Input) -> CliResult<Vec<JsonValue>> {
        if self.content_type.is_some() {
            return Ok(vec![JsonValue { line: 1, json: input.bytes.clone() }]);
        }
        let values = input.parse_values(self.array == Some(Array::Split))?;
        match &values[..] {
            [only] if only.json.starts_with(b"[") && self.array.is_none() => Err(input.usage_error(
                "the input is one array; pass --array split to send each element, or --array whole",
            )),
            [_, _, ..] if self.id.is_some() => Err(input.usage_error(
                "the input has several messages, which cannot share --id; use --id-from",
            )),
            _ => Ok(values),
        }
    }

    fn build_message(&self, value: &JsonValue) -> Result<RawMessage, String> {
        let resolve = |pointer: &Option<String>, literal: &Option<String>| match pointer {
            Some(pointer) => extract_field(&value.json, pointer),
            None => Ok(literal.clone().unwrap_or_default()),
        };
        let options = SendOptions::new()
            .id(resolve(&self.id_from, &self.id)?)
            .key(resolve(&self.key_from, &self.key)?)
            .correlation_id(self.correlation_id.clone().unwrap_or_default())
            .delay(self.delay.unwrap_or_default());
        let options =
            self.header.iter().fold(options, |options, (name, value)| options.header(name, value));
        let content_type = self.content_type.clone().unwrap_or(Json::CONTENT_TYPE.into());
        Ok(RawMessage::new(self.message_type.clone(), content_type, value.json.clone())
            .options(options))
    }
}

fn extract_field(json: &[u8], pointer: &str) -> Result<String, String> {
    let body: serde_json::Value =
        serde_json::from_slice(json).map_err(|error| error.to_string())?;
    match body.pointer(pointer) {
        Some(serde_json::Value::String(text)) if !text.is_empty() => Ok(text.clone()),
        // A number that was parsed as a float may have been rounded.
        Some(serde_json::Value::Number(number)) if !number.is_f64() => Ok(number.to_string()),
        _ => Err(format!(
            "the body has no non-empty string or integer at {pointer:?}; pass a pointer \
             such as /order_id"
        )),
    }
}

/// Sends the first message alone, so that a wrong destination is detected before the rest are sent.
async fn send_messages(
    bus: &Bus,
    destination: Destination<'_>,
    messages: Vec<RawMessage>,
    task: &ProgressTask,
) -> Vec<Result<MessageId, SendError>> {
    task.bar.set_length(messages.len() as u64);
    let mut messages =
        task.bar.wrap_iter(messages.into_iter()).take_while(|_| !task.is_interrupted());
    let mut outcomes = Vec::new();
    for batch_size in [1, usize::MAX] {
        match bus.operator().send(destination, messages.by_ref().take(batch_size)).await {
            Ok(ids) => outcomes.extend(ids.into_iter().map(Ok)),
            Err(error) => outcomes.extend_from_slice(error.outcomes()),
        }
        if outcomes.iter().any(Result::is_err) || bus.counters().unrouted > 0 {
            break;
        }
    }
    outcomes
}

fn print_report(
    values: &[JsonValue],
    outcomes: &[Result<MessageId, SendError>],
    unrouted: u64,
    context: &CommandContext,
) -> CliResult {
    if context.terminal.json {
        return values.iter().enumerate().try_for_each(|(index, JsonValue { line, .. })| {
            let (id, outcome) = match outcomes.get(index) {
                None => (None, "not-sent"),
                Some(Ok(id)) if unrouted >= outcomes.len() as u64 => (Some(id), "no-subscriber"),
                Some(Ok(id)) => (Some(id), "sent"),
                Some(Err(error)) => match error.kind() {
                    SendErrorKind::Refused => (error.id(), "refused"),
                    SendErrorKind::Unavailable => (error.id(), "not-sent"),
                    SendErrorKind::Unknown => (error.id(), "unknown"),
                },
            };
            context.terminal.print_result(&SendReport { line: *line, id, outcome }, "")
        });
    }
    let total = pluralize(values.len() as u64, "message");
    let sent_count = (outcomes.iter().flatten().count() as u64).saturating_sub(unrouted);
    context.terminal.print_summary(&match outcomes {
        _ if context.dry_run => format!("Would send {total}."),
        _ if sent_count < values.len() as u64 => format!("Sent {sent_count} of {total}."),
        [Ok(id)] => format!("Sent {total}, with the id {id:?}."),
        _ => format!("Sent {total}."),
    })
}
