//! Fuzz targets for all that becomes a plan: command lines, variables, and the files that people write.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rankrun_fuzz::{Input, run};

use super::machine::Machine;
use super::{MAX_RANKS, hostlist};
use crate::options::table::OPTIONS;

/// Plans a line of the form `NAME=VALUE... WORDS...`, in which `@` is the input's file and `~` a space within a word.
/// Returns how many ranks and hosts there are, or the end of the error, which tells errors apart.
fn plan(line: &[u8], input: &Input) -> Option<Result<(u32, usize), Vec<char>>> {
    // No input may open one of the machine's files or devices, or have DNS asked about the machine's name.
    let (text, own_name) = (input.text().to_lowercase(), Machine::this().name.to_lowercase());
    if text.contains('/') || own_name.split('.').next().is_some_and(|label| text.contains(&format!("{label}."))) {
        return None;
    }
    let word = |word: &[u8]| -> OsString {
        let spaced: Vec<_> = word.iter().map(|&byte| if byte == b'~' { b' ' } else { byte }).collect();
        if word == b"@" { input.path.into() } else { OsStr::from_bytes(&spaced).into() }
    };
    let mut words = line.split(|&byte| byte == b' ').peekable();
    let variables = std::iter::from_fn(|| words.next_if(|word| !word.starts_with(b"-") && word.contains(&b'=')));
    let pairs = variables.map(|pair| pair.splitn(2, |&byte| byte == b'=').map(word));
    let environment = pairs.filter_map(|mut halves| halves.next().zip(halves.next())).collect();
    let planned = crate::plan::Plan::of_arguments(words.map(word).collect(), environment);
    Some(planned.map_err(|error| error.to_string().chars().rev().take(16).collect()).map(|plan| {
        let size = plan.world.size();
        assert!((1..=MAX_RANKS).contains(&size));
        assert_eq!(plan.world.segments.iter().map(|segment| segment.count).sum::<u32>(), size);
        assert_eq!(plan.world.placement.nodes(), plan.nodes.iter().map(|node| node.id).collect());
        assert!(
            plan.nodes.iter().all(|node| !node.host.to_string().starts_with('-')),
            "a host could pass for an option"
        );
        (size, plan.nodes.len())
    }))
}

#[test]
fn command_lines() {
    let samples = [
        "-hosts a:2,ann@b,n[08-10]:4,[2001:db8::1]:2 -ppn 2 -order-nodes up -n 5 p x : -host c -n=2 -wdir d -- q",
        "-hosts a,b,c -rankmap (vector,[0,(1,2,2)]x2,2) -n 12 p",
        "-H a:3,b --map-by ppr:2:node -x A=b --mca a b -genv A b -env B=c -envlist A,B p",
        "-hosts a:3,b:2 --map-by node -n 6 -bind-to core:2 -membind bind:0 -gpus-per-proc 1 p",
        "-n 8 --wrap 0,4-7:valgrind~'a~b'~%r --stdin 1-2 -output-from 3 --gdb-ranks 0 --timeout 1.5 p",
        "-nameserver [::1]:7 -usize SYSTEM --link-timeout 9 --hang-after 3 --fanout 2 -launcher fork p",
        "--dialect openmpi4 -H a:2,b:* --map-by ppr:2:socket:PE=2 --rank-by core:span --bind-to core:overload-allowed p",
        "--dialect openmpi5 -H a:4,b:4 -n 9 --map-by numa:span,oversubscribe --cpu-set 0-1 --output tag,dir=d:nocopy p",
        "--dialect intel -genv I_MPI_PIN_DOMAIN [f,0xf0] -genv I_MPI_PIN_PROCS 0,2-3 -gtool a:0;b:1 -hosts a,b -rr p",
        "-pmi_args 7000 default_interface default_key 4112",
    ];
    let each_option = OPTIONS.iter().map(|option| {
        let values = option.values.iter().map(|_| format!(" {}", option.choices.first().unwrap_or(&"1")));
        format!("-n 2 {}{} p", option.names[0], values.collect::<String>())
    });
    let often = samples.repeat(8).into_iter().map(String::from);
    run(often.chain(each_option), |input| plan(input.bytes, &input));
}

#[test]
fn variables_and_allocations() {
    let samples = [
        "SLURM_JOB_NODELIST=n[08-09,11],m1 SLURM_TASKS_PER_NODE=2(x3),1 HYDRA_LAUNCHER_EXTRA_ARGS=-a~b p",
        "LSF_BINDIR=bin LSB_MCPU_HOSTS=a~1~b~2 MPIEXEC_PORT_RANGE=5000:5100 p",
        "MPIEXEC_TIMEOUT=10 RANKRUN_FOLD=yes HYDRA_ENV=all HYDRA_BINDING=user:0+1 RANKRUN_WRAP=0:a p",
    ];
    run(samples, |input| plan(input.bytes, &input));
}

#[test]
fn host_files() {
    let samples = [
        "\u{feff}# hosts\r\na:2\r\nn[01-04]:16 user=ann binding=core:2 # four\r\n",
        "a slots=2 max_slots=4\n[2001:db8::1]:4\nfe80::1%eth0\nann@b:1:x",
        "a 2 all.q@a UNDEFINED\nb 4 all.q@b UNDEFINED\n",
    ];
    run(samples, |input| [&b"-f @ p"[..], b"SGE_ROOT=r ARC=a PE_HOSTFILE=@ p"].map(|line| plan(line, &input)));
}

#[test]
fn fuzz_rank_and_parameter_files() {
    let samples =
        ["rank 0=a slot=1:0-2;0:*\r\nrank 1 = +n0 slot=3,5\n", "rmaps_base_n_pernode = 2\n-x A=1 --mca a 'b c'\n"];
    run(samples, |input| [&b"-H a --rankfile @ p"[..], b"--tune @ p"].map(|line| plan(line, &input)));
}

#[test]
fn configuration_files() {
    let samples =
        ["-hosts a,b\n# first\n-n 2 \\\n p x : -n 1 q\n-env A b\n-n 3 r\n", "--fanout 16\r\n--no-daemons\r\n"];
    run(samples, |input| [&b"-configfile @"[..], b"RANKRUN_SITE_FILE=@ p"].map(|line| plan(line, &input)));
}

#[test]
fn host_ranges() {
    let names = |list: &str| {
        let items = hostlist::split(list).take(8).map(hostlist::expand).collect::<Result<Vec<_>, _>>()?;
        Ok::<_, hostlist::RangeError>(BTreeSet::from_iter(items.concat()))
    };
    run(["n[08-10,12],m1,n08", "r[1-2]n[9-10].ib", "a1,a01,a001,a10"], |input| {
        let given = names(&input.text())?;
        // A list that a report prints can be pasted into `-hosts`.
        if given.iter().all(|name| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.')) {
            let folded = hostlist::fold(&given);
            let back = hostlist::split(&folded).flat_map(|item| hostlist::expand(item).unwrap());
            assert_eq!(back.collect::<BTreeSet<_>>(), given);
        }
        Ok::<_, hostlist::RangeError>(given.first().map(|name| name.is_ascii()))
    });
}
