//! The examples' names are fixed, so each test has a stand-in of its own.

use super::support::DedicatedServer;
use crate::examples::{run_billing_scenario, run_examples_twice};

#[tokio::test]
async fn the_tour_succeeds_twice_in_a_row() {
    let server = DedicatedServer::start();
    let (amqp, http) = (server.ports().amqp, server.ports().http);
    run_examples_twice(&server.url()).await;
    run_examples_twice(&format!(
        "sb://RootManageSharedAccessKey:SAS_KEY_VALUE@127.0.0.1:{amqp}\
         ?use_development_emulator=true&management_endpoint=http://127.0.0.1:{http}"
    ))
    .await;
}

#[tokio::test]
#[ignore = "needs Python"]
async fn billing_serves_microsofts_sdk_which_reads_the_reason_from_the_dead_letter_queue() {
    let server = DedicatedServer::start();
    let (url, ports) = (server.url(), server.tls_ports().unwrap());
    // The SDK's administration client requires HTTPS, at the address of the endpoint.
    let admin =
        server.tls_url().replacen(&format!(":{};", ports.amqp), &format!(":{};", ports.http), 1);
    let ca = server.certificates().ca.to_str().unwrap();
    run_billing_scenario(&url, "asb_client.py", &[&url, &admin, ca]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn killing_the_shop_loses_no_order() {
    let server = DedicatedServer::start();
    crate::examples::check_shop_survives_kills(&server.url()).await;
}
