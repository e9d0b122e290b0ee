//! A machine as sets of CPUs, whichever source described it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rankrun_protocol::binding::{DeviceClass, Id, IdSet, Kind, Level, Location};

#[derive(Debug, Default)]
pub struct Topology {
    /// The CPUs that may be used.
    pub cpus: IdSet,
    /// One more than the machine's highest CPU number.
    pub width: u32,
    /// The memory nodes that may be used, each with the CPUs near it.
    pub memory: Vec<(Id, IdSet)>,
    /// In bus order.
    pub pci: Vec<PciDevice>,
    /// The GPUs that the job is shown, by their places among [`Self::gpus`]. `None` is all of them.
    pub visible_gpus: Option<Vec<usize>>,
    /// Network devices by name, in bus order, each with the CPUs near it.
    pub adapters: Vec<(String, IdSet)>,
    /// Each level's objects, in topology order.
    levels: BTreeMap<Level, Vec<IdSet>>,
}

#[derive(Debug)]
pub struct PciDevice {
    pub bus_id: String,
    /// Class and subclass.
    pub class: u16,
    pub vendor: u16,
    pub tiles: usize,
    pub cpus: IdSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Topology {
    /// A set without a level is a group that no option can name, but it still affects the order of the objects.
    pub fn new(cpus: IdSet, mut sets: Vec<(Option<Level>, IdSet)>, mut memory: Vec<(Id, IdSet)>) -> Topology {
        if memory.is_empty() {
            memory.push((Id(0), cpus.clone()));
        }
        sets.extend(memory.iter().map(|(_, near)| (Some(Level::Numa), near.clone())));
        sets.extend(cpus.iter().map(|cpu| (Some(Level::Thread), IdSet::one(cpu))));
        sets.push((Some(Level::Machine), cpus.clone()));
        let sets: BTreeSet<_> = sets.into_iter().filter(|(_, set)| !set.is_empty()).collect();

        // Topology order walks the tree of sets depth first, and takes siblings by their lowest CPU. So a CPU's
        // place is given by the lowest CPU of each set that holds it, from the largest set to the smallest.
        let mut paths: BTreeMap<Id, Vec<Option<Id>>> = BTreeMap::new();
        for (_, set) in sets.iter().map(|(_, set)| (Reverse(set.len()), set)).collect::<BTreeSet<_>>() {
            for cpu in set.iter() {
                paths.entry(cpu).or_default().push(set.first());
            }
        }
        let mut levels: BTreeMap<Level, Vec<IdSet>> = BTreeMap::new();
        for (level, set) in sets.into_iter().filter_map(|(level, set)| Some((level?, set))) {
            levels.entry(level).or_default().push(set);
        }
        for objects in levels.values_mut() {
            objects.sort_by_key(|set| set.first().map(|cpu| &paths[&cpu]));
        }
        Topology { width: cpus.last().map_or(0, |last| last.0 + 1), cpus, memory, levels, ..Topology::default() }
    }

    pub fn restrict(&mut self, cpus: &IdSet, nodes: Option<&IdSet>) {
        self.cpus = self.cpus.intersection(cpus);
        self.memory.retain(|(node, _)| nodes.is_none_or(|nodes| nodes.contains(*node)));
    }

    /// The usable CPUs of each object of a kind; for a device, those near it. Objects with none are left out.
    pub fn objects(&self, kind: &Kind) -> Vec<IdSet> {
        let all: Vec<&IdSet> = match kind {
            Kind::Level(level) => self.levels.get(level).into_iter().flatten().collect(),
            Kind::Pci(id) => self.pci.iter().filter(|device| device.bus_id == *id).map(|device| &device.cpus).collect(),
            Kind::Device(class, wanted) => {
                let devices = self.devices(*class).into_iter();
                devices
                    .filter(|(name, _)| wanted.as_ref().is_none_or(|own| own == name))
                    .map(|(_, cpus)| cpus)
                    .collect()
            }
        };
        all.into_iter().map(|set| set.intersection(&self.cpus)).filter(|set| !set.is_empty()).collect()
    }

    /// As [`Self::objects`]. Where the description has no cores or sockets, threads and the machine stand in for them.
    pub fn level(&self, level: Level) -> Vec<IdSet> {
        let level = match level {
            Level::Core if !self.levels.contains_key(&level) => Level::Thread,
            Level::Socket if !self.levels.contains_key(&level) => Level::Machine,
            _ => level,
        };
        self.objects(&Kind::Level(level))
    }

    /// Where a rank with this binding may run.
    pub fn locate(&self, binding: Option<&IdSet>) -> Location {
        let cpus = binding.unwrap_or(&self.cpus);
        let touched = |level| {
            let objects = (0..).map(Id).zip(self.level(level));
            objects.filter(|(_, object)| object.intersects(cpus)).map(|(index, _)| index).collect()
        };
        let (sockets, cores) = (touched(Level::Socket), touched(Level::Core));
        Location { is_bound: binding.is_some(), cpus: cpus.clone(), sockets, cores }
    }

    /// The GPUs of one maker, so that a processor's built-in graphics do not count beside real accelerators.
    pub fn gpus(&self) -> Option<(Vendor, Vec<&PciDevice>)> {
        const ACCELERATOR: u16 = 0x1200;
        const DISPLAY: u16 = 0x03;
        [(Vendor::Nvidia, 0x10de), (Vendor::Amd, 0x1002), (Vendor::Intel, 0x8086)].into_iter().find_map(
            |(vendor, id)| {
                let is_gpu = |class: u16| class >> 8 == DISPLAY || vendor == Vendor::Amd && class == ACCELERATOR;
                let gpus: Vec<_> =
                    self.pci.iter().filter(|device| device.vendor == id && is_gpu(device.class)).collect();
                (!gpus.is_empty()).then_some((vendor, gpus))
            },
        )
    }

    fn devices(&self, class: DeviceClass) -> Vec<(String, &IdSet)> {
        let gpus = |prefix: &str, copies: fn(&PciDevice) -> usize| {
            let mut gpus = self.gpus().map(|(_, gpus)| gpus).unwrap_or_default();
            if let Some(visible) = &self.visible_gpus {
                gpus = visible.iter().filter_map(|&index| gpus.get(index).copied()).collect();
            }
            let each = gpus.into_iter().flat_map(|gpu| std::iter::repeat_n(&gpu.cpus, copies(gpu)));
            each.enumerate().map(|(index, cpus)| (format!("{prefix}{index}"), cpus)).collect()
        };
        let named = |prefixes: &[&str]| {
            let adapters = self.adapters.iter().filter(|(name, _)| prefixes.iter().any(|own| name.starts_with(own)));
            adapters.map(|(name, cpus)| (name.clone(), cpus)).collect()
        };
        match class {
            DeviceClass::Gpu => gpus("gpu", |_| 1),
            DeviceClass::GpuTile => gpus("gpu-subdev", |gpu| gpu.tiles),
            DeviceClass::InfiniBand => named(&["ib"]),
            DeviceClass::Ethernet => named(&["en", "eth"]),
            DeviceClass::OmniPath => named(&["hfi"]),
            DeviceClass::Slingshot => named(&["hsn"]),
        }
    }
}

pub fn union<'a>(sets: impl IntoIterator<Item = &'a IdSet>) -> IdSet {
    let mut all = IdSet::default();
    for set in sets {
        all.merge(set);
    }
    all
}
