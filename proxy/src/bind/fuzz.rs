//! Fuzz targets for binding options and descriptions of machines.

use std::error::Error;
use std::ffi::OsString;

use rankrun_fuzz::run;
use rankrun_protocol::binding::{Gpus, Request};

use super::{Binding, assign};

/// `options` are the values of `-bind-to`, `-map-by` and `-membind`.
fn bind(options: &str, variable: &str, machine: impl Into<OsString>) -> Result<Vec<Binding>, Box<dyn Error>> {
    let mut words = options.split(' ');
    let request = Request {
        bind_to: words.next().map(str::parse).transpose()?,
        map_by: words.next().map(str::parse).transpose()?,
        membind: words.next().map(str::parse).transpose()?.unwrap_or_default(),
        report: true,
        report_as_hydra: true,
        gpus: options.contains("gpu").then_some(Gpus::Devices(1)),
    };
    request.check()?;
    Ok(assign(&request, &[(variable.into(), machine.into())], 3)?)
}

#[test]
fn options() {
    let samples = [
        "core:2 socket bind:0+1",
        "hwthread l2cache:2 interleave",
        "user:0+2,1-3,4x2 numa firsttouch",
        "rr",
        "gpu-subdev1 gpu-subdev",
        "pci:0000:3b:00.0",
        "ib0:2",
    ];
    run(samples, |input| bind(&input.text(), "HWLOC_SYNTHETIC", "package:2 [numa] l2:2 core:2 pu:2"));
}

#[test]
fn synthetic_machines() {
    let samples = [
        "package:2 [numa(memory=1GB)] l3:1 core:2 pu:2",
        "2 2 2",
        "node:2 core:2 pu:2(indexes=core:node)",
        "group:2 core:1 pu:2(indexes=2*2:1*2)",
        "core:2 pu:2(indexes=0,2,1,3)",
    ];
    run(samples, |input| bind("core numa bind", "HWLOC_SYNTHETIC", input.text()));
}

#[test]
fn xml_machines() {
    let sample = r#"<topology>
<object type="Machine" cpuset="0xf...f,,0xf" allowed_cpuset="0x7">
<object type="Package" cpuset="0x3"><object type="NUMANode" os_index="0" cpuset="0x3"/>
<object type="L2Cache" depth="2" cache_type="0" cpuset="0x3"/>
<object type="Core" cpuset="0x3"><object type="PU" os_index="0"/><object type="PU" os_index="1"/></object>
<object type="PCIDev" pci_busid="0000:3b:00.0" pci_type="0380 [8086:0bd5]"><object type="OSDev" name="ze0.1"/></object>
</object>
<object type="Core" cpuset="0xc"><object type="PU" os_index="2"/><object type="PU" os_index="3"/></object>
</object>
</topology>"#;
    run([sample], |input| ["core socket bind", "gpu"].map(|options| bind(options, "HWLOC_XMLFILE", input.path)));
}
