//! The packages and example files of `deploy/`, installed and run outside the checkout.

use std::fs;

use regex::Regex;

use crate::support::{Cluster, Cmd, Finished, Mpi, RANKRUN, Sandbox, need};

fn deploy(file: &str) -> String {
    format!("{}/deploy/{file}", env!("CARGO_MANIFEST_DIR"))
}

fn assert_hello_on_two_hosts(done: Finished) {
    assert_eq!(done.success().sorted_lines(), ["rank 0 of 2, 1 on this node", "rank 1 of 2, 1 on this node"]);
}

/// One test, since packing takes seconds.
#[test]
fn every_package_runs_a_job_on_two_hosts() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let (Some(_), Some(_)) = (need("tclsh", "environment-modules"), need("dpkg-deb", "dpkg")) else { return };
    cluster.command(deploy("build")).args(["--binary", RANKRUN, "--output", "dist"]).run().success();
    let job = format!("-hosts {} -n 2 {}", cluster.hosts(), mpi.build("hello.c", &[]));
    let bash = |script: &str| -> Cmd { cluster.command("bash").args(["-ec", script]).envs(mpi.env()).env("JOB", &job) };

    let tarball = "tar xf dist/*.tar.gz
        . /usr/share/modules/init/bash
        module use rankrun-*/share/modulefiles
        module load rankrun
        [[ $(realpath $(type -P mpiexec)) == $PWD/rankrun-*/bin/rankrun ]]
        mpiexec $JOB";
    assert_hello_on_two_hosts(bash(tarball).run());

    let wheel = "python3 -m venv --without-pip venv
        python3 -m pip --python venv/bin/python install --quiet --no-index dist/*.whl
        [[ ! -e venv/bin/mpiexec ]]
        venv/bin/rankrun $JOB";
    let Some(python) = crate::support::python() else { return };
    assert_hello_on_two_hosts(bash(&wheel.replace("python3", &python)).run());

    if !cluster.has_namespaces() {
        return crate::support::skip("only root can install the Debian package, in a mount namespace");
    }
    // Overlays on the login host's mounts take all that dpkg writes. The other hosts get a copy from rankrun.
    let debian = "{
        mkdir layers
        mount -t tmpfs tmpfs layers
        for top in usr etc var; do
          mkdir -p layers/$top/{upper,work}
          mount -t overlay -o lowerdir=/$top,upperdir=layers/$top/upper,workdir=layers/$top/work overlay /$top
        done
        for file in hosts nsswitch.conf; do cp $CLUSTER/$file /etc; done
        cp $CLUSTER/0/passwd /etc
        before=$(realpath /usr/bin/mpiexec)
        dpkg --no-triggers --install dist/*.deb
        [[ $(realpath /usr/bin/mpiexec) == $before ]]
        update-alternatives --set mpirun /usr/bin/rankrun
        [[ $(realpath /usr/bin/mpiexec) == /usr/bin/rankrun ]]
        /usr/bin/mpiexec.mpich --version
        } >&2
        /usr/bin/mpiexec $JOB
        dpkg --no-triggers --remove rankrun >&2
        [[ -x /usr/bin/mpiexec && $(realpath /usr/bin/mpiexec) != /usr/bin/rankrun ]]";
    let script = cluster.write("debian.bash", debian);
    assert_hello_on_two_hosts(bash(&format!("unshare --mount bash -e {script}")).run());
}

/// Or `deploy/build` could not link against glibc 2.17.
#[test]
fn the_binary_needs_no_function_that_old_glibc_lacks() {
    let Some(nm) = need("nm", "binutils") else { return };
    let symbols = Sandbox::new().command(nm).args(["--dynamic", "--undefined-only", RANKRUN]).run().success().stdout;
    // Newer versions of old functions, most of which only moved into libc from another library.
    let old =
        "^(__libc_start_main|dl(open|close|sym|error|addr)|[fl]?stat(at)?(64)?|pthread_.*|openpty|pow|exp2?|log2?)$";
    let old = Regex::new(old).unwrap();
    let required = Regex::new(r" U (\w+)@GLIBC_2\.(\d+)").unwrap();
    let required: Vec<_> = required.captures_iter(&symbols).map(|found| found.extract().1).collect();
    assert!(!required.is_empty(), "{symbols}");
    // The compiler's own unwinder calls this only where the compiler's C library has it.
    let required = required.iter().filter(|[name, _]| *name != "_dl_find_object");
    let too_new = required.filter(|[name, minor]| minor.parse::<u32>().unwrap() > 17 && !old.is_match(name));
    assert_eq!(too_new.map(|[name, _]| *name).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn systemd_accepts_the_unit() {
    let Some(analyze) = need("systemd-analyze", "systemd") else { return };
    let sandbox = Sandbox::new();
    let unit = fs::read_to_string(deploy("rankrun.service")).unwrap();
    let unit = sandbox.write("rankrun.service", unit.replace("ExecStart=rankrun", &format!("ExecStart={RANKRUN}")));
    assert_eq!(sandbox.command(analyze).args(["--user", "--man=no", "verify", &unit]).run().success().stderr, "");
}

/// The pods' own scripts, with hosts for pods and folders for secrets.
#[test]
fn the_kubernetes_example_needs_no_login() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(2), Mpi::find("mpich")) else { return };
    let manifest = fs::read_to_string(deploy("kubernetes.yaml")).unwrap().replace("worker-[0-1].workers", "node[1-2]");
    let scripts: Vec<_> = manifest
        .split("- |\n")
        .skip(1)
        .map(|rest| rest.lines().take_while(|line| line.starts_with(&" ".repeat(14))).collect::<Vec<_>>().join("\n"))
        .collect();
    let secrets = "rankrun daemon keys --dir keys && mkdir worker launcher &&
        cp keys/daemon.key keys/user.pub worker && cp keys/user.key keys/daemon.pub launcher && rm ~/.ssh/id_*";
    cluster.shell(secrets).run().success();

    let _workers =
        [1, 2].map(|host| cluster.on(host, "sh").args(["-ec", &scripts[0].replace("/keys", "worker")]).start());
    let launcher =
        scripts[1].replace("/keys", "launcher").replace(" hello", &format!(" {}", mpi.build("hello.c", &[])));
    cluster
        .command("sh")
        .args(["-ec", &launcher])
        .envs(mpi.env())
        .run()
        .success()
        .stdout_has("rank 3 of 4, 2 on this node");
}

#[test]
fn the_batch_example_runs_under_slurm() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(2), Mpi::find("mpich")) else { return };
    let Some(_) = need("slurmctld", "slurm-wlm") else { return };
    let script = format!(
        "export SLURM_CONF=$({}/tests/slurm $CLUSTER 2) && sbatch --output out {} {}",
        env!("CARGO_MANIFEST_DIR"),
        deploy("job.sbatch"),
        mpi.build("hello.c", &[])
    );
    cluster.shell(&script).envs(mpi.env()).run().success();
    let output = || fs::read_to_string(cluster.path("out")).unwrap_or_default();
    crate::support::eventually("the job prints", || output().lines().count() >= 4 || output().contains("rankrun"));
    assert_eq!(output().matches(" of 4, 2 on this node\n").count(), 4, "{}", output());
}
