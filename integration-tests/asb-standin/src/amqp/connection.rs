//! One client's connection, which routes each frame to its session or link.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::performatives::{
    Attach, Begin, Close, Detach, Disposition, End, Flow, Open, Performative, Transfer,
};
use tokio::sync::Notify;

use super::context::{Context, Peer};
use super::frames::{Channel, FrameWriter, MAX_FRAME_BYTES, SESSION_WINDOW};
use super::link::{Link, LinkTarget};
use crate::auth::Claims;
use crate::clock::{self, MINUTE, Millis, SECOND};
use crate::error::{
    CONNECTION_FORCED, FRAMING, NOT_ALLOWED, Result, ServiceError, UNATTACHED_HANDLE, UNAUTHORIZED,
};
use crate::message::split_value;
use crate::namespace::{LinkId, LockLoss};
use crate::service::Service;

/// The maximum time between frames from a client. Half of it is advertised as `idle-time-out`.
const READ_IDLE_TIMEOUT: Millis = 4 * MINUTE;
/// The minimum `idle-time-out` that Microsoft's AMQP library accepts from a peer.
const MIN_IDLE_TIMEOUT_MILLIS: u32 = 5000;
const AUTHORIZATION_TIMEOUT: Millis = 20 * SECOND;
const CHANNEL_MAX: u16 = 4999;
const HANDLE_MAX: u32 = 255;

pub struct Connection {
    pub(super) peer: Peer,
    pub(super) sessions: HashMap<u16, (Channel, HashMap<u32, Link>)>,
    /// Channels whose session was ended with an error. Their frames are discarded until the client's `end`.
    discarding_channels: HashSet<u16>,
    pub(super) closed: bool,
    opened: bool,
    started_at: Millis,
    last_read: Millis,
    /// The last time at which the connection had a link to an entity.
    last_used: Millis,
    heartbeat_interval: Option<Millis>,
}

impl Connection {
    pub(super) fn new(id: u64, claims: Claims, write_notify: Arc<Notify>) -> Self {
        let now = clock::now();
        Self {
            peer: Peer { id, claims, writer: FrameWriter::new(write_notify) },
            sessions: HashMap::new(),
            discarding_channels: HashSet::new(),
            closed: false,
            opened: false,
            started_at: now,
            last_read: now,
            last_used: now,
            heartbeat_interval: None,
        }
    }

    /// An error ends the connection.
    pub(super) fn process_frame(
        &mut self,
        service: &mut Service,
        channel: u16,
        body: &[u8],
    ) -> Result<()> {
        self.last_read = clock::now();
        if body.is_empty() {
            return Ok(());
        }
        let (performative, payload) = split_value(body)?;
        match self.handle_frame(service, channel, serde_amqp::from_slice(performative)?, payload) {
            // As in Microsoft's AMQP library, this error ends only the session.
            Err(error) if error.condition == UNATTACHED_HANDLE => {
                self.discarding_channels.insert(channel);
                self.end_session(service, channel, Some(error))
            }
            result => result,
        }
    }

    fn handle_frame(
        &mut self,
        service: &mut Service,
        channel: u16,
        performative: Performative,
        payload: &[u8],
    ) -> Result<()> {
        match performative {
            Performative::Open(open) if !self.opened => return self.handle_open(&open),
            Performative::Open(_) => return Err(NOT_ALLOWED.error("The connection is open.")),
            _ if !self.opened => return Err(NOT_ALLOWED.error("Open the connection first.")),
            Performative::Close(_) => self.close(service, None),
            Performative::End(_) if self.discarding_channels.remove(&channel) => {}
            _ if self.discarding_channels.contains(&channel) => {}
            Performative::Begin(begin) => self.handle_begin(channel, &begin)?,
            Performative::Attach(attach) => self.handle_attach(service, channel, attach)?,
            Performative::Flow(flow) => self.handle_flow(service, channel, &flow)?,
            Performative::Transfer(transfer) => {
                self.handle_transfer(service, channel, transfer, payload)?
            }
            Performative::Disposition(disposition) => {
                self.handle_disposition(service, channel, &disposition)?
            }
            // The Python SDK ends a session, and only then detaches its links.
            Performative::Detach(_) if !self.sessions.contains_key(&channel) => {}
            Performative::Detach(detach) => self.handle_detach(service, channel, &detach)?,
            Performative::End(_) => self.end_session(service, channel, None)?,
        }
        Ok(())
    }

    fn end_session(
        &mut self,
        service: &mut Service,
        channel: u16,
        error: Option<ServiceError>,
    ) -> Result<()> {
        let (links, mut context) = self.session(service, channel)?;
        links
            .values_mut()
            .for_each(|link| link.release_resources(&mut context, LockLoss::Uncounted));
        self.sessions.remove(&channel);
        let error = error.map(|error| service.record_error(error).into());
        self.peer.writer.send(channel, &End { error });
        Ok(())
    }

    fn handle_open(&mut self, open: &Open) -> Result<()> {
        self.opened = true;
        let response = Open {
            container_id: "asb-standin".to_owned(),
            hostname: None,
            max_frame_size: (MAX_FRAME_BYTES as u32).into(),
            channel_max: CHANNEL_MAX.into(),
            idle_time_out: Some(READ_IDLE_TIMEOUT as u32 / 2),
            outgoing_locales: None,
            incoming_locales: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        self.peer.writer.send(0, &response);
        FRAMING.ensure(open.max_frame_size.0 >= 512, "The least max-frame-size is 512.")?;
        NOT_ALLOWED.ensure(
            !open.idle_time_out.is_some_and(|idle| (1..MIN_IDLE_TIMEOUT_MILLIS).contains(&idle)),
            "The idle-time-out is not supported. The minimum is 5000 milliseconds.",
        )?;
        self.peer.writer.max_frame_bytes = MAX_FRAME_BYTES.min(open.max_frame_size.0 as usize);
        self.heartbeat_interval =
            open.idle_time_out.filter(|&idle| idle > 0).map(|idle| (idle / 3).into());
        Ok(())
    }

    fn handle_begin(&mut self, number: u16, begin: &Begin) -> Result<()> {
        let is_available = number <= CHANNEL_MAX && !self.sessions.contains_key(&number);
        FRAMING.ensure(is_available, "The channel is in use, or above channel-max.")?;
        let channel = Channel::new(number, begin.next_outgoing_id, begin.incoming_window);
        self.sessions.insert(number, (channel, HashMap::new()));
        let response = Begin {
            remote_channel: Some(number),
            next_outgoing_id: 0,
            incoming_window: SESSION_WINDOW,
            outgoing_window: SESSION_WINDOW,
            handle_max: HANDLE_MAX.into(),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        self.peer.writer.send(number, &response);
        Ok(())
    }

    fn handle_attach(&mut self, service: &mut Service, channel: u16, attach: Attach) -> Result<()> {
        let id = LinkId { connection: self.peer.id, channel, handle: attach.handle.0 };
        let (links, mut context) = self.session(service, channel)?;
        let is_available = id.handle <= HANDLE_MAX && !links.contains_key(&id.handle);
        FRAMING.ensure(is_available, "The handle is in use, or above the handle-max of 255.")?;
        links.insert(id.handle, Link::attach(&mut context, id, attach));
        Ok(())
    }

    fn handle_flow(&mut self, service: &mut Service, channel: u16, flow: &Flow) -> Result<()> {
        let (links, mut context) = self.session(service, channel)?;
        let was_open = context.channel.is_open();
        context.channel.update_window(&mut context.peer.writer, flow);
        if !was_open {
            links.values_mut().for_each(|link| link.schedule_send(&mut context));
        }
        match &flow.handle {
            Some(handle) => find_link(links, handle.0)?.handle_flow(&mut context, flow),
            None if flow.echo => context.peer.writer.send(channel, &context.channel.flow()),
            None => {}
        }
        Ok(())
    }

    fn handle_transfer(
        &mut self,
        service: &mut Service,
        channel: u16,
        transfer: Transfer,
        payload: &[u8],
    ) -> Result<()> {
        let (links, mut context) = self.session(service, channel)?;
        context.channel.next_incoming = context.channel.next_incoming.wrapping_add(1);
        context.channel.transfers_since_flow += 1;
        if context.channel.transfers_since_flow >= SESSION_WINDOW / 2 {
            context.peer.writer.send(channel, &context.channel.flow());
        }
        match find_link(links, transfer.handle.0)?.handle_transfer(&mut context, &transfer, payload)
        {
            Some(request) => self.respond(service, request),
            None => Ok(()),
        }
    }

    fn handle_disposition(
        &mut self,
        service: &mut Service,
        channel: u16,
        frame: &Disposition,
    ) -> Result<()> {
        let (links, mut context) = self.session(service, channel)?;
        if frame.role == Role::Sender {
            return Ok(());
        }
        let last = frame.last.unwrap_or(frame.first);
        NOT_ALLOWED.ensure(frame.first <= last, "A disposition ends before it starts.")?;
        let deliveries = context.channel.unsettled.range(frame.first..=last);
        for (id, (handle, token)) in deliveries.map(|(&id, &entry)| (id, entry)).collect::<Vec<_>>()
        {
            find_link(links, handle)?.settle(&mut context, id, token, frame);
        }
        Ok(())
    }

    fn handle_detach(
        &mut self,
        service: &mut Service,
        channel: u16,
        detach: &Detach,
    ) -> Result<()> {
        let (links, mut context) = self.session(service, channel)?;
        find_link(links, detach.handle.0)?.detach(&mut context, detach.closed, None);
        links.remove(&detach.handle.0);
        Ok(())
    }

    pub(super) fn close(&mut self, service: &mut Service, error: Option<ServiceError>) {
        self.release_links(service, LockLoss::Uncounted);
        let error = error.map(|error| service.record_error(error).into());
        self.peer.writer.send(0, &Close { error });
        self.closed = true;
    }

    pub(super) fn release_links(&mut self, service: &mut Service, loss: LockLoss) {
        self.for_each_link(service, |link, context| link.release_resources(context, loss));
        self.sessions.clear();
    }

    pub(super) fn take_unwritten(&mut self, service: &mut Service) -> Vec<u8> {
        let was_congested = self.peer.writer.is_congested();
        let bytes = std::mem::take(&mut self.peer.writer.unwritten);
        self.peer.writer.last_write = clock::now();
        if was_congested {
            self.for_each_link(service, Link::schedule_send);
        }
        bytes
    }

    pub(super) fn session<'a>(
        &'a mut self,
        service: &'a mut Service,
        channel: u16,
    ) -> Result<(&'a mut HashMap<u32, Link>, Context<'a>)> {
        let session = self.sessions.get_mut(&channel);
        let (channel, links) = session.ok_or_else(|| NOT_ALLOWED.error("No such session."))?;
        Ok((links, Context { service, peer: &mut self.peer, channel }))
    }

    pub(super) fn for_each_link(
        &mut self,
        service: &mut Service,
        mut visit: impl FnMut(&mut Link, &mut Context),
    ) {
        for (channel, links) in self.sessions.values_mut() {
            let mut context = Context { service, peer: &mut self.peer, channel };
            links.values_mut().for_each(|link| visit(link, &mut context));
        }
    }

    pub(super) fn sweep(&mut self, service: &mut Service) -> Result<()> {
        let (now, mut has_entity_link) = (clock::now(), false);
        self.for_each_link(service, |link, context| {
            link.sweep(context);
            has_entity_link |= link.target != LinkTarget::Cbs && !link.is_detached();
        });
        if has_entity_link {
            self.last_used = now;
        }
        if self
            .heartbeat_interval
            .is_some_and(|interval| self.peer.writer.last_write + interval <= now)
        {
            self.peer.writer.send_heartbeat();
        }
        UNAUTHORIZED.ensure(
            !self.peer.claims.is_empty() || now < self.started_at + AUTHORIZATION_TIMEOUT,
            "The connection put no valid token within 20 seconds.",
        )?;
        CONNECTION_FORCED.ensure(
            now < self.last_read + READ_IDLE_TIMEOUT
                && now < self.last_used + service.connection_idle_timeout,
            "The connection was inactive for more than the allowed period, and is closed.",
        )
    }
}

pub fn find_link(links: &mut HashMap<u32, Link>, handle: u32) -> Result<&mut Link> {
    links.get_mut(&handle).ok_or_else(|| UNATTACHED_HANDLE.error("No link has that handle."))
}
