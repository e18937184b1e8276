//! The built-in drivers before one is bound to a context: choosing one, and asking what it has.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};

use super::PoolError;
use crate::driver::{Context, Driver, DriverResult, Stream};
use crate::{DriverKind, Error, Memory, Options, process};

/// The context that an allocator serves.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    pub(crate) context: Context,
    pub(crate) device: u32,
    pub(crate) is_primary: bool,
}

/// A whole built-in driver, with all its devices.
pub(crate) trait Source: Sync {
    fn device_count(&self) -> DriverResult<u32>;
    fn current_context(&self) -> DriverResult<Option<Context>>;
    /// The context of a stream that is not a default stream.
    fn stream_context(&self, stream: Stream) -> DriverResult<Context>;
    fn primary_home(&self, device: u32) -> DriverResult<Home>;
    fn home_of(&self, context: Context) -> DriverResult<Home>;
    fn info(&self) -> DriverResult<DriverInfo>;
    fn driver(&'static self, home: Home) -> Box<dyn Driver>;
}

/// Fails in the child of a process that had used a built-in driver. It comes before every lock
/// and lazy value that goes with those drivers, so a child never meets one that is half made.
#[inline]
pub(super) fn refuse_after_fork() -> Result<(), Error> {
    const UNUSED: u64 = u64::MAX;
    static USER: AtomicU64 = AtomicU64::new(UNUSED);
    let generation = process::generation();
    match USER.load(Ordering::Acquire) {
        UNUSED => {
            process::watch_forks();
            USER.store(generation, Ordering::SeqCst);
        }
        user if user != generation => return Err(Error::Forked),
        _ => {}
    }
    Ok(())
}

pub(super) fn open(kind: DriverKind) -> Result<&'static dyn Source, PoolError> {
    refuse_after_fork()?;
    match kind {
        #[cfg(feature = "cuda")]
        DriverKind::Cuda => match crate::cuda::Api::get() {
            Ok(api) => Ok(api),
            Err(reason) => Err(PoolError::NoDriver(reason.into())),
        },
        #[cfg(feature = "sim")]
        DriverKind::Sim => Ok(super::simulated::source()),
        #[cfg(not(all(feature = "cuda", feature = "sim")))]
        _ => Err(PoolError::NoDriver(alloc::format!(
            "driver={kind} needs millpond-core to be built with its feature \"{kind}\""
        ))),
    }
}

pub(super) fn device_home(source: &dyn Source, device: u32) -> Result<Home, PoolError> {
    let count = source.device_count()?;
    if device >= count {
        return Err(PoolError::NoSuchDevice { device, count });
    }
    Ok(source.primary_home(device)?)
}

/// The named device's primary context, else the current context, else device 0's.
pub(super) fn chosen_home(source: &dyn Source, options: &Options) -> Result<Home, PoolError> {
    if options.device.is_none()
        && let Some(context) = source.current_context()?
    {
        let home = source.home_of(context)?;
        // Pinned memory serves every context, but dies with its own, which the program may destroy.
        let is_pinned = options.config.memory == Memory::Pinned;
        return Ok(if is_pinned { source.primary_home(home.device)? } else { home });
    }
    device_home(source, options.device.unwrap_or(0))
}

/// What a built-in driver has.
#[derive(Clone, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The newest CUDA version that it supports, as major and minor. The simulator has none.
    pub version: Option<(u32, u32)>,
    /// Whether it can fence a whole context without making the host wait (CUDA 12.5 and later).
    pub context_fence: bool,
    /// Its devices, by ordinal.
    pub devices: Vec<DeviceInfo>,
}

/// What one device has.
#[derive(Clone, PartialEq, Eq, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The size of its memory.
    pub total_bytes: u64,
    /// Major and minor. A simulated device has none.
    pub compute_capability: Option<(u32, u32)>,
    /// Whether it supports `policy=async`.
    pub async_policy: bool,
    /// Whether it supports `backing=expandable`.
    pub expandable_backing: bool,
}

impl DriverInfo {
    /// Loads the driver and asks it, without creating a context.
    pub fn query(kind: DriverKind) -> Result<Self, PoolError> {
        Ok(open(kind)?.info()?)
    }
}
