//! The binding options, checked here for syntax. Each proxy applies them to its own hardware.

use rankrun_protocol::binding;
use rankrun_protocol::binding::Gpus;

use super::hosts::HostMapping;
use crate::options::table::Key;
use crate::options::{Error, Request};

pub fn request(request: &Request) -> Result<binding::Request, Error> {
    let options = &request.options;
    let devices = options.parse(Key::Gpus, gpu_count)?.flatten().map(Gpus::Devices);
    let tiles = options.parse(Key::GpuTiles, gpu_count)?.flatten().map(Gpus::Tiles);
    let binding = binding::Request {
        bind_to: options.parse(Key::BindTo, str::parse)?,
        map_by: match HostMapping::of(request)? {
            HostMapping::Absent => options.parse(Key::MapBy, str::parse)?,
            _ => None,
        },
        membind: options.parse(Key::Membind, str::parse)?.unwrap_or_default(),
        report: options.flag(Key::ReportBindings)?,
        gpus: tiles.or(devices),
    };
    binding.check().map_err(|error| Error::Impossible(error.to_string()))?;
    Ok(binding)
}

fn gpu_count(text: &str) -> Result<Option<u32>, &'static str> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    text.parse::<u16>().map(|count| Some(count.into())).map_err(|_| "a count or AUTO is needed")
}
