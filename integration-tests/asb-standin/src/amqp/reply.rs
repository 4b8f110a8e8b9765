//! Executes requests to `$cbs` and `$management`, and routes each response to its reply link.

use fe2o3_amqp_types::messaging::{AmqpValue, ApplicationProperties, Properties};
use fe2o3_amqp_types::primitives::{SimpleValue, Value};

use super::cbs::put_token;
use super::connection::{Connection, find_link};
use super::link::{Link, LinkRole, LinkTarget};
use super::operations;
use super::request::{Request, Response};
use crate::clock;
use crate::error::{ARGUMENT, NOT_FOUND, QUOTA, Result};
use crate::message::{Message, encode};
use crate::namespace::LinkId;
use crate::service::Service;

const MAX_WAITING_REPLIES: usize = 10_000;

impl Connection {
    pub(super) fn respond(&mut self, service: &mut Service, request: Request) -> Result<()> {
        let routed = Message::decode(&request.delivery.bytes)
            .and_then(|message| Ok((self.find_reply_link(&request, &message)?, message)));
        let (_, mut context) = self.session(service, request.link.channel)?;
        request
            .delivery
            .send_outcome(&mut context, routed.as_ref().map(drop).map_err(Clone::clone));
        let Ok((reply_link_id, message)) = routed else { return Ok(()) };

        let (result, property_names) = match &request.target {
            LinkTarget::Management(node) => (
                operations::run(&mut context, &request, node, &message),
                ["statusCode", "statusDescription", "errorCondition"],
            ),
            _ => (
                put_token(&mut context, &message),
                ["status-code", "status-description", "error-condition"],
            ),
        };
        let reply = encode_reply(
            &message,
            result.map_err(|error| service.record_error(error)),
            property_names,
        );

        if let Some(name) = message.text_property("associated-link-name") {
            let links = self.sessions.values_mut().flat_map(|(_, links)| links.values_mut());
            links.filter(|link| link.name == name).for_each(|link| link.last_active = clock::now());
        }
        let (links, mut context) = self.session(service, reply_link_id.channel)?;
        let link = find_link(links, reply_link_id.handle)?;
        if let LinkRole::Replies { waiting, .. } = &mut link.role {
            QUOTA.ensure(waiting.len() < MAX_WAITING_REPLIES, "The client takes no replies.")?;
            waiting.push_back(reply);
        }
        link.schedule_send(&mut context);
        Ok(())
    }

    /// Microsoft's Python SDK sends no `reply-to` to `$cbs`, so it is optional for that node.
    fn find_reply_link(&self, request: &Request, message: &Message) -> Result<LinkId> {
        ARGUMENT
            .ensure(message.properties.message_id.is_some(), "A request needs a message id.")?;
        let reply_to = &message.properties.reply_to;
        let is_match = |link: &&Link| match &link.role {
            LinkRole::Replies { address, .. } if link.target == request.target => match reply_to {
                Some(_) => address == reply_to,
                None => request.target == LinkTarget::Cbs,
            },
            _ => false,
        };
        let links = self.sessions.values().flat_map(|(_, links)| links.values()).filter(is_match);
        let link_id = links.map(|link| link.id).max_by_key(|id| id.channel == request.link.channel);
        link_id.ok_or_else(|| NOT_FOUND.error("No link from this node has reply-to as target."))
    }
}

fn encode_reply(request: &Message, result: Result<Response>, property_names: [&str; 3]) -> Vec<u8> {
    let (status, text, condition, body) = match result {
        Ok((status, body)) => (status, "OK".to_owned(), None, body),
        Err(error) => (error.condition.status, error.text, Some(error.condition.name), Value::Null),
    };
    let values = [SimpleValue::Int(status.into()), SimpleValue::String(text)];
    let values = values.into_iter().chain(condition.map(|name| SimpleValue::Symbol(name.into())));
    let correlation_id = request.properties.message_id.clone();

    let mut out = Vec::new();
    encode(&mut out, &Properties { correlation_id, ..Properties::default() });
    let properties = property_names.map(str::to_owned).into_iter().zip(values).collect();
    encode(&mut out, &ApplicationProperties(properties));
    encode(&mut out, &AmqpValue(body));
    out
}
