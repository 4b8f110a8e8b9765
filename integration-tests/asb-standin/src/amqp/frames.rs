//! Outgoing frames, and the sequence numbers and window of a session.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::{Disposition, Flow, Transfer};
use serde::Serialize;
use tokio::sync::Notify;

use crate::clock::{self, Millis};
use crate::message::encode;
use crate::namespace::LockToken;

pub const MAX_FRAME_BYTES: usize = 64 * 1024;
pub const SESSION_WINDOW: u32 = 5000;
pub const AMQP_FRAME: u8 = 0;
pub const SASL_FRAME: u8 = 1;
/// No messages are dispatched to a connection while this many bytes are waiting to be written.
const CONGESTION_THRESHOLD_BYTES: usize = 4 << 20;
/// An upper bound on the bytes of a frame header and a transfer performative.
const TRANSFER_OVERHEAD: usize = 80;

pub fn encode_frame(
    out: &mut Vec<u8>,
    kind: u8,
    channel: u16,
    body: &impl Serialize,
    payload: &[u8],
) {
    let start = out.len();
    out.extend_from_slice(&[0, 0, 0, 0, 2, kind]);
    out.extend_from_slice(&channel.to_be_bytes());
    encode(out, body);
    out.extend_from_slice(payload);
    let size = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

pub struct FrameWriter {
    pub unwritten: Vec<u8>,
    pub write_notify: Arc<Notify>,
    pub max_frame_bytes: usize,
    pub last_write: Millis,
}

impl FrameWriter {
    pub fn new(write_notify: Arc<Notify>) -> Self {
        Self {
            unwritten: Vec::new(),
            write_notify,
            max_frame_bytes: MAX_FRAME_BYTES,
            last_write: clock::now(),
        }
    }

    pub fn send(&mut self, channel: u16, body: &impl Serialize) {
        encode_frame(self.buffer(), AMQP_FRAME, channel, body, &[]);
    }

    pub fn send_heartbeat(&mut self) {
        self.buffer().extend_from_slice(&[0, 0, 0, 8, 2, AMQP_FRAME, 0, 0]);
    }

    pub fn is_congested(&self) -> bool {
        self.unwritten.len() >= CONGESTION_THRESHOLD_BYTES
    }

    fn buffer(&mut self) -> &mut Vec<u8> {
        if self.unwritten.is_empty() {
            self.write_notify.notify_one();
        }
        &mut self.unwritten
    }
}

/// An AMQP session. The name distinguishes it from Service Bus's message sessions.
#[derive(Default)]
pub struct Channel {
    pub number: u16,
    pub next_incoming: u32,
    /// Transfers received since the window was last announced.
    pub transfers_since_flow: u32,
    next_outgoing: u32,
    next_delivery: u32,
    client_window: u32,
    /// Transfer frames that wait for the client's window, each with its link's handle.
    backlog: VecDeque<(u32, Vec<u8>)>,
    /// The handle and the lock of each delivery that the client has yet to settle.
    pub unsettled: BTreeMap<u32, (u32, LockToken)>,
}

impl Channel {
    pub fn new(number: u16, next_incoming: u32, client_window: u32) -> Self {
        Self { number, next_incoming, client_window, ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        self.client_window > 0
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn update_window(&mut self, writer: &mut FrameWriter, flow: &Flow) {
        let in_flight = self.next_outgoing.wrapping_sub(flow.next_incoming_id.unwrap_or(0));
        self.client_window = flow.incoming_window.saturating_sub(in_flight);
        self.flush(writer);
    }

    /// Returns a flow frame with only the session's fields set.
    pub fn flow(&mut self) -> Flow {
        self.transfers_since_flow = 0;
        Flow {
            next_incoming_id: Some(self.next_incoming),
            incoming_window: SESSION_WINDOW,
            next_outgoing_id: self.next_outgoing,
            outgoing_window: SESSION_WINDOW,
            handle: None,
            delivery_count: None,
            link_credit: None,
            available: None,
            drain: false,
            echo: false,
            properties: None,
        }
    }

    /// Sends `message` in one or more frames. Returns its delivery id.
    pub fn send_transfer(
        &mut self,
        writer: &mut FrameWriter,
        handle: u32,
        tag: &[u8],
        settled: bool,
        message: &[u8],
    ) -> u32 {
        let id = self.next_delivery;
        self.next_delivery = id.wrapping_add(1);
        let mut chunks = message.chunks(writer.max_frame_bytes - TRANSFER_OVERHEAD).peekable();
        while let Some(chunk) = chunks.next() {
            let transfer = Transfer {
                handle: handle.into(),
                delivery_id: Some(id),
                delivery_tag: Some(tag.to_vec().into()),
                message_format: Some(0),
                settled: Some(settled),
                more: chunks.peek().is_some(),
                rcv_settle_mode: None,
                state: None,
                resume: false,
                aborted: false,
                batchable: true,
            };
            let mut bytes = Vec::with_capacity(chunk.len() + TRANSFER_OVERHEAD);
            encode_frame(&mut bytes, AMQP_FRAME, self.number, &transfer, chunk);
            self.backlog.push_back((handle, bytes));
        }
        self.flush(writer);
        id
    }

    pub fn send_disposition(
        &self,
        writer: &mut FrameWriter,
        role: Role,
        id: u32,
        state: DeliveryState,
    ) {
        let state = Some(state);
        let disposition =
            Disposition { role, first: id, last: None, settled: true, state, batchable: false };
        writer.send(self.number, &disposition);
    }

    pub fn remove_link_deliveries(&mut self, handle: u32) {
        self.backlog.retain(|(link, _)| *link != handle);
        self.unsettled.retain(|_, (link, _)| *link != handle);
    }

    fn flush(&mut self, writer: &mut FrameWriter) {
        while self.is_open()
            && let Some((_, bytes)) = self.backlog.pop_front()
        {
            writer.buffer().extend_from_slice(&bytes);
            self.client_window -= 1;
            self.next_outgoing = self.next_outgoing.wrapping_add(1);
        }
    }
}
