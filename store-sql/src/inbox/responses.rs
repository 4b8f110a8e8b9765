//! Writes the responses that the inbox stores for repeated requests.

use serde_json::json;
use surebus_core::store::{InboxResponse, StoreError};

use super::records::{KEY_COLUMNS, KEY_MATCHES};
use crate::{dialect::Dialect, driver::Param, session::Session};

/// Bounds the size of a statement's parameters.
const MAX_RESPONSES_PER_STATEMENT: usize = 64;

/// Stores each response with the `expires` of its inbox record, which `session` has just written.
pub(super) async fn insert_responses<DB: Dialect>(
    session: &mut Session<DB>,
    responses: &[InboxResponse],
) -> Result<(), StoreError> {
    // `$2` is all the responses concatenated. An element has a key, a 1-based offset and a length.
    let insert = format!(
        "INSERT INTO surebus_inbox_response ({KEY_COLUMNS}, expires, response) \
         SELECT value->>0, value->>1, value->>2, \
         (SELECT expires FROM surebus_inbox WHERE {KEY_MATCHES}), \
         substr($2, CAST(value->>3 AS INTEGER), CAST(value->>4 AS INTEGER)) FROM {} WHERE true \
         ON CONFLICT ({KEY_COLUMNS}) DO UPDATE SET expires = excluded.expires, response = excluded.response",
        DB::JSON_ELEMENTS
    );
    for chunk in responses.chunks(MAX_RESPONSES_PER_STATEMENT) {
        let (mut elements, mut concatenated) = (Vec::new(), Vec::new());
        for InboxResponse { key, bytes } in chunk {
            let offset = concatenated.len() + 1;
            elements.push(json!([key.endpoint, key.handler, key.message_id, offset, bytes.len()]));
            concatenated.extend_from_slice(bytes);
        }
        let elements = serde_json::Value::from(elements).to_string();
        let params = [elements.as_str().into(), Param::Bytes(&concatenated)];
        session.execute(insert.clone(), &params).await?;
    }
    Ok(())
}
