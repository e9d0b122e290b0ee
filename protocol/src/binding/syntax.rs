//! How Hydra's binding options write their values.

use std::fmt;
use std::str::FromStr;

use super::{BindTo, DeviceClass, ID_LIMIT, IdSet, Kind, Level, Location, Membind, Objects};

/// The message leaves naming the option and its value to the caller.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SyntaxError {
    #[error(
        "unknown kind of object '{0}'; use machine, socket, die, numa, l1cache to l5cache, core, hwthread, \
         or a device: gpu, gpu-subdev, ib, eth, hfi, hsn, pci:BUSID"
    )]
    Kind(String),
    #[error("'{0}' is not a count from 1 to 65535")]
    Count(String),
    #[error("'{0}' is not a list of CPUs, such as 0+2,1-3,4x2")]
    Cpus(String),
    #[error("'{0}' is not a list of memory nodes, such as 0,2-3")]
    Nodes(String),
    #[error("'{0}' is not a PCI bus id, such as 0000:3b:00.0")]
    BusId(String),
    #[error("the memory policies are none, firsttouch, nexttouch, bind:NODES and interleave:NODES")]
    Policy,
    #[error("binding to a device needs -map-by to be absent or of the same kind, and so does mapping by one")]
    MixedDevices,
}

const LEVELS: [(&str, Level); 8] = [
    ("machine", Level::Machine),
    ("socket", Level::Socket),
    ("package", Level::Socket),
    ("die", Level::Die),
    ("numa", Level::Numa),
    ("numanode", Level::Numa),
    ("core", Level::Core),
    ("hwthread", Level::Thread),
];

/// A name comes before any name that it starts with.
const DEVICES: [(&str, DeviceClass); 7] = [
    ("gpu-subdev", DeviceClass::GpuTile),
    ("gpu", DeviceClass::Gpu),
    ("ib", DeviceClass::InfiniBand),
    ("eth", DeviceClass::Ethernet),
    ("en", DeviceClass::Ethernet),
    ("hfi", DeviceClass::OmniPath),
    ("hsn", DeviceClass::Slingshot),
];

impl FromStr for BindTo {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let entry = |entry: &str| {
            let (cpus, repeat) = entry.split_once('x').unwrap_or((entry, "1"));
            let cpus = ids(&cpus.replace('+', ",")).ok_or_else(|| SyntaxError::Cpus(entry.to_owned()))?;
            Ok((cpus, count(repeat)?))
        };
        match (text, text.strip_prefix("user:")) {
            ("none", _) => Ok(BindTo::None),
            ("rr", _) => Ok(BindTo::RoundRobin),
            (_, Some(entries)) => entries.split(',').map(entry).collect::<Result<_, _>>().map(BindTo::User),
            _ => text.parse().map(BindTo::Objects),
        }
    }
}

impl FromStr for Objects {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        if let Some(id) = text.strip_prefix("pci:") {
            return Ok(Objects { kind: Kind::Pci(bus_id(id).ok_or_else(|| SyntaxError::BusId(id.into()))?), count: 1 });
        }
        let (name, number) = text.split_once(':').unwrap_or((text, "1"));
        let kind = level(name).map(Kind::Level).or_else(|| device(name));
        Ok(Objects { kind: kind.ok_or_else(|| SyntaxError::Kind(name.to_owned()))?, count: count(number)? })
    }
}

impl FromStr for Membind {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let (policy, list) = text.split_once(':').unwrap_or((text, ""));
        let nodes = || match list {
            "" => Ok(None),
            _ => ids(&list.replace('+', ",")).map(Some).ok_or_else(|| SyntaxError::Nodes(list.to_owned())),
        };
        match (policy, list) {
            ("none", "") => Ok(Membind::None),
            ("firsttouch", "") => Ok(Membind::FirstTouch),
            ("nexttouch", "") => Ok(Membind::NextTouch),
            ("bind", _) => nodes().map(Membind::Bind),
            ("interleave", _) => nodes().map(Membind::Interleave),
            _ => Err(SyntaxError::Policy),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Level(level) => level.fmt(f),
            Kind::Device(_, Some(name)) => f.write_str(name),
            Kind::Device(class, None) => f.write_str(name(&DEVICES, class)),
            Kind::Pci(id) => write!(f, "pci:{id}"),
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Level::Cache(depth) => write!(f, "l{depth}cache"),
            Level::InstructionCache(depth) => write!(f, "l{depth}icache"),
            level => f.write_str(name(&LEVELS, level)),
        }
    }
}

fn name<T: PartialEq>(table: &[(&'static str, T)], item: &T) -> &'static str {
    table.iter().find(|(_, own)| own == item).map_or("", |(name, _)| name)
}

fn level(name: &str) -> Option<Level> {
    match name.strip_suffix("cache").map(str::as_bytes) {
        Some([b'l', depth @ b'1'..=b'5'] | [b'l', depth @ b'1'..=b'5', b'd' | b'u']) => {
            Some(Level::Cache(depth - b'0'))
        }
        Some([b'l', depth @ b'1'..=b'3', b'i']) => Some(Level::InstructionCache(depth - b'0')),
        _ => LEVELS.iter().find(|(own, _)| *own == name).map(|&(_, level)| level),
    }
}

fn device(name: &str) -> Option<Kind> {
    let (id, class) = DEVICES.iter().find_map(|&(prefix, class)| Some((name.strip_prefix(prefix)?, class)))?;
    let valid = match class {
        DeviceClass::Gpu | DeviceClass::GpuTile => id.parse::<u32>().is_ok(),
        _ => id.contains(|letter: char| letter.is_ascii_digit()),
    };
    (valid || id.is_empty()).then(|| Kind::Device(class, valid.then(|| name.to_owned())))
}

fn bus_id(text: &str) -> Option<String> {
    let (slot, function) = text.split_once('.')?;
    let fields = slot.split(':').chain([function]).map(|field| u32::from_str_radix(field, 16).ok());
    match fields.collect::<Option<Vec<_>>>()?[..] {
        [bus, device, function] => Some(format!("0000:{bus:02x}:{device:02x}.{function:x}")),
        [domain, bus, device, function] => Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")),
        _ => None,
    }
}

fn count(text: &str) -> Result<u32, SyntaxError> {
    text.parse().ok().filter(|count| (1..ID_LIMIT).contains(count)).ok_or_else(|| SyntaxError::Count(text.to_owned()))
}

/// A list such as `0,2-3`, which is also how the kernel writes one.
pub fn ids(text: &str) -> Option<IdSet> {
    text.parse::<IdSet>().ok().filter(|set| set.last().is_some_and(|last| last.0 < ID_LIMIT))
}

/// As `--report-bindings` shows it.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |noun, set: &IdSet| format!("{noun}{} {set}", if set.len() == 1 { "" } else { "s" });
        if !self.is_bound {
            return write!(f, "is not bound, and may use {}", named("CPU", &self.cpus));
        }
        let (sockets, cores) = (named("socket", &self.sockets), named("core", &self.cores));
        write!(f, "is bound to {} ({sockets}, {cores})", named("CPU", &self.cpus))
    }
}
