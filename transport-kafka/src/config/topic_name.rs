//! Validates the topic names that come from outside the library, and derives the default reply
//! topic.

use surebus_core::transport::REPLY_SUFFIX;

/// Whether `text` is a valid Kafka topic name.
pub(crate) fn is_topic_name(text: &str) -> bool {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (1..=249).contains(&text.len()) && text.chars().all(is_legal)
}

pub(crate) fn is_reply_address(text: &str) -> bool {
    is_topic_name(text) && text.ends_with(REPLY_SUFFIX)
}

/// Named after the program, so that applications do not read each other's replies.
pub(crate) fn build_default_reply_topic(program: &str) -> String {
    let to_topic_char =
        |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    program.chars().take(200).map(to_topic_char).chain(REPLY_SUFFIX.chars()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_program_has_a_reply_topic_that_kafka_accepts() {
        assert_eq!(build_default_reply_topic("Shop_API 2"), "shop-api-2_reply");
        assert!(
            ["", "é\0", &"x".repeat(999)]
                .iter()
                .all(|program| is_reply_address(&build_default_reply_topic(program)))
        );
    }
}
