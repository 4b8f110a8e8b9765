//! Parses the `#[message(…)]` attributes of a type.

use syn::{Attribute, DeriveInput, LitStr, Type};

pub(crate) fn message_attributes(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("message"))
}

#[derive(Default)]
pub(crate) struct ContainerAttributes {
    pub(crate) name: Option<LitStr>,
    pub(crate) topic: Option<LitStr>,
    pub(crate) former_names: Vec<LitStr>,
    pub(crate) former_topics: Vec<LitStr>,
    pub(crate) codec: Option<Type>,
    pub(crate) response: Option<Type>,
}

impl ContainerAttributes {
    pub(crate) fn parse(input: &DeriveInput) -> syn::Result<Self> {
        let mut parsed = Self::default();
        for attribute in message_attributes(&input.attrs) {
            attribute.parse_nested_meta(|meta| {
                let is_duplicate = if meta.path.is_ident("name") {
                    parsed.name.replace(meta.value()?.parse()?).is_some()
                } else if meta.path.is_ident("topic") {
                    parsed.topic.replace(meta.value()?.parse()?).is_some()
                } else if meta.path.is_ident("former_name") {
                    parsed.former_names.push(meta.value()?.parse()?);
                    false
                } else if meta.path.is_ident("former_topic") {
                    parsed.former_topics.push(meta.value()?.parse()?);
                    false
                } else if meta.path.is_ident("codec") {
                    parsed.codec.replace(meta.value()?.parse()?).is_some()
                } else if meta.path.is_ident("response") {
                    parsed.response.replace(meta.value()?.parse()?).is_some()
                } else {
                    return Err(
                        meta.error("`message` takes `name`, `topic`, `former_name`, `former_topic`, `codec` and `response`")
                    );
                };
                if is_duplicate { Err(meta.error("this attribute is given twice; remove one")) } else { Ok(()) }
            })?;
        }
        Ok(parsed)
    }
}
