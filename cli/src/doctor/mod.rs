//! `millpond doctor`: what this machine offers, which options are in force, and whether they work.

mod checks;

use anyhow::{Context, Result};
use millpond_core::{Bytes, DeviceInfo, DriverInfo, DriverKind, Options, Pool, PoolError};

pub struct Findings {
    pub text: String,
    pub is_healthy: bool,
}

/// `overrides` are laid over the options of the default allocators.
pub fn examine(overrides: &str) -> Result<Findings> {
    let mut options = Pool::default_options()?.with_text(overrides).context("--options")?;
    let mut findings = Findings { text: String::new(), is_healthy: true };
    findings.field("Millpond", env!("CARGO_PKG_VERSION"));
    let variable = std::env::var("MILLPOND_OPTIONS");
    findings.field("MILLPOND_OPTIONS", variable.as_deref().unwrap_or("not set"));
    findings.field("Options in force", &options.to_string());

    let info = match DriverInfo::query(options.driver_kind()) {
        Err(PoolError::NoDriver(reason)) => {
            findings.field("CUDA driver", &format!("none usable: {reason}"));
            if options.value("driver").is_some() {
                findings.is_healthy = false;
                return Ok(findings);
            }
            findings.field("", "Replays use the simulator; programs need driver=sim to do so.");
            options = options.driver(DriverKind::Sim);
            DriverInfo::query(DriverKind::Sim)?
        }
        other => {
            let info = other?;
            findings.describe(&info);
            info
        }
    };
    findings.self_test(&options, &info)?;
    Ok(findings)
}

impl Findings {
    fn field(&mut self, label: &str, value: &str) {
        self.text += &format!("{label:<22}{value}\n");
    }

    fn ability(&mut self, label: &str, is_present: bool, otherwise: &str) {
        self.field(label, if is_present { "yes" } else { otherwise });
    }

    fn describe(&mut self, info: &DriverInfo) {
        match info.version {
            Some((major, minor)) => self.field("CUDA driver", &format!("CUDA {major}.{minor}")),
            None => self.field("Driver", "the simulator"),
        }
        let otherwise = "no: before CUDA 12.5 the host waits instead";
        self.ability("  context fence", info.context_fence, otherwise);
        for (ordinal, device) in info.devices.iter().enumerate() {
            self.field(&format!("Device {ordinal}"), &outline(device));
            self.ability("  backing=expandable", device.expandable_backing, "no");
            self.ability("  policy=async", device.async_policy, "no");
        }
    }

    fn self_test(&mut self, options: &Options, info: &DriverInfo) -> Result<()> {
        // Only one device is tested, since a context takes memory from whoever is using the card.
        let ordinal: u32 = options.value("device").map_or(Ok(0), |text| text.parse())?;
        let count = info.devices.len();
        let device = info.devices.get(ordinal as usize).with_context(|| {
            format!("there is no device {ordinal}: the driver has {count}, numbered from 0")
        })?;
        self.text += &match options.driver_kind() {
            DriverKind::Sim => "\nSelf-test on the simulator\n".to_owned(),
            _ => format!("\nSelf-test on device {ordinal}\n"),
        };
        for (name, result) in checks::run_all(options, ordinal, device) {
            self.is_healthy &= result.is_ok();
            self.text += &match result {
                Ok(()) => format!("  ok      {name}\n"),
                Err(error) => format!("  FAILED  {name}: {error:#}\n"),
            };
        }
        Ok(())
    }
}

fn outline(device: &DeviceInfo) -> String {
    let capability = device.compute_capability.map(|(major, minor)| format!(", sm_{major}{minor}"));
    format!("{}, {}{}", device.name, Bytes(device.total_bytes), capability.unwrap_or_default())
}
