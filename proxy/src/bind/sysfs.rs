//! This machine's topology, as the kernel tells it. What a container hides is simply absent.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use rankrun_protocol::binding::{Id, IdSet, Level, ids};

use super::Error;
use super::topology::{PciDevice, Topology};
use crate::sys::proc::Status;

/// The CPUs and memory nodes that we were given. A kernel without cpusets names no nodes.
pub fn inherited() -> Result<(IdSet, Option<IdSet>), Error> {
    let status = Status::own().ok_or(Error::NoMask)?;
    let field = |name| ids(status.field(name)?);
    Ok((field("Cpus_allowed_list").ok_or(Error::NoMask)?, field("Mems_allowed_list")))
}

/// Reads what concerns the CPUs in `mask`, and the devices only if they are wanted.
pub fn read(sys: &Path, mask: &IdSet, devices: bool) -> Topology {
    let folder = sys.join("devices/system/cpu");
    let online = list(&folder.join("online")).unwrap_or_else(|| mask.clone());
    let mut sets = Vec::new();
    // A CPU's file lists its siblings, whose own files then need not be read.
    let mut covered: HashMap<String, IdSet> = HashMap::new();
    for cpu in online.intersection(mask).iter() {
        let own = folder.join(format!("cpu{}", cpu.0));
        let mut take = |file: String, level: &dyn Fn() -> Option<Level>| {
            let path = own.join(&file);
            let covered = covered.entry(file).or_default();
            if !covered.contains(cpu) {
                let set = list(&path)?;
                covered.merge(&set);
                sets.push((level(), set));
            }
            Some(())
        };
        for (file, level) in
            [("core_siblings", Level::Socket), ("die_cpus", Level::Die), ("thread_siblings", Level::Core)]
        {
            take(format!("topology/{file}_list"), &|| Some(level));
        }
        for cache in (0..).map(|index| format!("cache/index{index}")) {
            if take(format!("{cache}/shared_cpu_list"), &|| cache_level(&own.join(&cache))).is_none() {
                break;
            }
        }
    }
    let nodes = entries(&sys.join("devices/system/node")).into_iter().filter_map(|(name, path)| {
        Some((Id(name.strip_prefix("node")?.parse().ok()?), list(&path.join("cpulist")).unwrap_or_default()))
    });
    let mut topology = Topology::new(online, sets, nodes.collect());
    if devices {
        read_devices(sys, &mut topology);
    }
    topology
}

fn cache_level(cache: &Path) -> Option<Level> {
    let depth = text(&cache.join("level"))?.parse().ok()?;
    Some(if text(&cache.join("type"))? == "Instruction" { Level::InstructionCache(depth) } else { Level::Cache(depth) })
}

fn read_devices(sys: &Path, topology: &mut Topology) {
    let near = |device: &Path| {
        let nearest = device.ancestors().find_map(|parent| list(&parent.join("local_cpulist")));
        nearest.unwrap_or_else(|| topology.cpus.clone())
    };
    let hex = |path: PathBuf| u32::from_str_radix(text(&path)?.strip_prefix("0x")?, 16).ok();
    let pci = entries(&sys.join("bus/pci/devices")).into_iter().filter_map(|(bus_id, path)| {
        let (class, vendor) = ((hex(path.join("class"))? >> 8) as u16, hex(path.join("vendor"))? as u16);
        Some(PciDevice { bus_id, class, vendor, tiles: tiles(&path), cpus: near(&path) })
    });
    let adapters = ["class/net", "class/infiniband"].into_iter().flat_map(|class| entries(&sys.join(class)));
    let mut adapters: Vec<_> =
        adapters.filter_map(|(name, path)| Some((path.join("device").canonicalize().ok()?, name))).collect();
    adapters.sort();
    (topology.pci, topology.adapters) =
        (pci.collect(), adapters.into_iter().map(|(device, name)| (name, near(&device))).collect());
}

/// Intel's xe driver shows a GPU's tiles as `tileN`, and i915 as `drm/cardM/gt/gtN`.
fn tiles(device: &Path) -> usize {
    let count = |folder: &Path, prefix| entries(folder).iter().filter(|(name, _)| name.starts_with(prefix)).count();
    let cards = entries(&device.join("drm"));
    let xe = if cards.is_empty() { 0 } else { count(device, "tile") };
    cards.iter().map(|(_, card)| count(&card.join("gt"), "gt")).fold(xe.max(1), usize::max)
}

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> = entries.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    entries.sort();
    entries
}

fn text(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn list(path: &Path) -> Option<IdSet> {
    ids(&text(path)?)
}
