//! The `put-token` operation of the `$cbs` node.

use fe2o3_amqp_types::primitives::Value;

use super::context::Context;
use super::request::Response;
use crate::error::{ARGUMENT, NOT_IMPLEMENTED, Result};
use crate::message::Message;
use crate::namespace::Node;

pub fn put_token(context: &mut Context, request: &Message) -> Result<Response> {
    let operation = request.text_property("operation");
    NOT_IMPLEMENTED.ensure(operation == Some("put-token"), "$cbs knows only put-token.")?;
    let known =
        matches!(request.text_property("type"), Some("jwt" | "servicebus.windows.net:sastoken"));
    ARGUMENT.ensure(known, "The token type is not supported.")?;
    let (Some(audience), Value::String(token)) = (request.text_property("name"), request.value()?)
    else {
        return Err(ARGUMENT.error("put-token takes a name, and a string as its body."));
    };
    let (path, claim) = context.service.authority.verify(&token, audience)?;
    if !path.is_empty() {
        let node = Node::from_path(path.strip_suffix("/$management").unwrap_or(&path));
        context.service.namespace.entity(&node.key)?;
    }
    context.peer.claims.put(path, claim);
    context.service.activity.tokens += 1;
    Ok((202, Value::Null))
}
