//! What the user asked for, checked for syntax. Whether a node has such hardware shows only there.

use std::fmt;
use std::str::FromStr;

use rankrun_pmi::{Index, RangeSet};
use serde::{Deserialize, Serialize};

/// Above any CPU or memory node number that Linux has.
pub const ID_LIMIT: u32 = 65_536;

/// The operating system's number for a CPU or a memory node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

pub type IdSet = RangeSet<Id>;

impl Index for Id {
    fn from_index(index: u32) -> Self {
        Id(index)
    }

    fn index(self) -> u32 {
        self.0
    }
}

/// The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// `-bind-to`. Without it, ranks are bound to what they are mapped by.
    pub bind_to: Option<BindTo>,
    /// `-map-by`.
    pub map_by: Option<Objects>,
    /// `-membind`.
    pub membind: Membind,
    /// `-report-bindings`.
    pub report: bool,
    /// `-gpus-per-proc` or `-gpu-subdevs-per-proc`, unless it is `AUTO`.
    pub gpus: Option<Gpus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BindTo {
    None,
    RoundRobin,
    /// CPUs, each with the number of consecutive local ranks that get them.
    User(Vec<(IdSet, u32)>),
    Objects(Objects),
}

/// `count` consecutive objects of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub kind: Kind,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Level(Level),
    /// All devices of a class, or the one with this name, such as `ib0`.
    Device(DeviceClass, Option<String>),
    /// A bus id, in the full form `0000:3b:00.0`.
    Pci(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    Machine,
    Socket,
    Die,
    Numa,
    Cache(u8),
    InstructionCache(u8),
    Core,
    Thread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceClass {
    Gpu,
    GpuTile,
    InfiniBand,
    Ethernet,
    OmniPath,
    Slingshot,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membind {
    #[default]
    None,
    FirstTouch,
    NextTouch,
    /// Without a list, the memory nodes near the rank's CPUs.
    Bind(Option<IdSet>),
    Interleave(Option<IdSet>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gpus {
    Devices(u32),
    Tiles(u32),
}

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

impl Request {
    /// Checks that the options fit together.
    pub fn check(&self) -> Result<(), SyntaxError> {
        let (Some(BindTo::Objects(bind)), Some(map)) = (&self.bind_to, &self.map_by) else { return Ok(()) };
        match (&bind.kind, &map.kind) {
            (Kind::Level(_), Kind::Level(_)) => Ok(()),
            (Kind::Device(bind, _), Kind::Device(map, _)) if bind == map => Ok(()),
            (bind, map) if bind == map => Ok(()),
            _ => Err(SyntaxError::MixedDevices),
        }
    }

    /// The request on a host whose line in the host file may have `binding=`.
    pub fn on_host(&self, binding: Option<&str>) -> Result<Request, SyntaxError> {
        let bind_to = binding.map(str::parse).transpose()?.or_else(|| self.bind_to.clone());
        let request = Request { bind_to, ..self.clone() };
        request.check().map(|()| request)
    }
}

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
        fn name<T: PartialEq>(table: &[(&'static str, T)], item: &T) -> &'static str {
            table.iter().find(|(_, own)| own == item).map_or("", |(name, _)| name)
        }
        match self {
            Kind::Level(Level::Cache(depth)) => write!(f, "l{depth}cache"),
            Kind::Level(Level::InstructionCache(depth)) => write!(f, "l{depth}icache"),
            Kind::Level(level) => f.write_str(name(&LEVELS, level)),
            Kind::Device(_, Some(name)) => f.write_str(name),
            Kind::Device(class, None) => f.write_str(name(&DEVICES, class)),
            Kind::Pci(id) => write!(f, "pci:{id}"),
        }
    }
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
