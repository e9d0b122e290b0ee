//! The ways in which Horovod and Kubeflow's MPI operator start a job, with real MPI programs on two hosts.

use super::replace_launcher;
use crate::support::{Cluster, Finished, Mpi};

/// Moves the user's key away, so that only a launcher which passes `-i` to ssh can log in. Returns its new place.
fn hide_key(cluster: &Cluster) -> String {
    let key = cluster.path("key");
    std::fs::rename(format!("{}/.ssh/id_ed25519", cluster.home(0)), &key).unwrap();
    key
}

#[track_caller]
fn assert_one_rank_on_each_host(done: Finished) {
    done.success().stdout_has("rank 0 of 2, 1 on this node").stdout_has("rank 1 of 2, 1 on this node");
}

#[test]
fn horovod_recognises_each_dialect_and_its_command_line_runs() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    let key = hide_key(&cluster);
    let for_open_mpi = format!(
        "--allow-run-as-root --tag-output -np 2 -H node1:1,node2:1 -bind-to none -map-by slot -mca pml ob1 \
         -mca btl ^openib,ofi,uct --timestamp-output -mca plm_rsh_args '-p 22 -i {key}' -mca btl_tcp_if_include eth0 \
         -x NCCL_SOCKET_IFNAME=eth0 --output-filename logs -x HWLOC_COMPONENTS -x PATH"
    );
    let for_intel = format!(
        "-l -np 2 -ppn 1 -hosts node1,node2 -bootstrap=ssh -bootstrap-exec-args '-p 22 -i {key}' -iface eth0 \
         -genv NCCL_SOCKET_IFNAME=eth0"
    );
    let for_mpich = format!("{for_intel} -bind-to none -map-by slot");
    // Horovod takes the first of these that `--version` holds.
    let signs = ["Open MPI", "OpenRTE", "IBM Spectrum MPI", "MPICH", "HYDRA", "Intel(R) MPI"];
    for (library, sign, options) in [
        ("openmpi", "Open MPI", &for_open_mpi),
        ("openmpi-5", "Open MPI", &for_open_mpi),
        ("mpich", "HYDRA", &for_mpich),
        ("intel", "Intel(R) MPI", &for_intel),
    ] {
        let Some(mpi) = Mpi::find(library) else { continue };
        let mpirun = replace_launcher(&cluster, &mpi, library);
        let version = cluster.command(&mpirun).arg("--version").run().success().stdout_has("rankrun").stdout;
        assert_eq!(signs.into_iter().find(|sign| version.contains(sign)), Some(sign), "{version}");
        // Horovod's program is Python, which shows no library.
        let hello = cluster.script("train", &format!("#!/bin/sh\nexec {}\n", mpi.build("hello.c", &[])));
        assert_one_rank_on_each_host(cluster.shell(&format!("{mpirun} {options} {hello}")).envs(mpi.env()).run());
    }
}

#[test]
fn kubeflows_variables_send_the_ranks_to_the_workers() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    let ssh_args = format!("-o ConnectionAttempts=10 -i {}", hide_key(&cluster));
    let with_slots = cluster.write("with-slots", "node1 slots=1\nnode2 slots=1\n");
    let with_counts = cluster.write("with-counts", "node1:1\nnode2:1\n");
    let for_open_mpi = [
        ("OMPI_MCA_orte_default_hostfile", with_slots.as_str()),
        ("OMPI_MCA_plm_rsh_args", &ssh_args),
        ("OMPI_MCA_orte_keep_fqdn_hostnames", "true"),
        ("OMPI_MCA_orte_set_default_slots", "1"),
    ];
    let for_intel = [
        ("I_MPI_HYDRA_HOST_FILE", with_counts.as_str()),
        ("I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS", &ssh_args),
        ("I_MPI_PERHOST", "1"),
    ];
    let for_mpich = [("HYDRA_HOST_FILE", with_counts.as_str()), ("HYDRA_LAUNCH_EXTRA_ARGS", &ssh_args)];
    let mpirun = cluster.link("mpirun");
    for (library, variables) in
        [("openmpi", &for_open_mpi[..]), ("openmpi-5", &for_open_mpi), ("intel", &for_intel), ("mpich", &for_mpich)]
    {
        let Some(mpi) = Mpi::find(library) else { continue };
        let job = cluster.command(&mpirun).args(["-n", "2", &mpi.build("hello.c", &[])]);
        assert_one_rank_on_each_host(job.envs(mpi.env()).envs(variables.iter().copied()).run());
    }
}
