//! The operations of an entity's `$management` node.

use fe2o3_amqp_types::primitives::{Array, Value};

use super::arguments::{Arguments, as_binary, as_integer, as_list, as_long, as_text};
use super::context::Context;
use super::request::{Request, Response};
use crate::auth::Rights;
use crate::error::{ARGUMENT, NOT_IMPLEMENTED, OUT_OF_RANGE, Result};
use crate::message::Message;
use crate::namespace::{
    DEAD_LETTER_DESCRIPTION, DEAD_LETTER_REASON, LinkId, Namespace, Node, PropertyChanges,
    Settlement,
};

/// A peek returns fewer messages than requested if it reaches either limit.
const MAX_PEEK_MESSAGES: usize = 250;
const MAX_PEEK_BYTES: usize = 256 * 1024;

struct OperationContext<'a> {
    namespace: &'a mut Namespace,
    node: &'a Node,
    link: LinkId,
    arguments: Arguments,
}

pub fn run(
    context: &mut Context,
    request: &Request,
    node: &Node,
    message: &Message,
) -> Result<Response> {
    let name = message.text_property("operation").unwrap_or_default();
    let (right, operation): (_, fn(OperationContext) -> _) =
        match name.strip_prefix("com.microsoft:") {
            Some("schedule-message") => (Rights::SEND, schedule),
            Some("cancel-scheduled-message") => (Rights::SEND, cancel),
            Some("renew-lock") => (Rights::LISTEN, renew_lock),
            Some("peek-message") => (Rights::LISTEN, peek),
            Some("receive-by-sequence-number") => (Rights::LISTEN, receive_deferred),
            Some("update-disposition") => (Rights::LISTEN, update_disposition),
            Some("renew-session-lock") => (Rights::LISTEN, renew_session_lock),
            Some("get-session-state") => (Rights::LISTEN, get_session_state),
            Some("set-session-state") => (Rights::LISTEN, set_session_state),
            Some("enumerate-rules") => (Rights::LISTEN, enumerate_rules),
            _ => return Err(NOT_IMPLEMENTED.error(format!("The operation '{name}' is unknown."))),
        };
    let service = &mut *context.service;
    *service.activity.operations.entry(name.to_owned()).or_default() += 1;
    context.peer.claims.require(&request.path, right)?;
    service.check_throttle()?;
    let arguments = Arguments::new(message.value()?)?;
    if arguments.optional("disposition-status", as_text)? == Some("completed") {
        service.check_completion_throttle()?;
    }
    service.namespace.touch(&node.key);
    operation(OperationContext {
        namespace: &mut service.namespace,
        node,
        link: request.link,
        arguments,
    })
}

impl OperationContext<'_> {
    /// Returns the requested session id, which the connection must have locked. Empty if the entity
    /// does not require sessions.
    fn session(&self) -> Result<String> {
        if !self.namespace.requires_session(self.node)? {
            return Ok(String::new());
        }
        self.require_locked_session()
    }

    fn require_locked_session(&self) -> Result<String> {
        let session = self.arguments.required("session-id", as_text)?;
        self.namespace.check_session(self.node, session, self.link.connection)?;
        Ok(session.to_owned())
    }
}

fn build_map(entries: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
    Value::Map(entries.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

fn ok_response(name: &'static str, value: Value) -> Result<Response> {
    Ok((200, build_map([(name, value)])))
}

fn schedule(call: OperationContext) -> Result<Response> {
    let mut messages = Vec::new();
    for entry in call.arguments.required("messages", as_list)? {
        let entry = Arguments::new(entry.clone())?;
        entry.required("message-id", as_text)?;
        let message = Message::decode(entry.required("message", as_binary)?)?;
        let is_scheduled = message.scheduled_for()?.is_some();
        ARGUMENT.ensure(is_scheduled, "A message lacks x-opt-scheduled-enqueue-time.")?;
        messages.push(message);
    }
    ARGUMENT.ensure(!messages.is_empty(), "There is no message to schedule.")?;
    let sequences = call.namespace.send(call.node, messages)?;
    ok_response("sequence-numbers", Value::Array(sequences.into_iter().map(Value::Long).collect()))
}

fn cancel(call: OperationContext) -> Result<Response> {
    call.namespace.cancel(call.node, &call.arguments.sequence_numbers()?)?;
    Ok((200, Value::Null))
}

fn renew_lock(call: OperationContext) -> Result<Response> {
    let tokens = call.arguments.lock_tokens()?;
    let locked_until = call.namespace.renew(call.node, &tokens)?;
    ok_response(
        "expirations",
        Value::Array(Array(vec![Value::Timestamp(locked_until.into()); tokens.len()])),
    )
}

fn peek(call: OperationContext) -> Result<Response> {
    let from = call.arguments.required("from-sequence-number", as_long)?;
    let count = call.arguments.required("message-count", as_integer)?;
    OUT_OF_RANGE.ensure(count > 0, "'message-count' must be positive.")?;
    let session = call.arguments.optional("session-id", as_text)?;

    let stored = call.namespace.queue(call.node)?.starting_at(from);
    let stored = stored.filter(|stored| session.is_none_or(|session| stored.session == session));
    let (mut page, mut bytes) = (Vec::new(), 0);
    for stored in stored.take(MAX_PEEK_MESSAGES.min(count as usize)) {
        bytes += stored.message.size;
        if bytes > MAX_PEEK_BYTES && !page.is_empty() {
            break;
        }
        page.push(build_map([("message", Value::Binary(stored.encode(None).into()))]));
    }
    if page.is_empty() {
        Ok((204, Value::Null))
    } else {
        ok_response("messages", Value::List(page))
    }
}

fn receive_deferred(call: OperationContext) -> Result<Response> {
    let owner = match call.arguments.required("receiver-settle-mode", as_integer)? {
        0 => None,
        1 => Some(call.link),
        _ => return Err(OUT_OF_RANGE.error("'receiver-settle-mode' is 0 or 1.")),
    };
    let (session, sequences) = (call.session()?, call.arguments.sequence_numbers()?);
    let received = call.namespace.receive_deferred(call.node, &session, &sequences, owner)?;
    let entries = received.iter().map(|stored| {
        let token = stored.lock.map(|lock| ("lock-token", Value::Uuid(lock.token.into())));
        let message = ("message", Value::Binary(stored.encode(stored.lock).into()));
        build_map(token.into_iter().chain([message]))
    });
    ok_response("messages", Value::List(entries.collect()))
}

fn update_disposition(call: OperationContext) -> Result<Response> {
    call.session()?;
    let settlement = match call.arguments.required("disposition-status", as_text)? {
        "completed" => Settlement::Complete,
        "abandoned" => Settlement::Abandon,
        // The service's spelling.
        "defered" => Settlement::Defer,
        "suspended" => Settlement::DeadLetter,
        _ => return Err(ARGUMENT.error("The disposition status is unknown.")),
    };
    let mut changes =
        call.arguments.optional("properties-to-modify", parse_changes)?.unwrap_or_default();
    for (name, property) in [
        ("deadletter-reason", DEAD_LETTER_REASON),
        ("deadletter-description", DEAD_LETTER_DESCRIPTION),
    ] {
        let given = call.arguments.optional(name, as_text)?;
        changes.extend(given.map(|text| (property.to_owned(), text.into())));
    }
    for token in call.arguments.lock_tokens()? {
        call.namespace.settle(call.node, token, settlement, &changes)?;
    }
    Ok((200, Value::Null))
}

fn parse_changes(value: &Value) -> Option<PropertyChanges> {
    let Value::Map(map) = value else { return None };
    let change = |(name, value): (&Value, &Value)| match name {
        Value::Symbol(name) => Some((name.0.clone(), value.clone())),
        name => Some((as_text(name)?.to_owned(), value.clone())),
    };
    map.iter().map(change).collect()
}

/// A `rule-description` here is only the rule's name, without its filter and action.
fn enumerate_rules(call: OperationContext) -> Result<Response> {
    let skip = call.arguments.required("skip", as_integer)?;
    let top = call.arguments.required("top", as_integer)?;
    OUT_OF_RANGE.ensure(skip >= 0 && top > 0, "'skip' or 'top' is out of range.")?;
    let rules = call.namespace.entity(&call.node.key)?.rules.values();
    let page = rules.skip(skip as usize).take(top as usize);
    let entries = page.map(|rule| build_map([("rule-description", rule.name.as_str().into())]));
    ok_response("rules", Value::List(entries.collect()))
}

fn renew_session_lock(call: OperationContext) -> Result<Response> {
    let locked_until = call.namespace.renew_session(call.node, &call.require_locked_session()?)?;
    ok_response("expiration", Value::Timestamp(locked_until.into()))
}

fn get_session_state(call: OperationContext) -> Result<Response> {
    let state =
        call.namespace.queue(call.node)?.session_states.get(&call.require_locked_session()?);
    ok_response(
        "session-state",
        state.map_or(Value::Null, |state| Value::Binary(state.clone().into())),
    )
}

fn set_session_state(call: OperationContext) -> Result<Response> {
    let session = call.require_locked_session()?;
    let states = &mut call.namespace.queue_mut(call.node)?.session_states;
    match call.arguments.optional("session-state", as_binary)? {
        Some(state) => states.insert(session, state.to_vec()),
        None => states.remove(&session),
    };
    Ok((200, Value::Null))
}
