//! Writes ATOM entries and feeds, and parses their content strictly.

use std::fmt::Display;

use roxmltree::{Document, Node};

use crate::clock::{self, Millis};
use crate::error::{ARGUMENT, Result, ServiceError};

const ATOM_NAMESPACE: &str = "http://www.w3.org/2005/Atom";
const CONNECT_NAMESPACE: &str =
    "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect";
pub const INSTANCE_NAMESPACE: &str = "http://www.w3.org/2001/XMLSchema-instance";

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn element(name: &str, text: impl Display) -> String {
    format!("<{name}>{}</{name}>", escape(&text.to_string()))
}

pub fn time(timestamp: Millis) -> String {
    jiff::Timestamp::from_millisecond(timestamp).unwrap_or_default().to_string()
}

pub fn entry(url: &str, title: &str, times: [Millis; 2], root: &str, fields: &str) -> String {
    let (url, title, [published, updated]) = (escape(url), escape(title), times.map(time));
    format!(
        "<entry xmlns=\"{ATOM_NAMESPACE}\"><id>{url}</id><title type=\"text\">{title}</title>\
         <published>{published}</published><updated>{updated}</updated>\
         <link rel=\"self\" href=\"{url}\"/><content type=\"application/xml\">\
         <{root} xmlns=\"{CONNECT_NAMESPACE}\" xmlns:i=\"{INSTANCE_NAMESPACE}\">{fields}</{root}></content></entry>"
    )
}

/// `links` are pairs of a relation and a URL.
pub fn feed(title: &str, links: &[(&str, String)], entries: &str) -> String {
    let link = |(rel, url): &(_, String)| format!("<link rel=\"{rel}\" href=\"{}\"/>", escape(url));
    let (links, updated) = (links.iter().map(link).collect::<String>(), time(clock::now()));
    format!(
        "<feed xmlns=\"{ATOM_NAMESPACE}\"><title type=\"text\">{title}</title><id>urn:asb-standin</id>\
         <updated>{updated}</updated>{links}{entries}</feed>"
    )
}

pub fn parse(body: &str) -> Result<Document<'_>> {
    Document::parse(body).map_err(|error| ARGUMENT.error(format!("The XML is bad: {error}.")))
}

/// The description in an entry's content.
pub fn content<'a>(document: &'a Document) -> Result<Node<'a, 'a>> {
    Some(document.root_element())
        .filter(|root| root.has_tag_name((ATOM_NAMESPACE, "entry")))
        .and_then(|entry| {
            entry.children().find(|child| child.has_tag_name((ATOM_NAMESPACE, "content")))
        })
        .filter(|content| content.attribute("type") == Some("application/xml"))
        .and_then(|content| content.first_element_child())
        .filter(|description| description.tag_name().namespace() == Some(CONNECT_NAMESPACE))
        .ok_or_else(|| {
            ARGUMENT.error("The body is not an ATOM entry with a description as its XML content.")
        })
}

/// Returns the non-nil child elements with their names, except those in `ignored`.
///
/// The service silently ignores an element that is unknown or out of order. Here that is refused.
pub fn fields<'a>(
    parent: Node<'a, 'a>,
    order: &[&str],
    ignored: &[&str],
) -> Result<Vec<(&'a str, Node<'a, 'a>)>> {
    let (mut expected, mut fields) = (order.iter(), Vec::new());
    for child in parent.children().filter(Node::is_element) {
        let name = child.tag_name().name();
        if ignored.contains(&name) {
            continue;
        }
        if child.tag_name().namespace() != Some(CONNECT_NAMESPACE)
            || !expected.any(|&next| next == name)
        {
            return Err(ARGUMENT.error(format!(
                "The element {name} is unknown, repeated or out of order. The order is: {}.",
                order.join(", ")
            )));
        }
        if child.attribute((INSTANCE_NAMESPACE, "nil")) != Some("true") {
            fields.push((name, child));
        }
    }
    Ok(fields)
}

pub fn invalid_value(name: &str, expected: &str) -> ServiceError {
    ARGUMENT.error(format!("The value of {name} is not valid. It must be {expected}."))
}
