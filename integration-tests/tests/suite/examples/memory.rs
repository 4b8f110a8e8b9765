use super::scenarios::{run_examples_twice, start_billing, start_example};

#[tokio::test]
async fn the_finite_examples_succeed() {
    run_examples_twice("memory://").await;
}

#[tokio::test]
async fn billing_exits_with_success_on_sigterm() {
    let service = start_billing("memory://").await;
    service.terminate();
    assert_eq!(service.wait_for_success().await, ["ready"]);
}

#[tokio::test]
async fn an_example_that_cannot_start_exits_with_the_cause() {
    for name in ["orders", "billing"] {
        let mut process = start_example(name, "pigeon://loft").await;
        process.wait_for_stderr("unknown scheme \"pigeon\"").await;
        assert_eq!(process.wait_for_exit().await.code(), Some(1));
    }
}
