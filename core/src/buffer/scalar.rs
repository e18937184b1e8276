//! [`Scalar`]: a vector that always has one element.

use core::{fmt, slice};

use super::{Place, Pod, StreamOwner, Vector, View, ViewMut};
use crate::{Error, Pool, Stream};

/// One value of type `T` in memory `M`, on a stream that `S` keeps alive.
pub struct Scalar<T, M, S = Stream>(pub(super) Vector<T, M, S>);

impl<T: Pod, M: Place, S: StreamOwner> Scalar<T, M, S> {
    /// Allocates it on the stream, holding whatever was in the memory before.
    pub fn new(pool: &Pool, stream: &S) -> Result<Self, Error> {
        Vector::new(pool, 1, stream).map(Self)
    }

    /// Allocates it with a value.
    pub fn from_host(pool: &Pool, value: T, stream: &S) -> Result<Self, Error> {
        Vector::from_host(pool, &[value], stream).map(Self)
    }

    /// Waits for the last write, and returns the value.
    pub fn get(&self) -> Result<T, Error> {
        let mut value = T::zeroed();
        self.0.copy_to_host(slice::from_mut(&mut value)).map(|()| value)
    }

    /// Sets the value, after the earlier uses.
    pub fn set(&mut self, value: T) -> Result<(), Error> {
        self.0.copy_from_host(&[value])
    }

    /// See [`Vector::address`].
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// See [`Vector::pool`].
    pub fn pool(&self) -> &Pool {
        self.0.pool()
    }

    /// See [`Vector::stream`].
    pub fn stream(&self) -> &S {
        self.0.stream()
    }

    /// See [`Vector::set_stream`].
    pub fn set_stream(&mut self, stream: &S) -> Result<(), Error> {
        self.0.set_stream(stream)
    }

    /// See [`Vector::try_clone`].
    pub fn try_clone(&self) -> Result<Self, Error> {
        self.0.try_clone().map(Self)
    }

    /// The value as a range of one, for reading.
    pub fn view(&self) -> View<'_, T, M, S> {
        self.0.view()
    }

    /// The value as a range of one, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T, M, S> {
        self.0.view_mut()
    }
}

impl<'a, T: Pod, M: Place, S: StreamOwner> From<&'a Scalar<T, M, S>> for View<'a, T, M, S> {
    fn from(scalar: &'a Scalar<T, M, S>) -> Self {
        scalar.view()
    }
}

impl<T, M, S> fmt::Debug for Scalar<T, M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
