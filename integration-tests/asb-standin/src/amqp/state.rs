//! The service with all its connections: message dispatch, timeouts and connection faults.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::connection::Connection;
use super::link::LinkTarget;
use crate::config::Config;
use crate::error::ServiceError;
use crate::namespace::{LinkId, LockLoss, Node};
use crate::service::Service;

/// One lock covers all state, so each request is atomic.
pub type SharedState = Arc<Mutex<State>>;

pub struct State {
    pub service: Service,
    pub(super) connections: HashMap<u64, Connection>,
}

impl State {
    pub fn new(config: Config) -> Self {
        Self { service: Service::new(config), connections: HashMap::new() }
    }

    /// Delivers queued messages to the receivers that have credit.
    pub fn dispatch(&mut self) {
        while let nodes = self.service.namespace.take_changed()
            && !nodes.is_empty()
        {
            for node in nodes {
                self.dispatch_round_robin(&node);
            }
        }
    }

    fn dispatch_round_robin(&mut self, node: &Node) {
        let Ok(queue) = self.service.namespace.queue(node) else { return };
        let (mut candidates, mut last_served) = (queue.receivers.clone(), None);
        while let Some(id) = candidates.pop_front() {
            if self.try_send(id) == Some(true) {
                candidates.push_back(id);
                last_served = Some(id);
            }
        }
        if let Some(id) = last_served
            && let Ok(queue) = self.service.namespace.queue_mut(node)
            && let Some(index) = queue.receivers.iter().position(|&other| other == id)
        {
            queue.receivers.rotate_left(index + 1);
        }
    }

    fn try_send(&mut self, id: LinkId) -> Option<bool> {
        let connection = self.connections.get_mut(&id.connection)?;
        let (links, mut context) = connection.session(&mut self.service, id.channel).ok()?;
        Some(links.get_mut(&id.handle)?.try_send(&mut context))
    }

    pub fn sweep(&mut self) {
        for connection in self.connections.values_mut().filter(|connection| !connection.closed) {
            if let Err(error) = connection.sweep(&mut self.service) {
                connection.close(&mut self.service, Some(error));
            }
        }
    }

    pub fn detach_all(&mut self, error: &ServiceError) {
        for connection in self.connections.values_mut() {
            connection.for_each_link(&mut self.service, |link, context| {
                if link.target != LinkTarget::Cbs {
                    link.detach_with_error(context, error.clone());
                }
            });
        }
    }

    pub fn drop_connections(&mut self) {
        for (_, mut connection) in self.connections.drain() {
            connection.release_links(&mut self.service, LockLoss::Counted);
            connection.peer.writer.write_notify.notify_one();
        }
    }
}
