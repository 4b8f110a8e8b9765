//! The map in a `$management` request. Its values must have the documented AMQP types.

use fe2o3_amqp_types::primitives::{OrderedMap, Value};

use crate::error::{ARGUMENT, Result};
use crate::namespace::LockToken;

pub struct Arguments(OrderedMap<Value, Value>);

impl Arguments {
    pub fn new(value: Value) -> Result<Self> {
        match value {
            Value::Map(map) => Ok(Self(map)),
            _ => Err(ARGUMENT.error("A map is required.")),
        }
    }

    pub fn optional<'a, T>(
        &'a self,
        name: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let type_error = || ARGUMENT.error(format!("'{name}' has the wrong AMQP type."));
        let value = self.0.get(&Value::from(name)).filter(|value| **value != Value::Null);
        value.map(|value| convert(value).ok_or_else(type_error)).transpose()
    }

    pub fn required<'a, T>(
        &'a self,
        name: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<T> {
        self.optional(name, convert)?
            .ok_or_else(|| ARGUMENT.error(format!("'{name}' is required.")))
    }

    pub fn lock_tokens(&self) -> Result<Vec<LockToken>> {
        self.array("lock-tokens", |value| match value {
            Value::Uuid(uuid) => Some(*uuid.as_inner()),
            _ => None,
        })
    }

    pub fn sequence_numbers(&self) -> Result<Vec<i64>> {
        self.array("sequence-numbers", as_long)
    }

    fn array<T>(&self, name: &str, convert: fn(&Value) -> Option<T>) -> Result<Vec<T>> {
        self.required(name, |value| match value {
            Value::Array(items) => items.iter().map(convert).collect(),
            _ => None,
        })
    }
}

pub fn as_text(value: &Value) -> Option<&str> {
    match value {
        Value::String(text) => Some(text),
        _ => None,
    }
}

pub fn as_binary(value: &Value) -> Option<&[u8]> {
    match value {
        Value::Binary(bytes) => Some(bytes),
        _ => None,
    }
}

pub fn as_list(value: &Value) -> Option<&[Value]> {
    match value {
        Value::List(items) => Some(items),
        _ => None,
    }
}

pub fn as_long(value: &Value) -> Option<i64> {
    match value {
        Value::Long(number) => Some(*number),
        _ => None,
    }
}

/// For the numbers whose width differs between Microsoft's SDKs.
pub fn as_integer(value: &Value) -> Option<i64> {
    match *value {
        Value::Ubyte(number) => Some(number.into()),
        Value::Uint(number) => Some(number.into()),
        Value::Int(number) => Some(number.into()),
        _ => as_long(value),
    }
}
