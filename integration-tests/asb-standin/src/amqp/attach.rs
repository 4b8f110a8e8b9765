//! Attaching a link, and accepting a session with it.

use std::collections::VecDeque;

use fe2o3_amqp_types::definitions::{Fields, Role, SenderSettleMode};
use fe2o3_amqp_types::messaging::Target;
use fe2o3_amqp_types::performatives::Attach;
use fe2o3_amqp_types::primitives::Value;

use super::arguments::as_integer;
use super::context::Context;
use super::link::{Link, LinkRole, LinkTarget};
use crate::auth::normalize_path;
use crate::clock::{self, MINUTE, Millis};
use crate::error::{ARGUMENT, INTERNAL, NOT_ALLOWED, NOT_IMPLEMENTED, Result};
use crate::namespace::{LinkId, Node};
use crate::service::consume_fault;

const SESSION_FILTER: &str = "com.microsoft:session-filter";
/// 1970, in .NET's ticks of 100 ns.
const EPOCH_TICKS: i64 = 621_355_968_000_000_000;

enum SessionFilter {
    NoSession,
    NextSession,
    Session(String),
}

impl Link {
    pub fn attach(context: &mut Context, id: LinkId, attach: Attach) -> Self {
        let terminus = attach.target.clone().and_then(|target| Target::try_from(*target).ok());
        let target_address = terminus.and_then(|target| target.address);
        let source = attach.source.as_ref().and_then(|source| source.address.as_ref());
        let inbound = attach.role == Role::Sender;
        let path = normalize_path(
            if inbound { target_address.as_ref() } else { source }.map_or("", |address| address),
        );
        let target = match path.strip_suffix("/$management") {
            Some(entity) => LinkTarget::Management(Node::from_path(entity)),
            None if path == "$cbs" => LinkTarget::Cbs,
            None => LinkTarget::Entity(Node::from_path(&path)),
        };
        let role = match target {
            _ if inbound => LinkRole::Inbound(None),
            LinkTarget::Entity(_) => LinkRole::Outbound { session: String::new() },
            _ => LinkRole::Replies { address: target_address, waiting: VecDeque::new() },
        };
        let presettled = match attach.snd_settle_mode {
            SenderSettleMode::Settled => true,
            SenderSettleMode::Unsettled => false,
            SenderSettleMode::Mixed => matches!(role, LinkRole::Replies { .. }),
        };
        let mut link = Self {
            id,
            name: attach.name.clone(),
            path,
            target,
            role,
            presettled,
            delivery_count: attach.initial_delivery_count.filter(|_| inbound).unwrap_or(0),
            credit: 0,
            draining: false,
            last_active: clock::now(),
            pending_attach: Some(attach.clone()),
        };
        if let Err(error) = link.validate_and_accept(context, &attach) {
            link.detach_with_error(context, error);
        }
        link
    }

    fn validate_and_accept(&mut self, context: &mut Context, attach: &Attach) -> Result<()> {
        NOT_IMPLEMENTED.ensure(!self.path.is_empty(), "A link needs the address of a node.")?;
        let resumes = attach.unsettled.as_ref().is_some_and(|unsettled| !unsettled.is_empty());
        NOT_IMPLEMENTED.ensure(!resumes, "A link cannot be resumed.")?;
        self.validate(context)?;
        let namespace = &mut context.service.namespace;
        context.service.activity.links += u64::from(matches!(self.target, LinkTarget::Entity(_)));
        let (LinkTarget::Entity(node), LinkRole::Outbound { .. }) =
            (self.target.clone(), &self.role)
        else {
            self.accept(context, None);
            self.grant_credit(context);
            return Ok(());
        };

        namespace.touch(&node.key);
        namespace.queue_mut(&node)?.receivers.push_back(self.id);
        match (parse_session_filter(attach)?, namespace.requires_session(&node)?) {
            (SessionFilter::NoSession, false) => self.accept(context, None),
            (SessionFilter::Session(session), true) => {
                self.accept_session(context, &node, session)?
            }
            (SessionFilter::NextSession, true) => {
                let timeout = attach
                    .properties
                    .as_ref()
                    .and_then(|properties| as_integer(properties.get("com.microsoft:timeout")?));
                let deadline = clock::now().saturating_add(timeout.unwrap_or(MINUTE));
                self.role = LinkRole::AwaitingSession { deadline };
            }
            (SessionFilter::NoSession, true) => {
                return Err(NOT_ALLOWED.error(
                    "It is not possible for an entity that requires sessions to create a \
                     non-sessionful message receiver.",
                ));
            }
            (_, false) => {
                return Err(NOT_ALLOWED.error(
                    "A sessionful message receiver cannot be created on an entity that does not \
                     require sessions.",
                ));
            }
        }
        Ok(())
    }

    pub fn accept_session(
        &mut self,
        context: &mut Context,
        node: &Node,
        session: String,
    ) -> Result<()> {
        let locked_until = context.service.namespace.lock_session(node, &session, self.id)?;
        let source = self.pending_attach.as_mut().and_then(|attach| attach.source.as_mut());
        if let Some(filters) = source.and_then(|source| source.filter.as_mut()) {
            filters.insert(SESSION_FILTER.into(), Value::String(session.clone()));
        }
        self.role = LinkRole::Outbound { session };
        self.accept(context, Some(locked_until));
        Ok(())
    }

    /// Applies an injected fault, if one is pending, to a link that waits for a session.
    pub fn apply_accept_fault(&mut self, context: &mut Context) {
        if consume_fault(&mut context.service.omitted_session_ids) {
            self.role = LinkRole::Outbound { session: String::new() };
            self.accept(context, None);
        } else if consume_fault(&mut context.service.failed_session_accepts) {
            self.detach_with_error(
                context,
                INTERNAL.error("The service was unable to process the request."),
            );
        }
    }

    fn accept(&mut self, context: &mut Context, locked_until: Option<Millis>) {
        let properties = locked_until.map(|locked_until| {
            let ticks = Value::Long(EPOCH_TICKS + locked_until * 10_000);
            [("com.microsoft:locked-until-utc".into(), ticks)].into_iter().collect()
        });
        if let Some(attach) = self.pending_attach.take() {
            self.send_attach_response(context, attach, properties);
        }
    }

    pub fn send_attach_response(
        &self,
        context: &mut Context,
        request: Attach,
        properties: Option<Fields>,
    ) {
        let inbound = request.role == Role::Sender;
        let response = Attach {
            role: if inbound { Role::Receiver } else { Role::Sender },
            initial_delivery_count: (!inbound).then_some(0),
            max_message_size: inbound.then_some(context.service.config.max_message_size as u64),
            unsettled: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties,
            ..request
        };
        context.peer.writer.send(self.id.channel, &response);
    }
}

fn parse_session_filter(attach: &Attach) -> Result<SessionFilter> {
    let mut session_filter = SessionFilter::NoSession;
    for (name, filter) in attach.source.iter().flat_map(|source| &source.filter).flatten() {
        NOT_IMPLEMENTED.ensure(name.as_str() == SESSION_FILTER, "The filter is not supported.")?;
        let value = match filter {
            Value::Described(described) => &described.value,
            bare => bare,
        };
        session_filter = match value {
            Value::Null => SessionFilter::NextSession,
            Value::String(session) if !session.is_empty() => {
                SessionFilter::Session(session.clone())
            }
            _ => return Err(ARGUMENT.error("The session filter is a session id, or null.")),
        };
    }
    Ok(session_filter)
}
