//! The broker options, and the single connection that a command opens.

use std::sync::OnceLock;

use surebus::{Bus, BusBuilder, Connect};

use crate::error::{CliResult, Exit};

#[derive(clap::Args)]
pub(crate) struct Broker {
    /// The application's broker URL. Prefer the variable: other users can see arguments
    #[arg(long, env = "BUS_URL", hide_env_values = true, global = true)]
    url: Option<String>,
    /// The application's claim check store: file:///directory, s3://bucket or az://container
    #[cfg(feature = "claim-check")]
    #[arg(
        long,
        value_name = "URL",
        env = "CLAIM_CHECK_URL",
        hide_env_values = true,
        global = true
    )]
    claim_check: Option<String>,
    #[arg(skip)]
    bus: OnceLock<Bus>,
}

impl Broker {
    pub(crate) fn url(&self) -> CliResult<&str> {
        let url = self.url.as_deref().filter(|url| !url.trim().is_empty());
        url.ok_or_else(|| {
            Exit::Usage.with_message("the broker URL is missing; set BUS_URL, or pass --url")
        })
    }

    pub(crate) async fn connect(&self) -> CliResult<&Bus> {
        self.connect_with(Bus::builder()).await
    }

    pub(crate) async fn connect_with(&self, builder: BusBuilder) -> CliResult<&Bus> {
        let url = self.url()?;
        #[cfg(feature = "claim-check")]
        let builder = match self.claim_check.as_deref().filter(|url| !url.is_empty()) {
            Some(url) => {
                let store = surebus::ClaimCheck::new(surebus::Blobs::from_url(url)?);
                builder.claim_check(
                    store.max_payload((crate::input::MAX_INPUT_MEBIBYTES as usize) << 20),
                )
            }
            None => builder,
        };
        let bus = builder.connect(url).await?;
        Ok(self.bus.get_or_init(|| bus))
    }

    pub(crate) async fn close(&self) {
        if let Some(bus) = self.bus.get() {
            // The error is ignored: the bus has no handlers to drain, and every send is already
            // confirmed or reported.
            let _ = bus.shutdown().await;
        }
    }
}
