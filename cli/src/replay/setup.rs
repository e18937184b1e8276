//! Chooses between the GPU and the simulator.

use anyhow::{Context, Result, ensure};
use millpond_core::{DriverInfo, DriverKind, Options, Pool, PoolError};

pub struct Setup {
    pub options: Options,
    pub place: Place,
}

pub enum Place {
    Gpu {
        device: u32,
        name: String,
    },
    Simulator {
        /// How many rows its GPU runs behind the host.
        lag: u64,
        /// Whether a GPU was looked for.
        no_gpu: bool,
    },
}

impl Setup {
    pub fn choose(options: &str, lag: Option<u64>) -> Result<Self> {
        let options: Options = options.parse().context("--options")?;
        let demands_simulator = options.driver_kind() == DriverKind::Sim;
        let demands_gpu = !demands_simulator && options.value("driver").is_some();
        ensure!(
            !demands_gpu || lag.unwrap_or(0) == 0,
            "--lag holds back the simulated GPU, and cannot be used with driver=cuda"
        );

        let mut no_gpu = false;
        if demands_gpu || (!demands_simulator && lag.is_none()) {
            match find_gpu(&options) {
                Err(PoolError::NoDriver(_)) if !demands_gpu => no_gpu = true,
                other => {
                    let place =
                        other.context("cannot replay on the GPU (driver=sim needs none)")?;
                    return Ok(Self { options: options.driver(DriverKind::Cuda), place });
                }
            }
        }
        let place = Place::Simulator { lag: lag.unwrap_or(0), no_gpu };
        Ok(Self { options: options.driver(DriverKind::Sim), place })
    }
}

fn find_gpu(options: &Options) -> Result<Place, PoolError> {
    let devices = DriverInfo::query(DriverKind::Cuda)?.devices;
    let device = Pool::new(options)?.device();
    Ok(Place::Gpu { device, name: devices[device as usize].name.clone() })
}
