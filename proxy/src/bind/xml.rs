//! `HWLOC_XMLFILE`: a topology that `lstopo` saved, in the format of hwloc 1, 2 or 3.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use rankrun_protocol::binding::{ID_LIMIT, Id, IdSet, Level};
use roxmltree::{Document, Node, ParsingOptions};

use super::topology::{PciDevice, Topology};

const SIZE_LIMIT: u64 = 64 << 20;

pub fn read_file(path: &Path) -> Result<Topology, String> {
    let mut text = String::new();
    let size = File::open(path).and_then(|file| file.take(SIZE_LIMIT).read_to_string(&mut text));
    match size {
        Ok(size) if size as u64 == SIZE_LIMIT => Err("the file is larger than 64 MB".to_owned()),
        Ok(_) => read(&text),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

pub fn read(text: &str) -> Result<Topology, String> {
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(text, options).map_err(|error| error.to_string())?;
    let of_type = |kind| objects(document.root()).filter(move |object| object.attribute("type") == Some(kind));

    let cpus: IdSet = of_type("PU").filter_map(os_index).collect();
    if cpus.is_empty() {
        return Err("the file names no CPU".to_owned());
    }
    let set = |object: Node, name| object.attribute(name).and_then(bitmap).map(|set| set.intersection(&cpus));
    let near = |device: Node| device.ancestors().find_map(|parent| set(parent, "cpuset")).unwrap_or(cpus.clone());

    let sets = objects(document.root()).filter_map(|object| Some((level(object), set(object, "cpuset")?)));
    let memory = of_type("NUMANode").filter_map(|node| Some((os_index(node)?, near(node))));
    let mut topology = Topology::new(cpus.clone(), sets.collect(), memory.collect());
    topology.pci = of_type("PCIDev").filter_map(|device| pci_device(device, near(device))).collect();
    topology.pci.sort_by(|one, other| one.bus_id.cmp(&other.bus_id));
    topology.adapters = of_type("OSDev").filter_map(|own| Some((own.attribute("name")?.into(), near(own)))).collect();
    if let Some(allowed) = objects(document.root()).next().and_then(|machine| set(machine, "allowed_cpuset")) {
        topology.restrict(&allowed, None);
    }
    Ok(topology)
}

fn objects<'a, 'text>(under: Node<'a, 'text>) -> impl Iterator<Item = Node<'a, 'text>> {
    under.descendants().filter(|node| node.has_tag_name("object"))
}

fn os_index(object: Node) -> Option<Id> {
    object.attribute("os_index")?.parse().ok().filter(|&index| index < ID_LIMIT).map(Id)
}

fn level(object: Node) -> Option<Level> {
    const INSTRUCTION: &str = "2";
    let depth = || object.attribute("depth")?.parse().ok();
    match object.attribute("type")? {
        "Package" | "Socket" => Some(Level::Socket),
        "Die" => Some(Level::Die),
        "Core" => Some(Level::Core),
        kind if !kind.ends_with("Cache") || kind == "MemCache" => None,
        _ if object.attribute("cache_type") == Some(INSTRUCTION) => depth().map(Level::InstructionCache),
        _ => depth().map(Level::Cache),
    }
}

/// `pci_type` reads `CLASS [VENDOR:DEVICE] ...`, and an Intel GPU's tiles are named `zeN.M`.
fn pci_device(device: Node, cpus: IdSet) -> Option<PciDevice> {
    let mut fields = device.attribute("pci_type")?.split([' ', '[', ':']).filter(|field| !field.is_empty());
    let mut hex = || u16::from_str_radix(fields.next()?, 16).ok();
    let names = objects(device).filter_map(|child| child.attribute("name"));
    let tiles = names.filter(|name| name.starts_with("ze") && name.contains('.')).count().max(1);
    Some(PciDevice { bus_id: device.attribute("pci_busid")?.to_owned(), class: hex()?, vendor: hex()?, tiles, cpus })
}

/// Words of 32 bits, the highest first. An empty word is zero, and `0xf...f` stands for all higher bits.
fn bitmap(text: &str) -> Option<IdSet> {
    let mut set = IdSet::default();
    for (base, word) in (0..ID_LIMIT).step_by(32).zip(text.rsplit(',')) {
        match word.trim_start_matches("0x") {
            "" => {}
            "f...f" => set.insert_range(base..ID_LIMIT),
            digits => {
                let bits = u32::from_str_radix(digits, 16).ok()?;
                for bit in (0..32).filter(|bit| bits >> bit & 1 == 1) {
                    set.insert(Id(base + bit));
                }
            }
        }
    }
    Some(set)
}
