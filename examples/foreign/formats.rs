//! A compressed body, and a second codec.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use serde::{Serialize, de::DeserializeOwned};
use surebus::{Codec, CodecError};

/// A few kilobytes of gzip can inflate to gigabytes.
pub const MAX_INFLATED_BYTES: usize = 1 << 20;

pub fn is_gzip(body: &[u8]) -> bool {
    body.starts_with(&[0x1f, 0x8b])
}

pub fn inflate(body: &[u8]) -> Result<Vec<u8>, CodecError> {
    let mut inflated = Vec::new();
    match MultiGzDecoder::new(body).take(MAX_INFLATED_BYTES as u64 + 1).read_to_end(&mut inflated) {
        Ok(..=MAX_INFLATED_BYTES) => Ok(inflated),
        Ok(_) => {
            Err(CodecError::new(format!("the body inflates to over {MAX_INFLATED_BYTES} bytes")))
        }
        Err(error) => Err(CodecError::new(format!("the body is not valid gzip: {error}"))),
    }
}

pub struct MessagePack;

impl Codec for MessagePack {
    const CONTENT_TYPE: &'static str = "application/vnd.msgpack";

    fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
        rmp_serde::to_vec_named(value).map_err(|error| CodecError::new(error.to_string()))
    }

    fn decode<T: DeserializeOwned>(body: &[u8], _: Option<&str>) -> Result<T, CodecError> {
        let mut reader = rmp_serde::Deserializer::from_read_ref(body);
        reader.set_max_depth(128);
        // rmp_serde's error can quote a value from the body, and this message is logged.
        T::deserialize(&mut reader)
            .map_err(|_| CodecError::new("the body is not MessagePack of the expected type"))
    }
}
