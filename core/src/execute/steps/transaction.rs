//! Runs an attempt of a transactional handler in a transaction, which also holds its inbox records, its
//! sends and its response.

use std::{slice, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::invoke;
use crate::{
    error::StoreError,
    execute::errors::{MIN_BUSY_DELAY, handle_store_outage},
    execute::executor::{EndpointInbox, Execution},
    execute::member::{Member, finish_remaining, has_unfinished, list_unfinished},
    execute::result::{AttemptResult, HandlerResult},
    handler::{AttemptTransaction, Effects, HandlerError, TransactionFactory},
    outbox::build_row,
    runtime::call_store,
    store::{BeginOutcome, InboxResponse},
};

/// The timeout of a rollback, which may include ending a statement that the handler left running.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(20);
/// How much longer than its handler's timeout a transaction may be idle.
const IDLE_MARGIN: Duration = Duration::from_secs(10);

type Transaction = Arc<dyn AttemptTransaction>;

pub(super) async fn run(
    execution: &Execution<'_>,
    members: &mut [Member<'_>],
    attempt_number: u32,
) -> AttemptResult {
    match TransactionScope::new(execution) {
        Some(scope) => {
            let result = Box::pin(scope.run_attempt(members, attempt_number)).await;
            result.unwrap_or(AttemptResult::Skipped)
        }
        None => invoke::run(execution, members, attempt_number, None).await,
    }
}

/// A method that returns `None` has given every unfinished message its result.
#[derive(Clone, Copy)]
pub(super) struct TransactionScope<'a> {
    execution: &'a Execution<'a>,
    inbox: &'a EndpointInbox,
    factory: &'a dyn TransactionFactory,
}

impl<'a> TransactionScope<'a> {
    /// Returns `None` unless the handler is transactional.
    pub(super) fn new(execution: &'a Execution<'a>) -> Option<Self> {
        let factory = &*execution.state.transactions.as_ref()?.factory;
        Some(Self { execution, inbox: execution.executor.inbox.as_ref()?, factory })
    }

    /// Finishes `member` if the inbox has it as done or busy. The caller holds a transaction permit.
    pub(super) async fn check_inbox(self, member: &mut Member<'_>) {
        let members = slice::from_mut(member);
        match self.try_begin(members).await {
            Ok(transaction) => drop(self.roll_back(members, &*transaction).await),
            Err(Some(result)) => finish_remaining(members, |_| result.clone()),
            Err(None) => {}
        }
    }

    /// The sends commit as outbox rows, so the effects in the result have only the reply.
    async fn run_attempt(
        self,
        members: &mut [Member<'_>],
        attempt_number: u32,
    ) -> Option<AttemptResult> {
        let transaction = self.begin(members).await?;
        let result = invoke::run(self.execution, members, attempt_number, Some(&transaction)).await;
        match result {
            AttemptResult::Succeeded(effects) => self.commit(members, transaction, effects).await,
            AttemptResult::Failed(_) => {
                self.roll_back(members, &*transaction).await.map(|()| result)
            }
            _ => Some(result),
        }
    }

    /// Opens a transaction for the messages that are neither done nor busy.
    async fn begin(self, members: &mut [Member<'_>]) -> Option<Transaction> {
        loop {
            let result = match self.try_begin(members).await {
                Ok(transaction) => return Some(transaction),
                Err(result) => result?,
            };
            let unfinished_count = list_unfinished(members).count();
            if unfinished_count == 1 {
                finish_remaining(members, |_| result.clone());
                return None;
            }
            // The store does not say which of the messages is done or busy.
            for member in members.iter_mut() {
                if member.is_unfinished() {
                    self.check_inbox(member).await;
                }
            }
            if list_unfinished(members).count() == unfinished_count {
                finish_remaining(members, |_| HandlerResult::Busy(MIN_BUSY_DELAY));
            }
            if !has_unfinished(members) {
                return None;
            }
        }
    }

    /// The error is the result for at least one of the messages, or `None` after a store outage.
    async fn try_begin(
        self,
        members: &mut [Member<'_>],
    ) -> Result<Transaction, Option<HandlerResult>> {
        let keys = self.execution.list_inbox_keys(list_unfinished(members));
        let idle_timeout = self.execution.handler.policy.timeout.saturating_add(IDLE_MARGIN);
        match call_store(self.factory.begin(&keys, self.inbox.client.retention(), idle_timeout))
            .await
        {
            Ok(BeginOutcome::Open(transaction)) => Ok(transaction),
            Ok(BeginOutcome::Busy(delay)) => {
                Err(Some(HandlerResult::Busy(delay.max(MIN_BUSY_DELAY))))
            }
            Ok(BeginOutcome::Done) => Err(Some(HandlerResult::Duplicate)),
            Err(error) => {
                self.finish_with_outage(members, &error);
                Err(None)
            }
        }
    }

    async fn commit(
        self,
        members: &mut [Member<'_>],
        mut transaction: Transaction,
        mut effects: Effects,
    ) -> Option<AttemptResult> {
        if !transaction.has_handler_succeeded() {
            // Middleware decides the result, but the partial writes of a failed handler must not stay.
            self.roll_back(members, &*transaction).await?;
            let unfinished_count = list_unfinished(members).count();
            transaction = self.begin(members).await?;
            // The effects belong to the whole set, so they cannot commit for a part of it.
            if list_unfinished(members).count() < unfinished_count {
                self.roll_back(members, &*transaction).await?;
                finish_remaining(members, |_| HandlerResult::Busy(MIN_BUSY_DELAY));
                return None;
            }
        }
        let rows: Vec<_> =
            effects.messages.iter().map(|message| build_row(message, None)).collect();
        let responses = self.build_responses(members, &effects);
        let outbox_name = self.inbox.outbox_name.as_deref().unwrap_or_default();
        if let Err(error) = call_store(transaction.commit(outbox_name, &rows, &responses)).await {
            // If the transaction did commit, the inbox reports that on the next delivery.
            self.check_for_outage(members, &error).await?;
            return Some(AttemptResult::Failed(HandlerError::transient(error).into()));
        }
        if let Some(observer) = &self.execution.executor.producer.telemetry.observer {
            observer.on_outbox_commit(&effects.messages);
        }
        effects.messages.clear();
        Some(AttemptResult::Succeeded(effects))
    }

    fn build_responses(self, members: &[Member<'_>], effects: &Effects) -> Vec<InboxResponse> {
        let Some(reply) = &effects.reply else { return Vec::new() };
        let requests = list_unfinished(members).filter(|member| self.execution.is_request(member));
        let keys = self.execution.list_inbox_keys(requests);
        if keys.is_empty() {
            return Vec::new();
        }
        let bytes = self.inbox.client.encode_response(reply);
        keys.into_iter().map(|key| InboxResponse { key, bytes: bytes.clone() }).collect()
    }

    /// If the rollback shows a store outage, that is why the attempt failed, and it does not count.
    async fn roll_back(
        self,
        members: &mut [Member<'_>],
        transaction: &dyn AttemptTransaction,
    ) -> Option<()> {
        let result = match timeout(ROLLBACK_TIMEOUT, call_store(transaction.roll_back())).await {
            Ok(result) => result,
            Err(_) => call_store(self.inbox.client.store.verify_schema()).await,
        };
        match result {
            Ok(()) => Some(()),
            Err(error) => self.check_for_outage(members, &error).await,
        }
    }

    /// Finishes the unfinished messages if `error` is an outage or a fault of the environment. A message
    /// that repeatedly ends its own connection, while the store is up, is neither.
    async fn check_for_outage(self, members: &mut [Member<'_>], error: &StoreError) -> Option<()> {
        let is_outage = error.is_environment_fault()
            || error.is_outage()
                && (call_store(self.inbox.client.store.verify_schema()).await.is_err()
                    || self.try_exempt_disconnect(members));
        if is_outage {
            self.finish_with_outage(members, error);
        }
        (!is_outage).then_some(())
    }

    fn try_exempt_disconnect(self, members: &mut [Member<'_>]) -> bool {
        for member in members.iter_mut().filter(|member| member.is_unfinished()) {
            member.has_exhausted_exemptions = member.has_exhausted_exemptions
                || !self.inbox.disconnect_exemptions.try_acquire(&member.id());
        }
        list_unfinished(members).all(|member| !member.has_exhausted_exemptions)
    }

    fn finish_with_outage(self, members: &mut [Member<'_>], error: &StoreError) {
        let results: Vec<_> = list_unfinished(members)
            .map(|member| handle_store_outage(self.execution, self.inbox, members, member, error))
            .collect();
        for (member, result) in
            members.iter_mut().filter(|member| member.is_unfinished()).zip(results)
        {
            member.result = Some(result);
        }
    }
}
