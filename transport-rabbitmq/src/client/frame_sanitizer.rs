//! Rewrites the frames that RabbitMQ relays and lapin cannot parse.
//!
//! lapin requires UTF-8 in every short string, and a table depth of at most 64. It closes the
//! connection on anything else, so one binary correlation id would stop an endpoint and every scan
//! of its error queue. The unparsable bytes are preserved in a `surebus-original-*` header.

use std::iter::from_fn;

use amq_protocol_types::parsing::parse_field_table;
use surebus_core::transport::header_names::ORIGINAL_PREFIX;

#[derive(Clone, Copy)]
enum Property {
    Text(&'static str),
    Headers,
    Fixed(usize),
}

/// In wire order, which is also the order of their flags, from the highest bit down.
const PROPERTIES: [Property; 14] = [
    Property::Text("content-type"),
    Property::Text("content-encoding"),
    Property::Headers,
    Property::Fixed(1),
    Property::Fixed(1),
    Property::Text("correlation-id"),
    Property::Text("reply-to"),
    Property::Text("expiration"),
    Property::Text("message-id"),
    Property::Fixed(8),
    Property::Text("type"),
    Property::Text("user-id"),
    Property::Text("app-id"),
    Property::Text("cluster-id"),
];
const HEADERS_INDEX: usize = 2;

/// The size of a header frame's class id, weight and body size fields.
const PREAMBLE_BYTES: usize = 12;

/// Overwrites a non-UTF-8 routing key in the `payload` of a method frame with `?`. Returns `None`
/// if nothing changed.
pub(crate) fn sanitize_method_frame(payload: &mut [u8]) -> Option<()> {
    let mut rest = &payload[..];
    match read_bytes(&mut rest, 4)? {
        // `basic.deliver` is `basic.get-ok` with a consumer tag in front.
        [0, 60, 0, 60] => drop(read_short_string(&mut rest)?),
        [0, 60, 0, 71] => {}
        _ => return None,
    }
    let (_tag_and_flag, _exchange) = (read_bytes(&mut rest, 9)?, read_short_string(&mut rest)?);
    let key = read_short_string(&mut rest).filter(|key| !is_utf8(key))?;
    let end = payload.len() - rest.len();
    let start = end - key.len();
    payload[start..end].fill(b'?');
    Some(())
}

/// Returns a replacement for the `payload` of a content header frame, if lapin cannot parse it.
pub(crate) fn sanitize_header_frame(payload: &[u8]) -> Option<Vec<u8>> {
    let mut rest = payload;
    let preamble = read_bytes(&mut rest, PREAMBLE_BYTES)?;
    let flags = u16::from_be_bytes(read_bytes(&mut rest, 2)?.try_into().ok()?);
    let (mut values, mut is_parsable) = ([None; PROPERTIES.len()], true);
    for (index, property) in
        PROPERTIES.iter().enumerate().filter(|(index, _)| flags & property_flag(*index) != 0)
    {
        let value = match property {
            Property::Text(_) => {
                read_short_string(&mut rest).inspect(|text| is_parsable &= is_utf8(text))
            }
            Property::Headers => read_long_string(&mut rest).inspect(|table| {
                is_parsable &= split_entries(table).all(|(_, is_parsable)| is_parsable)
            }),
            Property::Fixed(size) => read_bytes(&mut rest, *size),
        };
        values[index] = Some(value?);
    }
    (!is_parsable).then(|| rewrite_header_frame(preamble, values))
}

fn rewrite_header_frame(preamble: &[u8], mut values: [Option<&[u8]>; PROPERTIES.len()]) -> Vec<u8> {
    let (mut table, mut unparsable) = (Vec::new(), Vec::new());
    for (entry, is_parsable) in split_entries(values[HEADERS_INDEX].get_or_insert_default()) {
        if is_parsable { &mut table } else { &mut unparsable }.extend(entry);
    }
    let mut preserve_as_header = |name: &str, original: &[u8]| {
        write_short_string(&mut table, format!("{ORIGINAL_PREFIX}{name}").as_bytes());
        table.push(b'x');
        write_long_string(&mut table, original);
    };
    if !unparsable.is_empty() {
        preserve_as_header("headers", &unparsable);
    }
    for (property, value) in PROPERTIES.iter().zip(values) {
        if let (Property::Text(name), Some(text)) =
            (property, value.filter(|bytes| !is_utf8(bytes)))
        {
            preserve_as_header(name, text);
        }
    }

    let (mut flags, mut written) = (0, Vec::new());
    for (index, (property, value)) in PROPERTIES.iter().zip(values).enumerate() {
        match (property, value) {
            (_, None) => continue,
            (Property::Headers, _) => write_long_string(&mut written, &table),
            (Property::Fixed(_), Some(value)) => written.extend(value),
            (Property::Text(_), Some(text)) if is_utf8(text) => {
                write_short_string(&mut written, text)
            }
            // The hex form does not fit a short string, and truncation could make two ids equal.
            (Property::Text(_), Some(bytes)) if 2 + 2 * bytes.len() > 255 => continue,
            (Property::Text(_), Some(bytes)) => {
                write_short_string(&mut written, format!("0x{}", hex::encode(bytes)).as_bytes());
            }
        }
        flags |= property_flag(index);
    }
    [preamble, &u16::to_be_bytes(flags), &written].concat()
}

/// Yields each encoded entry of `table`, and whether lapin can parse it.
fn split_entries(mut table: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    from_fn(move || {
        let start = Some(table).filter(|rest| !rest.is_empty())?;
        let Some((name, kind)) = skip_entry(&mut table) else {
            table = &[];
            return Some((start, false));
        };
        let entry = &start[..start.len() - table.len()];
        Some((entry, if matches!(kind, b'A' | b'F') { can_parse(entry) } else { is_utf8(name) }))
    })
}

/// Advances `table` past one entry, and returns the entry's name and type tag.
fn skip_entry<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], u8)> {
    let (name, kind) = (read_short_string(table)?, *table.split_off_first()?);
    match kind {
        b'V' => read_bytes(table, 0),
        b't' | b'b' | b'B' => read_bytes(table, 1),
        b's' | b'U' | b'u' => read_bytes(table, 2),
        b'I' | b'i' | b'f' => read_bytes(table, 4),
        b'D' => read_bytes(table, 5),
        b'l' | b'L' | b'd' | b'T' => read_bytes(table, 8),
        b'S' | b'x' | b'A' | b'F' => read_long_string(table),
        _ => None,
    }?;
    Some((name, kind))
}

fn can_parse(entry: &[u8]) -> bool {
    let mut table = Vec::new();
    write_long_string(&mut table, entry);
    parse_field_table(&table[..]).is_ok()
}

fn property_flag(index: usize) -> u16 {
    0x8000 >> index
}

fn is_utf8(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok()
}

fn read_bytes<'a>(input: &mut &'a [u8], size: usize) -> Option<&'a [u8]> {
    input.split_off(..size)
}

fn read_short_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = *input.split_off_first()?;
    read_bytes(input, size.into())
}

fn read_long_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = u32::from_be_bytes(read_bytes(input, 4)?.try_into().ok()?);
    read_bytes(input, size as usize)
}

fn write_short_string(output: &mut Vec<u8>, bytes: &[u8]) {
    output.push(bytes.len() as u8);
    output.extend(bytes);
}

fn write_long_string(output: &mut Vec<u8>, bytes: &[u8]) {
    output.extend((bytes.len() as u32).to_be_bytes());
    output.extend(bytes);
}

#[cfg(test)]
mod tests {
    use lapin::protocol::basic::parse_properties;
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn arbitrary_bytes() -> impl Strategy<Value = Vec<u8>> {
        prop_oneof![20 => "[a-zé]{0,9}".prop_map(String::into_bytes), 1 => vec(any::<u8>(), 0..=255)]
    }

    /// A table entry, whose value may be nested to about lapin's maximum depth.
    fn arbitrary_entry() -> impl Strategy<Value = Vec<u8>> {
        (arbitrary_bytes(), prop_oneof![Just(0), 62..66]).prop_map(|(name, depth)| {
            let mut entry = Vec::new();
            write_short_string(&mut entry, &name);
            entry.extend(b"t\x01");
            (0..depth).fold(entry, |inner, _| {
                let mut outer = b"\x01nF".to_vec();
                write_long_string(&mut outer, &inner);
                outer
            })
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_proptest_config())]

        #[test]
        fn only_unparsable_headers_are_rewritten_and_the_result_is_parsable(
            values in vec(option::of(arbitrary_bytes()), 14),
            entries in vec(arbitrary_entry(), 0..3),
        ) {
            let (mut flags, mut written) = (0, Vec::new());
            for (index, (property, value)) in PROPERTIES.iter().zip(&values).enumerate() {
                let Some(value) = value else { continue };
                flags |= property_flag(index);
                match property {
                    Property::Text(_) => write_short_string(&mut written, value),
                    Property::Headers => write_long_string(&mut written, &entries.concat()),
                    Property::Fixed(size) => written.extend(vec![0xff; *size]),
                }
            }
            let payload = [&[0; PREAMBLE_BYTES][..], &flags.to_be_bytes(), &written].concat();
            let can_parse = |payload: &[u8]| matches!(parse_properties(&payload[PREAMBLE_BYTES..]), Ok(([], _)));
            let rewritten = sanitize_header_frame(&payload);
            prop_assert_eq!(rewritten.is_none(), can_parse(&payload));
            prop_assert!(can_parse(&rewritten.unwrap_or(payload)));
        }

        #[test]
        fn random_bytes_cause_no_panic(random_bytes in vec(prop_oneof![0..4u8, any::<u8>()], 0..60)) {
            let rewritten = sanitize_header_frame(&random_bytes);
            prop_assert!(rewritten.is_none_or(|bytes| bytes[..PREAMBLE_BYTES] == random_bytes[..PREAMBLE_BYTES]));
            sanitize_method_frame(&mut [&[0, 60, 0, 60], &random_bytes[..]].concat());
        }
    }
}
