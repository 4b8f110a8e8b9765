//! A subscription's rule in XML.

use roxmltree::Node;

use super::xml::{self, INSTANCE_NAMESPACE, element, invalid_value};
use crate::clock;
use crate::error::Result;
use crate::namespace::{CORRELATION_PROPERTIES, Filter, Rule, check_name};

const DEFAULT_NAME: &str = "$Default";

/// The rule of a subscription that is created without one, which matches every message.
pub fn build_default_rule() -> Rule {
    Rule { name: DEFAULT_NAME.to_owned(), filter: Filter::Constant(true), created: clock::now() }
}

/// `url_name` takes precedence over the name in the XML.
pub fn read(node: Node, url_name: Option<&str>) -> Result<Rule> {
    let mut rule = build_default_rule();
    for (name, field) in xml::fields(node, &["Filter", "Action", "Name"], &["CreatedAt"])? {
        match name {
            "Filter" => rule.filter = read_filter(field)?,
            "Name" => rule.name = field.text().unwrap_or_default().to_owned(),
            _ if get_type_name(field) == "EmptyRuleAction" => {}
            _ => return Err(invalid_value(name, "EmptyRuleAction: the stand-in runs no actions")),
        }
    }
    rule.name = url_name.map_or(rule.name, str::to_owned);
    if rule.name != DEFAULT_NAME {
        check_name(&rule.name, 50)?;
    }
    Ok(rule)
}

fn get_type_name<'a>(node: Node<'a, '_>) -> &'a str {
    node.attribute((INSTANCE_NAMESPACE, "type"))
        .and_then(|name| name.rsplit(':').next())
        .unwrap_or_default()
}

fn child_text<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.children().find(|child| child.tag_name().name() == name)?.text()
}

fn read_filter(node: Node) -> Result<Filter> {
    match (get_type_name(node), child_text(node, "SqlExpression")) {
        ("TrueFilter", _) | ("SqlFilter", Some("1=1")) => Ok(Filter::Constant(true)),
        ("FalseFilter", _) | ("SqlFilter", Some("1=0")) => Ok(Filter::Constant(false)),
        ("CorrelationFilter", _) => read_correlation_filter(node),
        _ => Err(invalid_value("Filter", "true, false or a correlation: the stand-in runs no SQL")),
    }
}

fn read_correlation_filter(node: Node) -> Result<Filter> {
    let fields = xml::fields(node, &[&CORRELATION_PROPERTIES[..], &["Properties"]].concat(), &[])?;
    let field =
        |expected| fields.iter().find(|(name, _)| *name == expected).map(|(_, field)| field);
    let system = CORRELATION_PROPERTIES.map(|name| field(name)?.text().map(str::to_owned)).into();
    let pairs = field("Properties").into_iter().flat_map(Node::children).filter(Node::is_element);
    let pair = |pair: Node| {
        let value = pair.last_element_child().filter(|value| get_type_name(*value) == "string")?;
        Some((child_text(pair, "Key")?.to_owned(), value.text().unwrap_or_default().to_owned()))
    };
    let application = pairs.map(pair).collect::<Option<_>>();
    let application =
        application.ok_or_else(|| invalid_value("Properties", "keys with strings"))?;
    Ok(Filter::Correlation { system, application })
}

pub fn write(rule: &Rule, url: &str) -> String {
    let (kind, filter) = match &rule.filter {
        Filter::Constant(matches_all) => (
            if *matches_all { "TrueFilter" } else { "FalseFilter" },
            element("SqlExpression", if *matches_all { "1=1" } else { "1=0" })
                + &element("CompatibilityLevel", 20),
        ),
        Filter::Correlation { system, application } => {
            let system = CORRELATION_PROPERTIES.iter().zip(system);
            let system = system.filter_map(|(name, value)| Some(element(name, value.as_ref()?)));
            let pairs = application.iter().map(|(key, value)| {
                format!(
                    "<KeyValueOfstringanyType>{}<Value i:type=\"d6p1:string\" \
                     xmlns:d6p1=\"http://www.w3.org/2001/XMLSchema\">{}</Value>\
                     </KeyValueOfstringanyType>",
                    element("Key", key),
                    xml::escape(value)
                )
            });
            let (system, pairs): (String, String) = (system.collect(), pairs.collect());
            ("CorrelationFilter", format!("{system}<Properties>{pairs}</Properties>"))
        }
    };
    let fields = format!(
        "<Filter i:type=\"{kind}\">{filter}</Filter><Action i:type=\"EmptyRuleAction\"/>{}{}",
        element("CreatedAt", xml::time(rule.created)),
        element("Name", &rule.name)
    );
    xml::entry(url, &rule.name, [rule.created; 2], "RuleDescription", &fields)
}
