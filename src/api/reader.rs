//! Reading a wire type from JSON, with an error that names the field.
//!
//! `serde_path_to_error` and `serde_ignored` do the same, but they wrap every visitor of every type. For our types that
//! was a quarter of all the code that the compiler had to generate.

use std::cell::OnceCell;
use std::fmt;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{DeserializeOwned, DeserializeSeed, Error as _, Expected, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Value};

use super::Invalid;

/// Reads the value of `field`, naming the innermost field that is wrong.
pub fn read<T: DeserializeOwned>(field: &str, value: &Value) -> Result<T, Invalid> {
    ErrorPaths::default().read(field, value)
}

/// Like [`read`], but a field that `T` lacks is an error.
pub fn read_strictly<T: DeserializeOwned>(field: &str, value: &Value) -> Result<T, Invalid> {
    let error_paths = ErrorPaths::default();
    let read = error_paths.read(field, value);
    // An unknown field is reported before any other error, since a required field may be missing only because it is
    // misspelt.
    error_paths.unknown.into_inner().map_or(read, |unknown| Err(Invalid::new(unknown, "there is no such field")))
}

/// The paths of the first invalid field and of the first field that the type does not have.
#[derive(Default)]
struct ErrorPaths {
    invalid: OnceCell<String>,
    unknown: OnceCell<String>,
}

impl ErrorPaths {
    fn read<T: DeserializeOwned>(&self, field: &str, value: &Value) -> Result<T, Invalid> {
        T::deserialize(Reader { value, path: Path::Root(field), error_paths: self })
            .map_err(|error| self.explain(field, &error))
    }

    fn explain(&self, root: &str, error: &Error) -> Invalid {
        let problem = error.to_string().replace("expected u32", "expected a whole number, 0 or more");
        Invalid::new(self.invalid.get().map_or(root, String::as_str), problem)
    }
}

#[derive(Clone, Copy)]
enum Path<'a> {
    Root(&'a str),
    Field(&'a Path<'a>, &'a str),
    Item(&'a Path<'a>, usize),
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root(name) | Self::Field(Self::Root(""), name) => f.write_str(name),
            Self::Field(parent, name) => write!(f, "{parent}.{name}"),
            Self::Item(parent, index) => write!(f, "{parent}[{index}]"),
        }
    }
}

#[derive(Clone, Copy)]
struct Reader<'de, 'a> {
    value: &'de Value,
    path: Path<'a>,
    error_paths: &'a ErrorPaths,
}

impl<'de> Reader<'de, '_> {
    fn read<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        let read = seed.deserialize(self);
        if read.is_err() {
            self.record_invalid();
        }
        read
    }

    /// Records this field as the invalid field, unless one is recorded already. An error propagates from the innermost
    /// field outwards, so the innermost field is kept.
    fn record_invalid(&self) {
        self.error_paths.invalid.get_or_init(|| self.path.to_string());
    }

    fn mismatch(&self, expected: &dyn Expected) -> Error {
        let found = match self.value {
            Value::Null => Unexpected::Unit,
            Value::Bool(flag) => Unexpected::Bool(*flag),
            Value::Number(number) => (number.as_u64().map(Unexpected::Unsigned))
                .or(number.as_i64().map(Unexpected::Signed))
                .unwrap_or(Unexpected::Float(number.as_f64().unwrap_or_default())),
            Value::String(text) => Unexpected::Str(text),
            Value::Array(_) => Unexpected::Seq,
            Value::Object(_) => Unexpected::Map,
        };
        Error::invalid_type(found, expected)
    }
}

/// Forwards methods for scalar values to serde_json, since a scalar has no fields to track.
macro_rules! forward_to_value {
    ($($method:ident)*) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.value.$method(visitor)
        })*
    };
}

impl<'de> Deserializer<'de> for Reader<'de, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::Number(number) => number.deserialize_any(visitor),
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(_) => self.deserialize_seq(visitor),
            Value::Object(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Array(items) => visitor.visit_seq(Items { list: self, rest: items.iter().enumerate() }),
            _ => Err(self.mismatch(&visitor)),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Object(fields) => visitor.visit_map(Fields { object: self, rest: fields.iter(), current: None }),
            _ => Err(self.mismatch(&visitor)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.value.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.error_paths.unknown.get_or_init(|| self.path.to_string());
        visitor.visit_unit()
    }

    forward_to_value! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_u8 deserialize_u16
        deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64 deserialize_char deserialize_str
        deserialize_string deserialize_identifier deserialize_unit
    }

    forward_to_deserialize_any! { bytes byte_buf unit_struct tuple tuple_struct }
}

struct Items<'de, 'a> {
    list: Reader<'de, 'a>,
    rest: std::iter::Enumerate<std::slice::Iter<'de, Value>>,
}

impl<'de> Items<'de, '_> {
    fn next(&mut self) -> Option<Reader<'de, '_>> {
        let (index, value) = self.rest.next()?;
        Some(Reader { value, path: Path::Item(&self.list.path, index), error_paths: self.list.error_paths })
    }
}

impl<'de> SeqAccess<'de> for Items<'de, '_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some(item) = self.next() else { return Ok(None) };
        Ok(Some(item.read(seed)?))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }
}

struct Fields<'de, 'a> {
    object: Reader<'de, 'a>,
    rest: serde_json::map::Iter<'de>,
    current: Option<(&'de String, &'de Value)>,
}

impl<'de> Fields<'de, '_> {
    fn field(&self) -> Reader<'de, '_> {
        let (name, value) = self.current.expect("serde asks for a key before its value");
        Reader { value, path: Path::Field(&self.object.path, name), error_paths: self.object.error_paths }
    }
}

impl<'de> MapAccess<'de> for Fields<'de, '_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.current = self.rest.next();
        let Some((name, _)) = self.current else { return Ok(None) };
        match seed.deserialize(BorrowedStrDeserializer::new(name)) {
            Ok(key) => Ok(Some(key)),
            Err(error) => {
                self.field().record_invalid();
                Err(error)
            }
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.field().read(seed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default)]
    struct Spec {
        replicas: Option<u32>,
        rules: Vec<Rule>,
        labels: BTreeMap<String, String>,
        closed: Option<Closed>,
        free: Value,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Rule {
        effect: Effect,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    enum Effect {
        Evict,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Closed {}

    #[test]
    fn what_is_right_reads_as_with_serde_json() {
        let free = json!({"a": [null, true, -1, 0.5, "x", {}]});
        let value =
            json!({"replicas": null, "rules": [{"effect": "Evict"}], "labels": {"a": "b"}, "free": free, "new": 1});
        assert_eq!(read::<Spec>("spec", &value).unwrap(), Spec::deserialize(&value).unwrap());
    }

    #[test]
    fn an_error_names_the_innermost_field() {
        for (value, expected) in [
            (json!(7), "spec: invalid type: integer `7`, expected struct Spec"),
            (json!([]), "spec: invalid type: sequence, expected struct Spec"),
            (json!({"replicas": -1}), "spec.replicas: invalid value: integer `-1`, expected a whole number, 0 or more"),
            (json!({"rules": null}), "spec.rules: invalid type: null, expected a sequence"),
            (json!({"rules": [{"effect": "Evict"}, {}]}), "spec.rules[1]: missing field `effect`"),
            (json!({"rules": [{"effect": "Go"}]}), "spec.rules[0].effect: unknown variant `Go`, expected `Evict`"),
            (json!({"labels": {"a.b/c": true}}), "spec.labels.a.b/c: invalid type: boolean `true`, expected a string"),
            (json!({"closed": {"new": 1}}), "spec.closed.new: unknown field `new`, there are no fields"),
        ] {
            assert_eq!(read::<Spec>("spec", &value).unwrap_err().to_string(), expected);
        }
        assert_eq!(read::<Spec>("", &json!({"rules": [1]})).unwrap_err().field, "rules[0]");
    }

    #[test]
    fn a_misspelt_field_is_named_before_the_one_that_is_missing() {
        let refused = read_strictly::<Spec>("spec", &json!({"rules": [{"efect": "Evict"}]})).unwrap_err();
        assert_eq!(refused.to_string(), "spec.rules[0].efect: there is no such field");
        assert!(read_strictly::<Spec>("spec", &json!({"free": {"any": 1}})).is_ok());
    }
}
