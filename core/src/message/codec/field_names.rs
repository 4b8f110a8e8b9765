//! Finds the field and variant names that a type declares along a path. Unlike the keys of a map,
//! those are not data, so an error may show them.

use std::{cell::RefCell, collections::BTreeSet, iter::once};

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer,
    VariantAccess, Visitor,
    value::{Error, MapDeserializer, SeqDeserializer},
};
use serde_path_to_error::Segment;

pub(super) type FieldNames = BTreeSet<&'static str>;

pub(super) fn list_field_names<T: DeserializeOwned>(path: &[Segment]) -> FieldNames {
    let names = RefCell::default();
    // The probe supplies no value, so only the calls that `T` makes are of use.
    let _ = T::deserialize(Probe { path, names: &names });
    names.into_inner()
}

/// A document that has only the containers on `path`.
#[derive(Clone, Copy)]
struct Probe<'a> {
    path: &'a [Segment],
    names: &'a RefCell<FieldNames>,
}

impl<'a> Probe<'a> {
    fn descend(self) -> Result<(&'a Segment, Self), Error> {
        let (segment, path) =
            self.path.split_first().ok_or_else(|| Error::custom("end of path"))?;
        Ok((segment, Self { path, ..self }))
    }
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.descend()? {
            (Segment::Map { key }, inner) => {
                visitor.visit_map(MapDeserializer::new(once((key.as_str(), inner))))
            }
            (_, inner) => visitor.visit_seq(SeqDeserializer::new(once(inner))),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.struct_variant(fields, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.names.borrow_mut().extend(variants);
        visitor.visit_enum(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> EnumAccess<'de> for Probe<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        let (Segment::Enum { variant }, inner) = self.descend()? else {
            return Err(Error::custom("not a variant"));
        };
        Ok((
            seed.deserialize(IntoDeserializer::<Error>::into_deserializer(variant.as_str()))?,
            inner,
        ))
    }
}

impl<'de> VariantAccess<'de> for Probe<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.names.borrow_mut().extend(fields);
        self.deserialize_any(visitor)
    }
}
