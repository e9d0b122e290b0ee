//! Sharing out the GPUs that this node shows the job, through each maker's variable.

use std::ffi::OsString;

use rankrun_protocol::binding::Gpus;

use super::Error;
use super::topology::{Topology, Vendor};

const NVIDIA: &str = "CUDA_VISIBLE_DEVICES";
const AMD: &str = "HIP_VISIBLE_DEVICES";
/// AMD's lower layer. The numbers in [`AMD`] count within it.
const AMD_RUNTIME: &str = "ROCR_VISIBLE_DEVICES";
const INTEL: &str = "ZE_AFFINITY_MASK";
const INTEL_NOTATION: &str = "ZE_FLAT_DEVICE_HIERARCHY";

pub struct Shares {
    each: usize,
    /// Variables with the entries that they may hold. Where nothing shows any GPU, there is no list to keep within.
    lists: Vec<(&'static str, Option<Vec<String>>)>,
    /// Our Intel entries are `device` or `device.tile`, which is not the driver's default way to count.
    composite: bool,
}

impl Shares {
    pub fn new(each: Gpus, topology: &Topology, variable: &impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let listed = |name| variable(name).map(entries);
        let numbers = |count: usize| (0..count).map(|index| index.to_string()).collect::<Vec<_>>();
        let found = topology.gpus();
        let composite = variable(INTEL_NOTATION).is_none();

        let each = match each {
            Gpus::Devices(each) => each as usize,
            Gpus::Tiles(each) => {
                let gpus = found.filter(|(vendor, _)| *vendor == Vendor::Intel).map(|(_, gpus)| gpus);
                let devices = listed(INTEL).or(gpus.as_ref().map(|gpus| numbers(gpus.len()))).ok_or(Error::NoTiles)?;
                let tiles = devices.into_iter().flat_map(|entry| {
                    match entry.parse::<usize>().ok().and_then(|index| Some(gpus.as_ref()?.get(index)?.tiles)) {
                        Some(count @ 2..) => (0..count).map(|tile| format!("{entry}.{tile}")).collect(),
                        _ => vec![entry],
                    }
                });
                return Ok(Shares { each: each as usize, lists: vec![(INTEL, Some(tiles.collect()))], composite });
            }
        };

        let amd = listed(AMD).or(listed(AMD_RUNTIME).map(|list| numbers(list.len())));
        let mut lists = vec![(NVIDIA, listed(NVIDIA)), (AMD, amd), (INTEL, listed(INTEL))];
        lists.retain(|(_, list)| list.is_some());
        if !lists.is_empty() {
            return Ok(Shares { each, lists, composite: false });
        }
        let name = match found {
            Some((Vendor::Amd, _)) => AMD,
            Some((Vendor::Intel, _)) => INTEL,
            Some((Vendor::Nvidia, _)) | None => NVIDIA,
        };
        let list = found.map(|(_, gpus)| numbers(gpus.len()));
        Ok(Shares { each, lists: vec![(name, list)], composite: composite && name == INTEL })
    }

    pub fn of(&self, local: usize) -> Vec<(OsString, OsString)> {
        let share = |list: &Option<Vec<String>>| {
            let entry = |index: usize| list.as_ref().map_or(Some(index.to_string()), |list| list.get(index).cloned());
            let entries: Vec<_> = (local * self.each..(local + 1) * self.each).map_while(entry).collect();
            if entries.is_empty() { "-1".to_owned() } else { entries.join(",") }
        };
        let lists = self.lists.iter().map(|(name, list)| (name.into(), share(list).into()));
        let mut variables: Vec<_> = lists.collect();
        if self.composite {
            variables.push((INTEL_NOTATION.into(), "COMPOSITE".into()));
        }
        variables
    }
}

/// Which of the node's GPUs its lists show, in their order. `None` without a list, or if it names GPUs by UUID.
pub fn visible(topology: &Topology, variable: &impl Fn(&str) -> Option<OsString>) -> Option<Vec<usize>> {
    let listed = |name| indices(variable(name)?);
    let (outermost, shown) = match topology.gpus()?.0 {
        Vendor::Nvidia => (NVIDIA, listed(NVIDIA)?),
        Vendor::Intel => (INTEL, listed(INTEL)?),
        Vendor::Amd => match (listed(AMD), listed(AMD_RUNTIME)) {
            (Some(inner), Some(outer)) => (AMD_RUNTIME, select(&outer, &inner)?),
            (inner, outer) => (AMD_RUNTIME, inner.or(outer)?),
        },
    };
    match renumbered_by_slurm(outermost, |name| std::env::var_os(name)) {
        Some(real) => select(&real, &shown),
        None => Some(shown),
    }
}

/// With `ConstrainDevices`, Slurm hides the other GPUs and numbers the job's from 0 in `list`. This returns their
/// numbers on the node. `own` must be this process's environment, since a rank's may have been changed.
fn renumbered_by_slurm(list: &str, own: impl Fn(&str) -> Option<OsString>) -> Option<Vec<usize>> {
    let real = indices(own("SLURM_STEP_GPUS").or_else(|| own("SLURM_JOB_GPUS"))?)?;
    indices(own(list)?)?.into_iter().eq(0..real.len()).then_some(real)
}

fn select(list: &[usize], positions: &[usize]) -> Option<Vec<usize>> {
    positions.iter().map(|&position| list.get(position).copied()).collect()
}

fn indices(list: OsString) -> Option<Vec<usize>> {
    entries(list).iter().map(|entry| entry.parse().ok()).collect()
}

fn entries(list: OsString) -> Vec<String> {
    let list = list.to_string_lossy();
    let entries = list.split(',').map(str::trim).filter(|entry| !matches!(*entry, "" | "-1" | "NoDevFiles"));
    entries.map(str::to_owned).collect()
}
