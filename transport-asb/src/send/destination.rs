//! Checks a queue or a topic before a sending link is attached to it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use surebus_core::transport::Route;
use tokio::time::timeout;

use crate::{
    client::management::{EntityKind, ManagementClient},
    error::{Cause, ClientError},
    provision::find_kind_mismatch,
};

/// The maximum time that the lookup of a destination adds to a send.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct DestinationValidator {
    management: Arc<ManagementClient>,
    /// By topic, its `CreatedAt` when the last sending link was attached.
    creation_times: Mutex<HashMap<String, String>>,
}

impl DestinationValidator {
    pub(super) fn new(management: Arc<ManagementClient>) -> Self {
        Self { management, creation_times: Mutex::default() }
    }

    /// Fails if `path` is not the kind of entity that `route` needs. The service accepts a message
    /// for a queue or a topic alike, so a send to an endpoint could be lost in a topic of the same name.
    ///
    /// A topic that was deleted and created again since the last attach fails once as missing, because
    /// some of its subscribers may not have restored their subscriptions yet.
    pub(super) async fn validate(&self, route: &Route, path: &str) -> Result<(), ClientError> {
        let expected_kind = match route {
            Route::Endpoint(..) => EntityKind::Queue,
            Route::Topic(_) => EntityKind::Topic,
            // The address is untrusted input, so it must not become the path of an HTTP request.
            Route::Reply(_) | Route::Exchange(_) => return Ok(()),
        };
        let response =
            timeout(LOOKUP_TIMEOUT, self.management.call_if_authorized(self.management.get(path)))
                .await;
        let previous_time = self.take_creation_time(path);
        let Ok(Ok(Some(Some(description)))) = response else { return Ok(()) };
        if let Some(problem) = find_kind_mismatch(&description, expected_kind) {
            return Err(ClientError::new(Cause::Invalid, format_args!("the entity {problem}")));
        }
        let Some(created_at) =
            description.text("CreatedAt").filter(|_| expected_kind == EntityKind::Topic)
        else {
            return Ok(());
        };
        if previous_time.is_some_and(|previous_time| previous_time != created_at) {
            return Err(ClientError::new(
                Cause::EntityNotFound,
                "the topic was deleted and replaced",
            ));
        }
        self.creation_times.lock().insert(path.to_owned(), created_at.to_owned());
        Ok(())
    }

    /// Removing the entry keeps one deletion of `topic` from being reported twice.
    pub(super) fn take_creation_time(&self, topic: &str) -> Option<String> {
        self.creation_times.lock().remove(topic)
    }
}
