//! The validation of a claim check's options.

use std::time::Duration;

use surebus::{MemoryBlobs, prelude::*};
use surebus_transport_memory::Memory;

#[tokio::test]
async fn a_bus_does_not_start_with_invalid_claim_check_options() {
    let build = || ClaimCheck::new(MemoryBlobs::new());
    let cases = [
        (build().max_payload(1), "threshold"),
        (build().timeout(Duration::ZERO), "timeout"),
        (build().retention(Duration::ZERO), "retention"),
    ];
    for (claim_check, option) in cases {
        let error = Bus::builder().claim_check(claim_check).start(Memory::new()).await.unwrap_err();
        assert!(error.to_string().contains(option), "{error}");
    }
}
