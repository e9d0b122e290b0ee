//! The binding options, checked here for syntax. Each proxy applies them to its own hardware.

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::{self, Gpus, Membind};
use rankrun_protocol::spec::Segment;

use super::hydra::HostMapping;
use super::intel;
use super::placement::Placed;
use crate::options::table::Key;
use crate::options::{Error, Request};

/// `segment` has the variables of the first ranks.
pub fn request(request: &Request, placed: &Placed, segment: &Segment) -> Result<binding::Request, Error> {
    let options = &request.options;
    let devices = options.parse(Key::Gpus, gpu_count)?.flatten().map(Gpus::Devices);
    let tiles = options.parse(Key::GpuTiles, gpu_count)?.flatten().map(Gpus::Tiles);
    let is_local_only = |text: &str| Ok::<_, Error>(text == "local_only");
    let local_only = request.parameters.parse(&["hwloc_base_mem_alloc_policy"], is_local_only)? == Some(true);
    let default_membind = if local_only { Membind::Bind(None) } else { Membind::None };
    let mut binding = binding::Request {
        bind_to: placed.binding.clone(),
        map_by: None,
        membind: options.parse(Key::Membind, str::parse)?.unwrap_or(default_membind),
        report: options.flag(Key::ReportBindings)? || options.flag(Key::DisplayMap)?,
        report_as_hydra: false,
        gpus: tiles.or(devices),
    };
    if placed.binding.is_none() {
        binding.report_as_hydra = request.dialect() == Dialect::Hydra && options.flag(Key::ReportBindings)?;
        binding.bind_to = options.parse(Key::BindTo, str::parse)?;
        if HostMapping::of(request)? == HostMapping::Absent {
            binding.map_by = options.parse(Key::MapBy, str::parse)?;
        }
    }
    if binding.map_by.is_none() && options.get(Key::BindTo).is_none() && placed.binding.is_none() {
        binding.bind_to = intel::pinning(request, segment)?;
    }
    let of_hosts = placed.nodes.iter().filter_map(|node| node.binding.as_deref());
    for own in of_hosts.map(Some).chain([None]) {
        binding.on_host(own).check().map_err(|error| Error::Impossible(error.to_string()))?;
    }
    Ok(binding)
}

fn gpu_count(text: &str) -> Result<Option<u32>, &'static str> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    text.parse::<u16>().map(|count| Some(count.into())).map_err(|_| "a count or AUTO is needed")
}
