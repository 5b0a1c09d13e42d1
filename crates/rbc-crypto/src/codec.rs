//! The little-endian encoding of everything that is MACed in binary.

use bytes::Buf;
use rbc_types::{
    Ballot, Digest, FinalMark, Identity, Position, Reach, Standing, VolumeId, WriteIndex,
};

/// A value with one binary form.
pub trait Codec: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Consumes one value, or returns `None` if `input` does not start with one.
    fn take(input: &mut &[u8]) -> Option<Self>;
}

/// Encodes a struct as its fields, in the order given.
#[macro_export]
macro_rules! codec {
    ($name:ident { $($field:tt),+ }) => {
        impl $crate::Codec for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::Codec::put(&self.$field, out);)+
            }

            #[allow(clippy::init_numbered_fields)]
            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::Codec::take(input)?),+ })
            }
        }
    };
}

codec!(Ballot { 0 });
codec!(WriteIndex { 0 });
codec!(Digest { 0 });
codec!(Identity { 0 });
codec!(VolumeId { 0 });
codec!(Position { ballot, index, hmac });
codec!(Reach { position, whole });
codec!(Standing { head, parent });
codec!(FinalMark { identity, standing });

impl<const N: usize> Codec for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let mut bytes = [0; N];
        input.try_copy_to_slice(&mut bytes).ok()?;
        Some(bytes)
    }
}

impl Codec for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        self.to_le_bytes().put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        input.try_get_u64_le().ok()
    }
}

impl Codec for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        input.try_get_u8().ok().filter(|byte| *byte <= 1).map(|byte| byte == 1)
    }
}

impl<T: Codec> Codec for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(if bool::take(input)? { Some(T::take(input)?) } else { None })
    }
}

impl<T: Codec> Codec for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        // Grows item by item, so a false count runs out of input and not out of memory.
        (0..u64::take(input)?).map(|_| T::take(input)).collect()
    }
}
