//! The fields of a message that are marked `not_logged`.

use serde::Serialize;
use serde_json::Value;

/// A shorter value would match unrelated text, and the redacted positions would reveal it.
const MIN_SECRET_BYTES: usize = 3;
/// The maximum number of values to search for. With more, each text is redacted entirely.
const MAX_SECRET_COUNT: usize = 1000;

const REDACTED: &str = "[redacted]";

/// The values of a message's `not_logged` fields.
#[doc(hidden)]
#[derive(Default)]
pub struct Secrets(Vec<String>);

/// A type that a `not_logged` field can have.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "a `not_logged` field cannot be a `{Self}`",
    note = "the type must implement `Serialize` and `Default`, because a fault replaces the value with its default"
)]
pub trait Secret: Default + Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Default + Serialize> Secret for T {}

impl Secrets {
    pub fn take(&mut self, field: &mut impl Secret) {
        self.add(serde_json::to_value(std::mem::take(field)).unwrap_or_default());
    }

    fn add(&mut self, value: Value) {
        match value {
            Value::String(text) if text.len() >= MIN_SECRET_BYTES => {
                // An error may have formatted the value with `{:?}`.
                let escaped = format!("{text:?}");
                self.0.extend(escaped.get(1..escaped.len() - 1).map(str::to_owned));
                self.0.push(text);
            }
            Value::Number(number) => self.add(number.to_string().into()),
            Value::Array(values) => {
                // The elements of a byte array are too short to search for individually.
                if values.iter().all(Value::is_number) {
                    let numbers: Vec<_> = values.iter().map(Value::to_string).collect();
                    self.add(numbers.join(", ").into());
                }
                values.into_iter().for_each(|value| self.add(value));
            }
            Value::Object(fields) => fields.into_iter().for_each(|(_, value)| self.add(value)),
            _ => {}
        }
    }

    /// Replaces each occurrence of a secret value in `texts`.
    pub(crate) fn redact(mut self, texts: &mut [String]) {
        // Longest first, so that replacing a substring of a value does not leave the rest visible.
        self.0.sort_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        self.0.dedup();
        for text in texts {
            *text = match self.0.len() {
                ..=MAX_SECRET_COUNT => {
                    self.0.iter().fold(text.clone(), |text, secret| text.replace(secret, "\0"))
                }
                _ => "\0".into(),
            }
            .replace('\0', REDACTED);
        }
    }
}
