//! Parses the `#[message(…)]` attributes of fields.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{Data, DeriveInput, Fields, Member, spanned::Spanned};

use crate::attributes::message_attributes;

#[derive(Default)]
pub(crate) struct FieldAttributes {
    pub(crate) key: Option<Member>,
    /// For each `not_logged` field, the statement that redacts it.
    redact_statements: Vec<TokenStream>,
}

impl FieldAttributes {
    pub(crate) fn parse(input: &DeriveInput) -> syn::Result<Self> {
        let mut field_attributes = Self::default();
        match &input.data {
            Data::Struct(data) => field_attributes.parse_fields(&data.fields, None)?,
            Data::Enum(data) => {
                for variant in &data.variants {
                    field_attributes.parse_fields(&variant.fields, Some(&variant.ident))?;
                }
            }
            Data::Union(_) => {}
        }
        Ok(field_attributes)
    }

    pub(crate) fn expand_redact(&self) -> Option<TokenStream> {
        let redact_statements = &self.redact_statements;
        (!redact_statements.is_empty()).then(|| {
            quote! {
                const HAS_SECRETS: bool = true;

                #[allow(irrefutable_let_patterns)]
                fn redact(&mut self, secrets: &mut ::surebus::__Secrets) {
                    #(#redact_statements)*
                }
            }
        })
    }

    fn parse_fields(&mut self, fields: &Fields, variant: Option<&syn::Ident>) -> syn::Result<()> {
        for (field, member) in fields.iter().zip(fields.members()) {
            let (mut is_key, mut is_secret) = (false, false);
            for attribute in message_attributes(&field.attrs) {
                attribute.parse_nested_meta(|meta| {
                    if meta.path.is_ident("not_logged") {
                        is_secret = true;
                    } else if !meta.path.is_ident("key") {
                        return Err(
                            meta.error("on a field, `message` takes `key` and `not_logged`")
                        );
                    } else if variant.is_some() {
                        let message =
                            "an enum has no key field; set the key with `SendOptions::key`";
                        return Err(meta.error(message));
                    } else if self.key.replace(member.clone()).is_some() {
                        return Err(
                            meta.error("a message can have only one `key` field; remove one")
                        );
                    } else {
                        is_key = true;
                    }
                    if is_key && is_secret {
                        return Err(meta.error(
                            "a `key` field cannot be `not_logged`, since the key appears in logs \
                             and health; choose another field",
                        ));
                    }
                    Ok(())
                })?;
            }
            if is_secret {
                let (variant, secret) = (variant.iter(), quote_spanned!(field.ty.span()=> secret));
                self.redact_statements.push(quote! {
                    if let Self #(::#variant)* { #member: #secret, .. } = self {
                        secrets.take(#secret);
                    }
                });
            }
        }
        Ok(())
    }
}
