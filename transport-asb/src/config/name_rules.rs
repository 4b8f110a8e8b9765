//! The names that the settings and the topology may give to an entity.

use surebus_core::transport::REPLY_SUFFIX;

/// With a queue suffix, or the path of a subscription's dead-letter queue, a name must fit in the
/// service's limit of 260 bytes.
pub(crate) const MAX_NAME_BYTES: usize = 160;

pub(crate) fn is_reply_queue(name: &str) -> bool {
    name.ends_with(REPLY_SUFFIX) && is_valid_entity_name(name)
}

pub(crate) fn is_valid_entity_name(name: &str) -> bool {
    let is_valid_segment = |segment: &str| {
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        let has_valid_characters = segment.chars().all(|c| is_alphanumeric(c) || ".-_".contains(c));
        has_valid_characters
            && segment.starts_with(is_alphanumeric)
            && segment.ends_with(is_alphanumeric)
    };
    name.len() <= MAX_NAME_BYTES && name.split('/').all(is_valid_segment)
}
