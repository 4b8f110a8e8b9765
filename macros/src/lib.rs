//! The `Message` derive of surebus. Use it through the `surebus` crate.

mod attributes;
mod fields;

use attributes::ContainerAttributes;
use fields::FieldAttributes;
use proc_macro::TokenStream;
use quote::{quote, quote_spanned};
use syn::{DeriveInput, Error, parse_macro_input, parse_quote, spanned::Spanned};

/// Implements `Message` for a type, which must also implement `Serialize` and `Deserialize`.
///
/// | `#[message(…)]` | meaning | default |
/// |---|---|---|
/// | `name = "billing.charge-card"` | the type's name on the wire | required |
/// | `topic = "orders"` | the topic that it is published to | the name |
/// | `former_name = "charge"` | a previous name that is still accepted on receipt. Repeatable, oldest first. Requires `topic`. | none |
/// | `former_topic = "charges"` | a previous topic that is still subscribed to. Repeatable. | none |
/// | `codec = MyCodec` | the codec that serializes the body | `Json` |
/// | `response = Quote` | the response type, which makes it a `Request` | none |
/// | `key`, on a field that is `Display` | the message's key, which identifies its entity | none |
/// | `not_logged`, on a field that is `Default` | the field is omitted from faults, and redacted from the text of handler errors | |
#[proc_macro_derive(Message, attributes(message))]
pub fn derive_message(input: TokenStream) -> TokenStream {
    expand(&parse_macro_input!(input as DeriveInput))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}

fn expand(input: &DeriveInput) -> syn::Result<proc_macro2::TokenStream> {
    if !input.generics.params.is_empty() {
        let message =
            "a message cannot be generic, because one name on the wire must mean one type";
        return Err(Error::new_spanned(&input.generics, message));
    }
    let ContainerAttributes { name, topic, former_names, former_topics, codec, response } =
        ContainerAttributes::parse(input)?;
    let Some(name) = name else {
        let message = "a message needs a wire name that is independent of the Rust type's name: add `#[message(name = \"…\")]`";
        return Err(Error::new_spanned(&input.ident, message));
    };
    for name in former_names.iter().chain([&name]) {
        if name.value().is_empty() || name.value().trim() != name.value() {
            let message = "a message's name cannot be empty, or start or end with a space";
            return Err(Error::new_spanned(name, message));
        }
    }
    if let (Some(former), None) = (former_names.first(), &topic) {
        let message = format!(
            "a topic defaults to the message's name, so the subscribers of the former name would \
             receive nothing: add `topic = {:?}` to keep them",
            former.value()
        );
        return Err(Error::new_spanned(former, message));
    }
    let topic = topic.unwrap_or_else(|| name.clone());
    let codec = codec.unwrap_or_else(|| parse_quote!(::surebus::Json));
    let topic_assertions = former_topics.iter().chain([&topic]).map(|topic| {
        quote_spanned! {topic.span()=>
            const _: () = ::core::assert!(
                ::surebus::__is_portable(#topic),
                "a topic may contain only lower-case letters, digits, `.` and `-`, and defaults to \
                 the message's name: change the name, or add `topic = \"…\"`",
            );
        }
    });
    let ident = &input.ident;
    let request = response.map(|response| {
        quote! {
            #[automatically_derived]
            impl ::surebus::Request for #ident {
                type Response = #response;
            }
        }
    });
    let field_attributes = FieldAttributes::parse(input)?;
    let redact = field_attributes.expand_redact();
    let key = field_attributes.key.map(|field| {
        quote_spanned! {field.span()=>
            fn key(&self) -> ::core::option::Option<::std::string::String> {
                ::core::option::Option::Some(::std::string::ToString::to_string(&self.#field))
            }
        }
    });
    Ok(quote! {
        #(#topic_assertions)*
        #request
        #[automatically_derived]
        impl ::surebus::Message for #ident {
            const NAME: &'static str = #name;
            const TOPIC: &'static str = #topic;
            const FORMER_NAMES: &'static [&'static str] = &[#(#former_names),*];
            const FORMER_TOPICS: &'static [&'static str] = &[#(#former_topics),*];
            type Codec = #codec;
            #key
            #redact
        }
    })
}
