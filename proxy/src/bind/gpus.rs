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
        lists.chain(self.composite.then(|| (INTEL_NOTATION.into(), "COMPOSITE".into()))).collect()
    }
}

/// Which of the node's GPUs its lists show, in their order. `None` without a list, or if it names GPUs by UUID.
pub fn visible(topology: &Topology, variable: &impl Fn(&str) -> Option<OsString>) -> Option<Vec<usize>> {
    let indices = |name| entries(variable(name)?).iter().map(|entry| entry.parse().ok()).collect::<Option<Vec<_>>>();
    match topology.gpus()?.0 {
        Vendor::Nvidia => indices(NVIDIA),
        Vendor::Intel => indices(INTEL),
        Vendor::Amd => match (indices(AMD), indices(AMD_RUNTIME)) {
            (Some(inner), Some(outer)) => inner.into_iter().map(|index| outer.get(index).copied()).collect(),
            (inner, outer) => inner.or(outer),
        },
    }
}

fn entries(list: OsString) -> Vec<String> {
    let list = list.to_string_lossy();
    let entries = list.split(',').map(str::trim).filter(|entry| !matches!(*entry, "" | "-1" | "NoDevFiles"));
    entries.map(str::to_owned).collect()
}
