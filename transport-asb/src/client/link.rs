//! Opens sending and receiving links to entities.
//!
//! Each link has its own AMQP session, as in Microsoft's clients, so that a link that fails or is
//! cancelled while attaching does not affect any other.

use fe2o3_amqp::{
    Receiver, Sender,
    link::CreditMode,
    session::SessionHandle,
    types::{
        definitions::{Fields, ReceiverSettleMode, SenderSettleMode},
        messaging::Source,
    },
};
use serde_amqp::Value;
use tokio::time::timeout;

use super::{
    amqp_connection::Connection,
    timeouts::{OPERATION_TIMEOUT, SERVER_TIMEOUT, with_timeout},
    token::TokenGuard,
};
use crate::{
    error::{ClientError, to_client_error},
    names::generate_link_name,
};

pub(crate) const SESSION_FILTER: &str = "com.microsoft:session-filter";

/// The link credit of a receive-and-delete link.
const RECEIVE_AND_DELETE_CREDIT: u32 = 256;

/// A link, with the AMQP session and the token that must live as long as it does.
pub(crate) struct AttachedLink<L> {
    pub(crate) link: L,
    session: SessionHandle<()>,
    _token_guard: TokenGuard,
}

impl<L> AttachedLink<L> {
    /// Detaches the link and ends its session. Errors are ignored, since the link may already be closed.
    pub(crate) async fn close<F: Future>(mut self, detach: impl FnOnce(L) -> F) {
        let _ = timeout(OPERATION_TIMEOUT, detach(self.link)).await;
        let _ = timeout(OPERATION_TIMEOUT, self.session.end()).await;
    }
}

impl Connection {
    pub(crate) async fn open_sender(
        &self,
        entity: &str,
    ) -> Result<AttachedLink<Sender>, ClientError> {
        with_timeout(async {
            let (token_guard, mut session) = self.authorize_and_begin_session(entity).await?;
            let link = Sender::builder()
                .name(generate_link_name("send"))
                .target(entity)
                .sender_settle_mode(SenderSettleMode::Unsettled)
                .attach(&mut session)
                .await
                .map_err(to_client_error)?;
            Ok(AttachedLink { link, session, _token_guard: token_guard })
        })
        .await
    }

    /// Opens a peek-lock receiver with no credit.
    pub(crate) async fn open_receiver(
        &self,
        entity: &str,
    ) -> Result<AttachedLink<Receiver>, ClientError> {
        self.open_peek_lock_link(entity, entity.into(), None).await
    }

    /// Opens a peek-lock receiver with no credit that locks `session_id`. With `None`, waits for
    /// any available session.
    pub(crate) async fn open_session_receiver(
        &self,
        entity: &str,
        session_id: Option<String>,
    ) -> Result<AttachedLink<Receiver>, ClientError> {
        let session_id = session_id.map_or(Value::Null, Value::String);
        let source = Source::builder()
            .address(entity)
            .add_to_filter_using_legacy_format(SESSION_FILTER, session_id);
        let timeout_property =
            ("com.microsoft:timeout".into(), Value::Uint(SERVER_TIMEOUT.as_millis() as u32));
        self.open_peek_lock_link(
            entity,
            source.build(),
            Some([timeout_property].into_iter().collect()),
        )
        .await
    }

    /// Fails unless `entity` requires sessions. It locks a session with an unused id, which
    /// succeeds immediately and blocks no consumer.
    pub(crate) async fn check_sessions(&self, entity: &str) -> Result<(), ClientError> {
        self.open_session_receiver(entity, Some(generate_link_name("check")))
            .await?
            .close(Receiver::close)
            .await;
        Ok(())
    }

    async fn open_peek_lock_link(
        &self,
        entity: &str,
        source: Source,
        properties: Option<Fields>,
    ) -> Result<AttachedLink<Receiver>, ClientError> {
        with_timeout(async {
            let (token_guard, mut session) = self.authorize_and_begin_session(entity).await?;
            let mut builder = Receiver::builder();
            builder.properties = properties;
            let link = builder
                .name(generate_link_name("receive"))
                .source(source)
                .sender_settle_mode(SenderSettleMode::Unsettled)
                .receiver_settle_mode(ReceiverSettleMode::Second)
                .credit_mode(CreditMode::Manual)
                .auto_accept(false)
                .attach(&mut session)
                .await
                .map_err(to_client_error)?;
            Ok(AttachedLink { link, session, _token_guard: token_guard })
        })
        .await
    }

    /// Opens a receiver whose messages the service deletes as it sends them.
    pub(crate) async fn open_receive_and_delete_link(
        &self,
        entity: &str,
    ) -> Result<AttachedLink<Receiver>, ClientError> {
        with_timeout(async {
            let (token_guard, mut session) = self.authorize_and_begin_session(entity).await?;
            let link = Receiver::builder()
                .name(generate_link_name("take"))
                .source(entity)
                .sender_settle_mode(SenderSettleMode::Settled)
                .credit_mode(CreditMode::Auto(RECEIVE_AND_DELETE_CREDIT))
                .auto_accept(true)
                .attach(&mut session)
                .await
                .map_err(to_client_error)?;
            Ok(AttachedLink { link, session, _token_guard: token_guard })
        })
        .await
    }

    async fn authorize_and_begin_session(
        &self,
        entity: &str,
    ) -> Result<(TokenGuard, SessionHandle<()>), ClientError> {
        tokio::try_join!(self.token_manager.acquire_guard(entity), self.session_factory.begin())
    }
}
