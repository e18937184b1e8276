//! What can go wrong on the way to a pool.

use alloc::string::String;
use core::fmt;

use crate::driver::DriverError;
use crate::{Error, OptionsError};

/// Why a [`Pool`](crate::Pool) could not be made or found, or why its allocator then failed.
#[derive(Clone, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub enum PoolError {
    /// The options cannot be used.
    Options(OptionsError),
    /// There is no usable driver, for this reason.
    NoDriver(String),
    /// The driver has no device with this ordinal.
    #[non_exhaustive]
    NoSuchDevice {
        /// The ordinal that was asked for.
        device: u32,
        /// How many devices there are.
        count: u32,
    },
    /// The allocator failed.
    Allocator(Error),
}

impl From<Error> for PoolError {
    fn from(error: Error) -> Self {
        Self::Allocator(error)
    }
}

impl From<DriverError> for PoolError {
    fn from(error: DriverError) -> Self {
        Self::Allocator(error.into())
    }
}

impl From<OptionsError> for PoolError {
    fn from(error: OptionsError) -> Self {
        Self::Options(error)
    }
}

impl fmt::Display for PoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Options(error) => error.fmt(f),
            Self::NoDriver(reason) => f.write_str(reason),
            Self::NoSuchDevice { device, count } => {
                write!(f, "there is no device {device}: the driver has {count}, numbered from 0")
            }
            Self::Allocator(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for PoolError {}
