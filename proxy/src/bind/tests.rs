use std::fs;

use rankrun_protocol::binding::{Gpus, SyntaxError};

use super::*;

const EIGHT: &str = "package:2 [numa] core:2 pu:2";

fn request(options: &str) -> Result<Request, SyntaxError> {
    let mut request = Request::default();
    for (option, value) in options.split_whitespace().map(|word| word.split_once('=').unwrap()) {
        match option {
            "bind" => request.bind_to = Some(value.parse()?),
            "map" => request.map_by = Some(value.parse()?),
            "mem" => request.membind = value.parse()?,
            "gpus" => request.gpus = Some(Gpus::Devices(value.parse().unwrap())),
            _ => request.gpus = Some(Gpus::Tiles(value.parse().unwrap())),
        }
    }
    request.check().map(|()| request)
}

/// Each rank's binding, or the error.
fn bindings(env: &[(&str, &str)], options: &str, count: usize) -> String {
    let env: Vec<_> = env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let request = request(options).map_err(|error| error.to_string());
    match request.and_then(|request| assign(&request, &env, count).map_err(|error| error.to_string())) {
        Ok(all) => all.iter().map(|one| one.to_string().replace("CPUs ", "")).collect::<Vec<_>>().join(" | "),
        Err(error) => error.to_string(),
    }
}

fn on(machine: &str, options: &str, count: usize) -> String {
    bindings(&[("HWLOC_SYNTHETIC", machine)], options, count)
}

#[test]
fn ranks_take_groups_in_turn() {
    for (options, expected) in [
        ("bind=core", "0-1 | 2-3 | 4-5 | 6-7 | 0-1"),
        ("bind=socket", "0-3 | 4-7 | 0-3"),
        ("bind=core map=socket", "0-1 | 4-5 | 2-3 | 6-7"),
        ("bind=core map=core:2", "0-1 | 4-5 | 2-3 | 6-7"),
        ("bind=hwthread map=core", "0 | 2 | 4 | 6 | 1 | 3"),
        ("bind=socket map=core", "0-3 | 0-3 | 4-7 | 4-7"),
        ("bind=core:2 map=core", "0-3 | 2-5 | 4-7 | 0-1,6-7"),
        ("bind=core:3", "0-5 | 0-3,6-7 | 0-1,4-7 | 2-7"),
        ("bind=hwthread:3 map=socket", "0-2 | 4-6 | 0-1,3 | 4-5,7"),
        ("map=socket", "0-3 | 4-7"),
        ("bind=none map=socket", " | "),
        ("bind=rr", "0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 | 0"),
        ("bind=user:0+2,1-3,7,4x2", "0,2 | 1-3 | 7 | 4 | 4 | "),
        ("bind=socket mem=bind", "0-3; memory on 0 | 4-7; memory on 1"),
        ("bind=rr mem=bind:1", "0; memory on 1 | 1; memory on 1"),
        ("mem=interleave", "memory interleaved over 0-1"),
        ("mem=firsttouch", "local memory"),
    ] {
        assert_eq!(on(EIGHT, options, expected.split('|').count()), expected, "{options}");
    }
}

#[test]
fn mistakes_are_named() {
    let options = "bind=board,bind=core:0,bind=core:5,bind=l3cache,bind=user:0+9,bind=user:1-0,bind=user:0x0,\
                   bind=user:0-4000000000,bind=pci:1,bind=gpu map=core,bind=ib0,mem=bind:2,mem=near,tiles=1";
    let errors: Vec<_> = options.split(',').map(|options| format!("{options}: {}", on(EIGHT, options, 2))).collect();
    insta::assert_snapshot!(errors.join("\n"), @r"
    bind=board: unknown kind of object 'board'; use machine, socket, die, numa, l1cache to l5cache, core, hwthread, or a device: gpu, gpu-subdev, ib, eth, hfi, hsn, pci:BUSID
    bind=core:0: '0' is not a count from 1 to 65535
    bind=core:5: core:5 asks for more than the 4 that this job may use; lower the count
    bind=l3cache: found no l3cache among the CPUs that this job may use (0-7); bind to something else
    bind=user:0+9: cannot bind to CPU 9: this job may use only 0-7
    bind=user:1-0: '1-0' is not a list of CPUs, such as 0+2,1-3,4x2
    bind=user:0x0: '0' is not a count from 1 to 65535
    bind=user:0-4000000000: '0-4000000000' is not a list of CPUs, such as 0+2,1-3,4x2
    bind=pci:1: '1' is not a PCI bus id, such as 0000:3b:00.0
    bind=gpu map=core: binding to a device needs -map-by to be absent or of the same kind, and so does mapping by one
    bind=ib0: found no ib0 among the CPUs that this job may use (0-7); bind to something else
    mem=bind:2: cannot bind memory to node 2: this job may use only 0-1
    mem=near: the memory policies are none, firsttouch, nexttouch, bind:NODES and interleave:NODES
    tiles=1: -gpu-subdevs-per-proc counts the tiles of Intel GPUs, and there are none; use -gpus-per-proc
    ");
}

#[test]
fn synthetic_machines_are_read_as_hwloc_reads_them() {
    for (machine, options, expected) in [
        ("Socket:2 L3Cache:1(size=8MB) Core:2 PU:2", "bind=l3ucache", "0-3 | 4-7"),
        ("(memory=1GB) pack:2 [numa(memory=1GB)] [numa] core:2 pu:1", "bind=numa", "0-1 | 2-3 | 0-1"),
        ("pack:2 core:2 pu:2(indexes=4*2:1*4)", "bind=hwthread", "0 | 2 | 4 | 6 | 1"),
        ("pack:2 core:2 pu:2(indexes=core:pack)", "bind=core", "0,4 | 1,5 | 2,6"),
        ("pack:2 core:2 pu:2(indexes=pack:core)", "bind=core", "0,4 | 2,6 | 1,5"),
        ("core:2 pu:2(indexes=0,3,1,2)", "bind=hwthread", "0 | 3 | 1 | 2"),
        ("2 2 2 2", "bind=numa", "0-3 | 4-7 | 8-11"),
    ] {
        assert_eq!(on(machine, options, expected.split('|').count()), expected, "{machine}");
    }
    for machine in
        ["core:2", "pu:0", "core:9999 pu:9999", "shelf:2 pu:2", "pu:2(indexes=1,1)", "pu:2(indexes=0*0)", "["]
    {
        assert!(on(machine, "bind=core", 1).starts_with("HWLOC_SYNTHETIC does not describe"), "{machine}");
    }
}

#[test]
fn damaged_descriptions_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces =
        ["pack:", "core:", "pu:", "l2:", "0", "1", "2", "3", " ", " ", "[numa]", "(indexes=", ")", "*", ":", ","];
    for _ in 0..20_000 {
        let text: String = (0..random.usize(1..12)).map(|_| random.choice(pieces).unwrap()).collect();
        if let Ok(topology) = synthetic::read(&text) {
            assert_eq!(topology.objects(&Kind::Level(Level::Thread)).len(), topology.cpus.len(), "{text}");
        }
    }
}

/// Two sockets of two CPUs, with two GPUs of `vendor` on each and a network adapter on the second.
fn with_devices(vendor: &str, env: &[(&str, &str)], options: &str, count: usize) -> String {
    let socket = |index: u32, adapter: &str| {
        let cpu = |cpu: u32| format!(r#"<object type="PU" os_index="{cpu}" cpuset="{:#x}"/>"#, 1 << cpu);
        let gpu = |gpu: u32| {
            let tiles = format!(r#"<object type="OSDev" name="ze{gpu}.0"/><object type="OSDev" name="ze{gpu}.1"/>"#);
            format!(
                r#"<object type="PCIDev" pci_busid="0000:0{gpu}:00.0" pci_type="0380 [{vendor}:1]">{tiles}</object>"#
            )
        };
        let inside = [2 * index, 2 * index + 1].map(|own| cpu(own) + &gpu(own)).concat();
        format!(r#"<object type="Package" cpuset="{:#x}">{inside}{adapter}</object>"#, 3 << (2 * index))
    };
    let sockets = socket(0, "") + &socket(1, r#"<object type="OSDev" name="ib0"/>"#);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!(r#"<topology><object type="Machine" cpuset="0xf">{sockets}</object></topology>"#))
        .unwrap();
    bindings(&[&[("HWLOC_XMLFILE", file.path().to_str().unwrap())], env].concat(), options, count)
}

#[test]
fn levels_of_equal_size_can_both_be_interleaved() {
    assert_eq!(on("package:3 core:1 pu:2(indexes=core:package)", "bind=core", 3), "0,3 | 1,4 | 2,5");
}

#[test]
fn ranks_go_near_devices() {
    for (options, expected) in [
        ("bind=gpu", "0-1 | 0-1 | 2-3 | 2-3 | 0-1"),
        ("bind=gpu:2", "0-1 | 2-3"),
        ("bind=gpu map=gpu:2", "0-1 | 2-3"),
        ("bind=gpu2", "2-3 | 2-3"),
        ("bind=gpu-subdev", "0-1 | 0-1 | 0-1 | 0-1 | 2-3"),
        ("bind=ib", "2-3"),
        ("bind=pci:1:0.0", "0-1"),
    ] {
        assert_eq!(with_devices("8086", &[], options, expected.split('|').count()), expected, "{options}");
    }
}

#[test]
fn a_rank_is_bound_near_the_visible_gpu_that_it_gets() {
    let nvidia = with_devices("10de", &[("CUDA_VISIBLE_DEVICES", "3,0")], "bind=gpu gpus=1", 2);
    assert_eq!(nvidia, "2-3; CUDA_VISIBLE_DEVICES=3 | 0-1; CUDA_VISIBLE_DEVICES=0");
    let amd = [("ROCR_VISIBLE_DEVICES", "1,2"), ("HIP_VISIBLE_DEVICES", "1")];
    assert_eq!(with_devices("1002", &amd, "bind=gpu", 2), "2-3 | 2-3");
}

#[test]
fn gpus_come_from_the_nodes_own_list() {
    let shown = [
        on(EIGHT, "gpus=2", 2),
        on(EIGHT, "gpus=0", 1),
        with_devices("10de", &[], "gpus=3", 3),
        with_devices("10de", &[("CUDA_VISIBLE_DEVICES", "GPU-b, 3")], "gpus=1", 2),
        with_devices("1002", &[], "gpus=1", 2),
        with_devices("1002", &[("ROCR_VISIBLE_DEVICES", "2,3")], "gpus=1", 3),
        with_devices("8086", &[], "gpus=2", 1),
        with_devices("8086", &[("ZE_AFFINITY_MASK", "1.1,3"), ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")], "tiles=1", 3),
    ];
    insta::assert_snapshot!(shown.join("\n"), @r"
    CUDA_VISIBLE_DEVICES=0,1 | CUDA_VISIBLE_DEVICES=2,3
    CUDA_VISIBLE_DEVICES=-1
    CUDA_VISIBLE_DEVICES=0,1,2 | CUDA_VISIBLE_DEVICES=3 | CUDA_VISIBLE_DEVICES=-1
    CUDA_VISIBLE_DEVICES=GPU-b | CUDA_VISIBLE_DEVICES=3
    HIP_VISIBLE_DEVICES=0 | HIP_VISIBLE_DEVICES=1
    HIP_VISIBLE_DEVICES=0 | HIP_VISIBLE_DEVICES=1 | HIP_VISIBLE_DEVICES=-1
    ZE_AFFINITY_MASK=0,1; ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE
    ZE_AFFINITY_MASK=1.1 | ZE_AFFINITY_MASK=3.0 | ZE_AFFINITY_MASK=3.1
    ");
}

#[test]
fn the_kernels_topology_is_used_inside_the_inherited_mask() {
    // Two sockets of two cores of two threads, numbered as Intel's firmware does: a core holds CPUs N and N + 4.
    let sys = tempfile::tempdir().unwrap();
    let write = |path: String, text: &str| {
        let path = sys.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    write("devices/system/cpu/online".into(), "0-7");
    for cpu in 0..8 {
        let (socket, core) = (["0,2,4,6", "1,3,5,7"][cpu % 2], format!("{},{}", cpu % 4, cpu % 4 + 4));
        let folder = format!("devices/system/cpu/cpu{cpu}");
        write(format!("{folder}/topology/core_siblings_list"), socket);
        write(format!("{folder}/topology/thread_siblings_list"), &core);
        write(format!("{folder}/cache/index0/shared_cpu_list"), socket);
        write(format!("{folder}/cache/index0/level"), "3");
        write(format!("{folder}/cache/index0/type"), "Unified");
        write(format!("devices/system/node/node{}/cpulist", cpu % 2), socket);
    }
    write("class/net/ib0/device/local_cpulist".into(), "1,3,5,7");
    for (file, text) in [("class", "0x030200"), ("vendor", "0x10de"), ("local_cpulist", "0,2,4,6")] {
        write(format!("bus/pci/devices/0000:3b:00.0/{file}"), text);
    }

    let objects = |mask: &str, kind: &str| {
        let mask = mask.parse().unwrap();
        let mut topology = sysfs::read(sys.path(), &mask, true);
        topology.restrict(&mask, None);
        let objects = topology.objects(&kind.parse::<Objects>().unwrap().kind);
        objects.iter().map(ToString::to_string).collect::<Vec<_>>().join(" | ")
    };
    assert_eq!(objects("0-7", "core"), "0,4 | 2,6 | 1,5 | 3,7");
    assert_eq!(objects("0-7", "hwthread"), "0 | 4 | 2 | 6 | 1 | 5 | 3 | 7");
    assert_eq!(objects("1-2,5", "core"), "2 | 1,5");
    assert_eq!(objects("1-3", "l3cache"), "2 | 1,3");
    assert_eq!(objects("1-3", "numa"), "2 | 1,3");
    assert_eq!(objects("1-3", "ib0"), "1,3");
    assert_eq!(objects("1-3", "gpu"), "2");
}
